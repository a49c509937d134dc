// Stands in for Micro's headers, which its wheel lacks, so that programs can link the wheel's
// library. It declares only what jax2tf's headers use; the interpreter and the kernels are real.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define TF_LITE_ENSURE_STATUS(call) \
  if ((call) != kTfLiteOk) return kTfLiteError

struct TfLiteTensor {
  void* quantization[2];
  float scale;
  int32_t zero_point;
  union {
    void* data;
  } data;
};

void MicroPrintf(const char* format, ...);

namespace tflite {

struct Model;
inline const Model* GetModel(const void* file) {
  const char* root = static_cast<const char*>(file) + *static_cast<const uint32_t*>(file);
  return reinterpret_cast<const Model*>(root);
}

namespace micro {

enum class MemoryPlannerType { kGreedy };
class MicroProfilerInterface;

// Never defined here: only the order of its virtual methods matters.
class MicroOpResolver;
struct ResolverMethods {
  virtual const void* Kernel(int code) const = 0;
  virtual const void* CustomKernel(const char* name) const = 0;
  virtual const void* Parser(int code) const = 0;
};

class MicroAllocator {
 public:
  static MicroAllocator* Create(uint8_t* arena, size_t size, MemoryPlannerType = {});
};

class MicroResourceVariables {
 public:
  static MicroResourceVariables* Create(MicroAllocator* allocator, int count);
};

class MicroInterpreter {
 public:
  MicroInterpreter(const Model*, const MicroOpResolver&, MicroAllocator*,
                   MicroResourceVariables* = nullptr, MicroProfilerInterface* = nullptr);
  TfLiteStatus AllocateTensors();
  TfLiteStatus Invoke();
  TfLiteStatus Reset();
  TfLiteTensor* input(size_t index);
  TfLiteTensor* output(size_t index);

 private:
  void* members_[512];
};

}  // namespace micro

using micro::MicroAllocator;
using micro::MicroInterpreter;
using micro::MicroResourceVariables;

// The wheel's resolver, which has every kernel.
class PythonOpsResolver {
 public:
  PythonOpsResolver();

 private:
  void* members_[4096];
};

// Gives the wheel's kernels for the operators that were added, and for no others.
template <unsigned kCapacity>
class MicroMutableOpResolver : public micro::ResolverMethods {
 public:
#include "resolver_methods.inc"

  operator const micro::MicroOpResolver&() const {
    return *reinterpret_cast<const micro::MicroOpResolver*>(this);
  }
  const void* Kernel(int code) const override { return added_[code] ? All().Kernel(code) : nullptr; }
  const void* CustomKernel(const char*) const override { return nullptr; }
  const void* Parser(int code) const override { return All().Parser(code); }

 private:
  TfLiteStatus Add(int code) {
    if (added_[code] || ++count_ > kCapacity) return kTfLiteError;
    added_[code] = true;
    return kTfLiteOk;
  }
  const micro::ResolverMethods& All() const {
    return *reinterpret_cast<const micro::ResolverMethods*>(&all_);
  }

  PythonOpsResolver all_;
  bool added_[256] = {};
  unsigned count_ = 0;
};

}  // namespace tflite
