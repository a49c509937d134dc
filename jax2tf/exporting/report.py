"""What an export tells its caller."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from jax2tf.backends.common import remote
from jax2tf.backends.common.reader import Footprint, Port, Reader, SignaturePorts, Usage
from jax2tf.errors import listing

_MOST_OPS_SHOWN, _MOST_LINES_SHOWN, _MOST_LINES_OF_CODE = 12, 8, 12


class OutputReport(TypedDict):
    signature: str
    name: str
    error: float
    top_class_agreement: float | None
    logits: bool
    divergence: float | None


class LayerReport(TypedDict):
    name: str
    source: str
    weights: int
    precision: str
    # Of its own results: in `precision`, and in its first choice.
    error: float
    error_as_asked: float
    reason: str
    chosen_by: Literal["precision", "recipe", "budget", "limit"]


class PortReport(TypedDict):
    signature: str
    name: str
    dtype: str
    scale: float
    zero_point: int


class CoverageReport(TypedDict):
    """How quantisation dealt with a case that the examples did not show."""

    case: str
    handling: Literal["probed", "bounded", "kept wide", "not covered"]
    error: float | None


class CodeReport(TypedDict):
    language: str
    runtime: str
    code: str
    tested: bool


class Quantization(TypedDict):
    precision: str
    float_size_bytes: int
    budget: float | None
    outputs: list[OutputReport]
    layers: list[LayerReport]
    codes: list[PortReport]
    measured_on: str
    coverage: list[CoverageReport]
    advice: list[str]


@dataclasses.dataclass
class Report:
    """What an export wrote and measured. `str()` gives the text for people, `to_dict()` JSON data.

    Attributes:
      path: Where the export is; for an address such as gs://bucket/model, a `UPath`.
      to: Its format.
      size_bytes: Its size on disk, without any source code that repeats it.
      signatures: By signature, its "inputs" and "outputs", each a mapping from name to spec.
      op_counts: The ops in the file, by type.
      verified: Whether it was run and compared with JAX.
      verification: What was run and where; or, if nothing was, how to get the runtime.
      max_error: The largest difference from JAX on the examples and the random inputs, in the
        sense of `tolerance`.
      max_abs_error: The largest difference as it stands.
      tolerance: The limit that applied, or the loosest if outputs have their own. For a model
        quantised with no `tolerance`, this is the budget, and `max_error` the root mean square
        error over the output's standard deviation.
      jit_compile: The graph that was kept: False, True or "mixed".
      timings: Milliseconds for each candidate that jit_compile="auto" timed.
      warnings: Changed dtypes, ties, code that was not run, and what a runtime will not manage.
      state: By name, each part of the state with its "spec"; if it is explicit, also the "input"
        that takes it and the "output" to pass there in the next call.
      limits: By the name of a further runtime, such as a browser's or a GPU's, what keeps the file
        from running wholly there. An empty list means that nothing does.
      limits_basis: For some of those runtimes, whether that was found by running it or by reading.
      quantization: For a quantised model: its "precision", "budget" and "float_size_bytes"; the
        "outputs", each with its "error" and "top_class_agreement" on the inputs that "measured_on"
        describes, and if it is "logits", their "divergence"; the "layers", each with its "name",
        "source", "precision", own "error", what it was "chosen_by", and the "reason" if it was
        kept wider; the "coverage" of each "case" that no example showed, with its "handling" and
        "error"; "advice" on what would make it smaller; and under "codes", the "scale" and
        "zero_point" of integer inputs and outputs.
      gaps: What verification did not cover: each branch that no input reached, and the made-up
        inputs on which JAX's own answer is unstable.
      min_runtime: The oldest release of the format's runtime that gives the right answer, where
        the format says.
      description: The description in the format's metadata.
      input_descriptions: Those of the inputs.
      labels: The labels, by output.
      test_cases: The path of the stored test cases, if there are any.
      code: For each "language" and its "runtime", the "code" that loads the export and calls its
        first signature, and whether such code is "tested" or only follows the runtime's source.
      memory: For a microcontroller, the "flash" and the "ram" that it takes: each with its "bytes",
        what that "includes", and the bytes of its "largest" parts.
    """

    path: Path
    to: str
    size_bytes: int
    signatures: dict[str, dict[str, dict[str, str]]]
    op_counts: dict[str, int]
    verified: bool
    verification: str
    max_error: float | None = None
    max_abs_error: float | None = None
    tolerance: float | None = None
    jit_compile: bool | str = False
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    state: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    limits: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    quantization: Quantization | None = None
    gaps: list[str] = dataclasses.field(default_factory=list)
    min_runtime: str | None = None
    limits_basis: dict[str, str] = dataclasses.field(default_factory=dict)
    description: str = ""
    input_descriptions: dict[str, str] = dataclasses.field(default_factory=dict)
    labels: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    test_cases: str | None = None
    code: list[CodeReport] = dataclasses.field(default_factory=list)
    memory: dict[str, Footprint] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, object]:
        fields = dataclasses.asdict(dataclasses.replace(self, path=Path())) | {
            "path": str(self.path)
        }
        return {
            k: str(v) if isinstance(v, float) and math.isinf(v) else v for k, v in fields.items()
        }

    def __str__(self) -> str:
        lines = [f"Exported {self.path} ({self.to}, {size_text(self.size_bytes)})"]
        if self.quantization:
            lines += [f"  to make it smaller: {text}" for text in self.quantization["advice"]]
        lines += [f"  {line}" for line in content_lines(self, _MOST_OPS_SHOWN)]
        if self.min_runtime:
            lines.append(f"  needs {self.min_runtime} or later")
        if self.verified:
            lines.append(f"  verified: {self.verification}")
            if not self.quantization or self.quantization["budget"] != self.tolerance:
                lines.append(
                    f"  largest error: {self.max_error:.2g} (tolerance {self.tolerance:g})"
                )
        else:
            lines.append(f"  not verified: {self.verification}")
        lines += [f"  not covered: {gap}" for gap in self.gaps[:_MOST_LINES_SHOWN]]
        if (hidden := len(self.gaps) - _MOST_LINES_SHOWN) > 0:
            lines.append(f"  not covered: {hidden} more, which the JSON report lists")
        lines += (
            _quantisation_lines(self.quantization, self.size_bytes) if self.quantization else []
        )
        for runtime, reasons in self.limits.items():
            basis = f" ({self.limits_basis[runtime]})" if runtime in self.limits_basis else ""
            lines.append(f"  {runtime}:{'' if reasons else ' no obstacle'}{basis}")
            lines += [f"    - {reason}" for reason in reasons]
        lines += [f"  {line}" for line in code_lines(self.code)]
        return "\n".join(lines + [f"  warning: {warning}" for warning in self.warnings])


def signature_lines(signatures: Mapping[str, Mapping[str, Mapping[str, str]]]) -> Iterator[str]:
    for name, sides in signatures.items():
        inputs, outputs = (", ".join(map(": ".join, side.items())) for side in sides.values())
        yield f"{name}({inputs}) -> {outputs or 'only state'}"


def state_lines(state: Mapping[str, Mapping[str, str]]) -> Iterator[str]:
    if held := [f"{name}: {x['spec']}" for name, x in state.items() if "input" not in x]:
        yield f"state, held in the export: {listing(held)}"
    elif state:
        pairs = (f"{x['output']} -> {x['input']}" for x in state.values())
        yield f"state, to pass from each call to the next: {listing(pairs)}"


def about_lines(
    description: str, inputs: Mapping[str, str], labels: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    texts = {"description": description} | {f"input {name}": x for name, x in inputs.items()}
    yield from (f"{title}: {' '.join(text.split())}" for title, text in texts.items() if text)
    yield from (
        f"{len(names)} labels of {name}: {listing(names)}" for name, names in labels.items()
    )


def loading_code(
    reader: Reader,
    path: Path,
    sidecars: Sequence[str],
    signatures: Mapping[str, SignaturePorts],
    state: Mapping[str, Mapping[str, str]],
) -> list[CodeReport]:
    """The lines that load the export at `path` and call its first signature, in each language."""
    if not signatures:
        return []
    (name, (inputs, outputs)), *_ = signatures.items()
    passed = [x for x in state.values() if "input" in x and x["input"] not in inputs]
    usage = Usage(
        Path(path.name) if remote.is_remote(path) else path,
        sidecars,
        name,
        inputs | {x["input"]: Port.parse(x["spec"]) for x in passed},
        outputs | {x["output"]: Port.parse(x["spec"]) for x in passed},
    )
    return [
        {"language": language, "runtime": runtime, "code": "\n".join(lines), "tested": tested}
        for language, runtime, lines, tested in reader.snippets(usage)
    ]


def code_title(code: CodeReport) -> str:
    return f"{code['language']}, on {code['runtime']}" + " (not run)" * (not code["tested"])


def code_lines(code: Sequence[CodeReport]) -> Iterator[str]:
    """The lines of the first language if they are few, and how to get those of the others."""
    if code and len(lines := code[0]["code"].splitlines()) <= _MOST_LINES_OF_CODE:
        yield f"to load it in {code_title(code[0])}:"
        yield from (f"  {line}" for line in lines)
        code = code[1:]
    if code:
        yield f"for {listing(x['language'] for x in code)}: jax2tf inspect PATH --code"


def content_lines(report: Report, most_ops: int | None = None) -> Iterator[str]:
    """Lines on what the export holds: its signatures, state, metadata and ops, and any timings."""
    yield from signature_lines(report.signatures)
    yield from state_lines(report.state)
    yield from about_lines(report.description, report.input_descriptions, report.labels)
    yield from [f"test cases: {report.test_cases}"] * bool(report.test_cases)
    ops = [f"{op} {count}" for op, count in report.op_counts.items()][:most_ops]
    hidden = len(report.op_counts) - len(ops)
    yield f"ops: {', '.join(ops) or 'none'}" + f", and {hidden} more" * bool(hidden)
    for kind, x in report.memory.items():
        yield f"{kind.replace('ram', 'RAM')}: {size_text(x['bytes'])} for {x['includes']}"
    if timings := report.timings:
        times = ", ".join(f"{name} {ms:.2f} ms" for name, ms in timings.items())
        yield f"timed: {times}; kept {min(timings, key=timings.__getitem__)}"


def size_text(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _quantisation_lines(facts: Quantization, size: int) -> Iterator[str]:
    whole, layers = facts["float_size_bytes"], facts["layers"]
    counts = Counter(layer["precision"] for layer in layers).most_common()
    yield (
        f"  quantised: {size / whole:.0%} of {size_text(whole)}; layers in "
        + (", ".join(f"{precision} {count}" for precision, count in counts) or "float32 only")
    )
    budget = f" (budget {facts['budget']:.1%})" if facts["budget"] else ""
    for output in facts["outputs"]:
        same, divergence = output["top_class_agreement"], output["divergence"]
        yield (
            f"    {output['name']} of {output['signature']}: off by {output['error']:.2%} of its "
            f"spread{budget}"
            + ("" if divergence is None else f"; as logits, divergence {divergence:.2g} nats")
            + ("" if same is None else f"; JAX's top class in {same:.1%}")
        )
    cases = [
        f"    {x['handling']}: {x['case']}" + (f"; off by {x['error']:.2%}" if x["error"] else "")
        for x in facts["coverage"]
    ]
    kept = [
        "    {} {precision}: {name} at {source}: {reason}".format(
            "set to" if layer["chosen_by"] == "recipe" else "kept in", **layer
        )
        for layer in layers
        if layer["reason"]
    ]
    for lines in (cases, kept):
        yield from lines[:_MOST_LINES_SHOWN]
        if (hidden := len(lines) - _MOST_LINES_SHOWN) > 0:
            yield f"    and {hidden} more, which the JSON and HTML reports list"
