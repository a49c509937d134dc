"""An existing Micro folder: what it holds, running it, and the lines that load it."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping

from jax2tf.backends.common import about, attachments, source_text
from jax2tf.backends.common.protocol import Arrays
from jax2tf.backends.common.reader import Contents, Reader, Run, SignaturePorts, Snippet, Usage
from jax2tf.backends.micro import cpp, files
from jax2tf.backends.micro.runtime import MicroRuntime
from jax2tf.backends.tflite.reader import TfliteReader

_RESET = "reset"


class MicroReader(Reader):
    def contents(self) -> Contents:
        found = TfliteReader(self.path / files.MODEL).contents()
        if "VAR_HANDLE" in found.op_counts:
            found.signatures[_RESET] = SignaturePorts({}, {})
        described = json.loads(attachments.read(self.path).get(about.FILE, b"{}"))
        runtime = "TFLite Micro with these ops; it has no numbered releases"
        return dataclasses.replace(
            found, about=about.About.from_dict(described), min_runtime=runtime
        )

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        def run(signature: str, inputs: Arrays) -> Arrays:
            is_reset = signature == _RESET and not inputs
            return micro.reset(self.path) if is_reset else micro.run(self.path, inputs)

        with MicroRuntime() as micro:
            yield {"TFLite Micro": run}

    def snippets(self, usage: Usage) -> Iterator[Snippet]:
        yield Snippet("Python", "tflite-micro", _in_python(usage), tested=True)
        yield Snippet("C++", "TFLite Micro", _in_cpp(usage), tested=True)


def _in_python(usage: Usage) -> list[str]:
    path = source_text.python(usage.path / files.MODEL)
    return [
        "import numpy as np",
        "from tflite_micro import runtime",
        "",
        f"model = runtime.Interpreter.from_file({path}, arena_size=2**28)",
        *(
            f'model.set_input(np.zeros([{source_text.sizes(x)}], "{x.dtype}"), {index})  '
            f"# {name}: {source_text.remark(x)}"
            for index, (name, x) in enumerate(usage.inputs.items())
        ),
        "model.invoke()",
        *(
            f"print(model.get_output({index}))  # {name}: {text}"
            for index, (name, _, text) in enumerate(source_text.output_remarks(usage))
        ),
    ]


def _in_cpp(usage: Usage) -> list[str]:
    space = cpp.namespace(usage.path.name)
    inputs = zip(cpp.identifiers("input", usage.inputs), usage.inputs.values())
    outputs = zip(cpp.identifiers("output", usage.outputs), source_text.output_remarks(usage))
    body = [
        f"alignas(16) static uint8_t arena[{space}::kArenaSize];",
        f"static {space}::Runner runner(arena, sizeof arena);",
        "if (runner.Init() != kTfLiteOk) return 1;",
        *(
            f"memset(runner.{name}(), 0, {x.example_bytes});  // {source_text.remark(x)}"
            for name, x in inputs
        ),
        "if (runner.Invoke() != kTfLiteOk) return 1;",
        *(
            f'printf("%g\\n", static_cast<double>(runner.{name}()[0]));  // {text}'
            for name, (*_, text) in outputs
        ),
    ]
    return source_text.cpp_program(["<stdio.h>", "<string.h>", f'"{files.RUNNER}"'], body)
