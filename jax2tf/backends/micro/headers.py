"""The C++ headers of an export. Only model.h needs none of Micro's own."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax2tf.backends.common import source_text
from jax2tf.backends.common.about import About
from jax2tf.backends.common.subgraph import EntryPoint, Tensor, all_operators
from jax2tf.backends.micro import cpp, files, memory

# The methods of MicroMutableOpResolver that are not the operator's name in title case.
_METHODS = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}

_MODEL = """\
// model.tflite. The data exists once, however many files include this one.
constexpr size_t kModelSize = {size};
inline const unsigned char* ModelData() {{
  alignas(16) static const unsigned char data[kModelSize] = {{
{data}
  }};
  return data;
}}
"""
_SIZES = """\
// The smallest tensor arena in which the reference kernels allocated the model, on a 64-bit host.
constexpr size_t kMeasuredArenaSize = {measured};
// That, with a margin for alignment and for the scratch buffers of optimised kernels.
constexpr size_t kArenaSize = {arena};
// For tflite::MicroResourceVariables, which holds the state.
constexpr int kVariableCount = {variables};

// An element of an input or output stands for the number (element - kZeroPoint) * kScale.
constexpr int kInputCount = {inputs};
constexpr int kOutputCount = {outputs};
"""
_PORT = """\
namespace {identifier} {{
using Type = {type};
constexpr char kName[] = {name};
constexpr int kIndex = {index};
constexpr int kRank = {rank};
constexpr int kShape[] = {shape};
constexpr size_t kSize = {size};
constexpr float kScale = {scale};
constexpr int32_t kZeroPoint = {zero_point};
{extras}}}  // namespace {identifier}
"""
_DESCRIPTION = "constexpr char kDescription[] = {};\n"
_LABELS = """\
constexpr int kLabelCount = {count};
constexpr const char* kLabels[] = {{
{items}}};
"""
_RESOLVER = """\
using OpResolver = tflite::MicroMutableOpResolver<{count}>;

// Adds the operators of this model, so that no other kernel is linked.
inline TfLiteStatus RegisterOps(OpResolver& resolver) {{
{calls}
  return kTfLiteOk;
}}
"""
_RUNNER = """\
// The model on Micro's interpreter. The arena, of kArenaSize bytes, has to outlive it.
class Runner {{
 public:
  Runner(uint8_t* arena, size_t size)
      : allocator_(tflite::MicroAllocator::Create(arena, size)),
        interpreter_(tflite::GetModel(ModelData()), resolver_, allocator_,
                     {variables}) {{}}

  // Call it once, before all else.
  TfLiteStatus Init() {{
    const TfLiteStatus status = RegisterOps(resolver_);
    return status == kTfLiteOk ? interpreter_.AllocateTensors() : status;
  }}
  TfLiteStatus Invoke() {{ return interpreter_.Invoke(); }}
  // Restores the initial value of the state that the model holds.
  TfLiteStatus Reset() {{ return interpreter_.Reset(); }}
  tflite::MicroInterpreter& interpreter() {{ return interpreter_; }}

  // These share the arena. So set every input before each Invoke(), and copy the outputs that you
  // need before you set any input.
{accessors}

 private:
  OpResolver resolver_;
  tflite::MicroAllocator* allocator_;
  tflite::MicroInterpreter interpreter_;
}};
"""
_ACCESSOR = """\
  {type}* {identifier}() {{
    return static_cast<{type}*>(interpreter_.{side}({index})->data.data);
  }}"""


class Port(NamedTuple):
    """An input or an output, with its name in C++."""

    side: str
    position: int
    name: str
    identifier: str
    tensor: Tensor

    @property
    def scale(self) -> float:
        return float(self.tensor.quantisation.scales[0]) if self.tensor.quantisation else 1.0

    @property
    def zero_point(self) -> int:
        return self.tensor.quantisation.zero_point if self.tensor.quantisation else 0


class Headers:
    """Writes the headers for a model, in a namespace that is named after its folder."""

    def __init__(self, folder: Path, name: str, model: EntryPoint) -> None:
        self._folder, self._model = folder, model
        self._data = (folder / files.MODEL).read_bytes()
        self.namespace = cpp.namespace(name)
        # Keeps the linker from merging two models whose folders have the same name.
        self._version = f"v{hashlib.sha256(self._data).hexdigest()[:8]}"
        self.inputs = _ports("input", model.input_names, model.subgraph.inputs)
        self.outputs = _ports("output", model.output_names, model.subgraph.outputs)

    def write_all(self, measured: int, about: About) -> None:
        operators, ports = all_operators([self._model]), self.inputs + self.outputs
        variables = len({x.attributes["sharedName"] for x in operators if x.opcode == "VAR_HANDLE"})
        sizes = _SIZES.format(
            measured=measured,
            arena=memory.arena_size(measured),
            variables=variables,
            inputs=len(self.inputs),
            outputs=len(self.outputs),
        )
        data = _MODEL.format(size=len(self._data), data=cpp.byte_lines(self._data))
        facts = [_DESCRIPTION.format(source_text.cpp(about.description))] * bool(about.description)
        facts += [sizes, *(_facts(port, about) for port in ports)]
        self.write(files.HEADER, ["<stddef.h>", "<stdint.h>"], *facts, data)

        methods = sorted({resolver_method(x.opcode) for x in operators})
        calls = "\n".join(f"  TF_LITE_ENSURE_STATUS(resolver.{name}());" for name in methods)
        resolver = _RESOLVER.format(count=len(methods), calls=calls)
        self.write(files.RESOLVER, [of_micro("micro_mutable_op_resolver")], resolver)

        create = "tflite::MicroResourceVariables::Create(allocator_, kVariableCount)"
        runner = _RUNNER.format(
            variables=create if variables else "nullptr", accessors="\n".join(map(_accessor, ports))
        )
        own = [f'"{files.HEADER}"', f'"{files.RESOLVER}"']
        parts = ("micro_allocator", "micro_interpreter", "micro_resource_variable")
        self.write(files.RUNNER, [*own, *map(of_micro, parts)], runner)

    def write(self, name: str, includes: Iterable[str], *parts: str) -> None:
        guard = f"JAX2TF_{self.namespace}_{self._version}_{name.replace('.', '_')}_"
        lines = [
            f"{files.MARK}#ifndef {guard}\n#define {guard}\n",
            "".join(f"#include {each}\n" for each in includes),
            f"namespace {self.namespace} {{\ninline namespace {self._version} {{\n",
            *parts,
            f"}}  // namespace {self._version}\n}}  // namespace {self.namespace}\n",
            f"#endif  // {guard}\n",
        ]
        (self._folder / name).write_bytes("\n".join(lines).encode())


def resolver_method(opcode: str) -> str:
    return "Add" + _METHODS.get(opcode, opcode.title().replace("_", ""))


def of_micro(header: str) -> str:
    return f'"tensorflow/lite/micro/{header}.h"'


def _ports(side: str, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Port]:
    each = zip(names, cpp.identifiers(side, names), tensors, strict=True)
    return [Port(side, index, *port) for index, port in enumerate(each)]


def _facts(port: Port, about: About) -> str:
    x = port.tensor
    extras = []
    if port.side == "input" and (text := about.input_descriptions.get(port.name)):
        extras.append(_DESCRIPTION.format(source_text.cpp(text)))
    if port.side == "output" and (labels := about.labels.get(port.name)):
        items = "".join(f"    {source_text.cpp(label)},\n" for label in labels)
        extras.append(_LABELS.format(count=len(labels), items=items))
    return _PORT.format(
        identifier=port.identifier,
        type=source_text.CPP_TYPES[x.dtype.name],
        name=source_text.cpp(port.name),
        index=port.position,
        rank=len(x.shape),
        shape=cpp.elements(np.array(x.shape or [1])),
        size=math.prod(x.shape),
        scale=cpp.number(port.scale),
        zero_point=port.zero_point,
        extras="".join(extras),
    )


def _accessor(port: Port) -> str:
    kind = "const " * (port.side == "output") + source_text.CPP_TYPES[port.tensor.dtype.name]
    return _ACCESSOR.format(
        type=kind, identifier=port.identifier, side=port.side, index=port.position
    )
