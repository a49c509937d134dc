"""The stored test cases as a C++ function, which judges them as `jax2tf verify` does."""

from collections.abc import Iterator, Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common import reader, source_text
from jax2tf.backends.common.stored_cases import Call, Expected
from jax2tf.backends.micro import cpp, files
from jax2tf.backends.micro.headers import Headers, Port, of_micro
from jax2tf.frontend.state import RESET_SIGNATURE

_JUDGE = """\
namespace self_test {

// The largest relative difference, the root mean square difference, that without each row's mean,
// or the share of the elements that differ.
enum class Measure { kElement, kRms, kLogits, kShare };

struct Output {
  const char* name;
  size_t size, row;
  double scale, zero_point;
};

// Returns 1, and says so, unless an output is within `limit` of JAX's answer.
template <typename Got, typename Want>
int Fails(int call, const Output& output, const Got* got, const Want* want, Measure measure,
          double limit, double unit) {
  const auto gap = [&](size_t i) {
    const double y = (static_cast<double>(got[i]) - output.zero_point) * output.scale;
    const double x = static_cast<double>(want[i]);
    return y == x || (y != y && x != x) ? 0.0 : y - x;
  };
  double total = 0;
  bool is_near = true;
  for (size_t start = 0; start < output.size; start += output.row) {
    double mean = 0;
    for (size_t i = start; measure == Measure::kLogits && i < start + output.row; ++i) {
      mean += gap(i) / static_cast<double>(output.row);
    }
    for (size_t i = start; i < start + output.row; ++i) {
      const double off = gap(i) - mean;
      if (off == 0) continue;
      if (measure == Measure::kElement) {
        is_near = is_near && fabs(off) / (fabs(static_cast<double>(want[i])) + unit) <= limit;
      } else {
        total += measure == Measure::kShare ? 1 : (off / unit) * (off / unit);
      }
    }
  }
  const double error = total / static_cast<double>(output.size);
  if (is_near && (measure == Measure::kShare ? error : sqrt(error)) <= limit) return 0;
  MicroPrintf("Self-test: %s differs from JAX's answer in call %d", output.name, call);
  return 1;
}

}  // namespace self_test
"""
_MAIN = """\
// Makes the stored calls on a runner whose Init() has succeeded, and leaves its state reset.
// Returns the number of outputs that differ from JAX's answers, or -1 if a call fails.
inline int SelfTest(Runner& runner) {{
  int failures = 0;
{body}
  return runner.Reset() == kTfLiteOk ? failures : -1;
}}
"""
_MEASURES = {"element": "kElement", "rms": "kRms", "logits": "kLogits"}


def write(headers: Headers, calls: Sequence[Call]) -> None:
    inputs, outputs = ({x.name: x for x in side} for side in (headers.inputs, headers.outputs))
    # Explicit state waits outside the arena, where an input may lie on top of any output.
    carried = {name: output for call in calls for name, output in call.carried.items()}
    kept = [inputs[name].identifier for name in carried]
    lines = [f"static {x}::Type next_{x}[{x}::kSize];" for x in kept]
    for number, call in enumerate(calls, 1):
        if call.signature == RESET_SIGNATURE and not (call.inputs or call.expected):
            lines.append("if (runner.Reset() != kTfLiteOk) return -1;")
            continue
        steps = [x for name, data in call.inputs.items() for x in _setting(inputs[name], data)]
        for x in (inputs[name].identifier for name in call.carried):
            steps.append(f"memcpy(runner.{x}(), next_{x}, sizeof next_{x});")
        steps.append("if (runner.Invoke() != kTfLiteOk) return -1;")
        for name, expected in call.expected.items():
            steps += _judging(number, outputs[name], expected)
        for x, y in zip(kept, (outputs[name].identifier for name in carried.values())):
            steps.append(f"memcpy(next_{x}, runner.{y}(), sizeof next_{x});")
        lines += ["{", *(f"  {step}" for step in steps), "}"]
    includes = ["<math.h>", "<string.h>", f'"{files.RUNNER}"', of_micro("micro_log")]
    body = "\n".join(f"  {line}" for line in lines)
    headers.write(files.SELF_TEST, includes, _JUDGE, _MAIN.format(body=body))


def _array(name: str, values: np.ndarray) -> str:
    kind = source_text.CPP_TYPES[values.dtype.name]
    return f"static const {kind} {name}[] = {cpp.elements(values)};"


def _setting(port: Port, values: np.ndarray) -> Iterator[str]:
    x, name = port.tensor, f"data_{port.identifier}"
    scale = port.scale if x.quantisation else 0
    yield _array(name, reader.Port(x.dtype.name, (), scale, port.zero_point).stored(values))
    yield f"memcpy(runner.{port.identifier}(), {name}, sizeof {name});"


def _judging(number: int, port: Port, expected: Expected) -> Iterator[str]:
    values, kind, limit, unit = expected
    name, measure = port.identifier, _MEASURES[kind]
    if is_float := dtypes.is_float(values.dtype):
        values = values.astype(np.float32)
    else:
        values, measure = values.astype(port.tensor.dtype), "kShare"
    limit = limit if is_float or kind != "element" else 0
    row = values.shape[-1] if values.ndim else 1
    yield _array(f"data_{name}", values)
    yield (
        f"failures += self_test::Fails({number}, {{{name}::kName, {name}::kSize, {row}, "
        f"{port.scale!r}, {port.zero_point}}},"
    )
    yield (
        f"    runner.{name}(), data_{name}, self_test::Measure::{measure}, "
        f"{cpp.double(limit)}, {cpp.double(unit)});"
    )
