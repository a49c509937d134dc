"""The lines that load a .tflite file and call it."""

from collections.abc import Iterator

from jax2tf.backends.common import source_text as text
from jax2tf.backends.common.reader import Snippet, Usage

# The values of org.tensorflow.lite.DataType.
_IN_KOTLIN = {"float32", "int32", "uint8", "int64", "bool", "int16", "int8"}


def snippets(usage: Usage) -> Iterator[Snippet]:
    if not usage.signature:
        return
    yield Snippet("Python", "LiteRT", _python(usage), tested=True)
    is_static = all(port.is_static for port in usage.inputs.values())
    if is_static and usage.dtypes <= {"float32", "int32", "uint8"}:
        yield Snippet("JavaScript", "LiteRT.js", _javascript(usage), tested=True)
    if usage.dtypes <= text.CPP_TYPES.keys():
        yield Snippet("C++", "LiteRT", _cpp(usage), tested=False)
    if usage.dtypes <= _IN_KOTLIN and usage.inputs:  # It refuses a call without inputs.
        yield Snippet("Kotlin", "LiteRT", _kotlin(usage), tested=False)


def _python(usage: Usage) -> list[str]:
    path, signature = map(text.python, (usage.path, usage.signature))
    return [
        "import numpy as np",
        "from ai_edge_litert.interpreter import Interpreter",
        f"run = Interpreter({path}).get_signature_runner({signature})",
        *text.python_call(usage, "run(**inputs)"),
    ]


def _javascript(usage: Usage) -> list[str]:
    url, signature = text.url(usage.path.name), text.javascript(usage.signature)
    return [
        'import { loadAndCompile, loadLiteRt, Tensor } from "@litertjs/core";',
        'await loadLiteRt("wasm/"); // A copy of the package\'s folder of that name.',
        f'const model = await loadAndCompile({url}, {{ accelerator: "wasm" }});',
        *text.javascript_call(
            usage, "new Tensor({data}, {shape})", f"await model.run({signature}, inputs)", ".data()"
        ),
    ]


def _cpp(usage: Usage) -> list[str]:
    body = [
        f"auto model = tflite::FlatBufferModel::BuildFromFile({text.cpp(usage.path)});",
        "tflite::ops::builtin::BuiltinOpResolver resolver;",
        "std::unique_ptr<tflite::Interpreter> interpreter;",
        "if (!model || tflite::InterpreterBuilder(*model, resolver)(&interpreter)) return 1;",
        f"auto* runner = interpreter->GetSignatureRunner({text.cpp(usage.signature)});",
        *(
            f"if (runner->ResizeInputTensor({text.cpp(name)}, {{{text.sizes(x)}}})) return 1;"
            for name, x in usage.inputs.items()
            if not x.is_static
        ),
        "if (runner->AllocateTensors()) return 1;",
        *(
            f"std::fill_n(static_cast<{text.CPP_TYPES[x.dtype]}*>(runner->input_tensor("
            f"{text.cpp(name)})->data.data), {x.example_size}, 0);  // {text.remark(x)}"
            for name, x in usage.inputs.items()
        ),
        "if (runner->Invoke()) return 1;",
        *(
            f"std::cout << +static_cast<const {text.CPP_TYPES[y.dtype]}*>(runner->output_tensor("
            f"{text.cpp(name)})->data.data)[0] << '\\n';  // {remark}"
            for name, y, remark in text.output_remarks(usage)
        ),
    ]
    headers = ("interpreter", "interpreter_builder", "kernels/register", "model_builder")
    return text.cpp_program(
        ["<algorithm>", "<iostream>", *(f'"tensorflow/lite/{name}.h"' for name in headers)], body
    )


def _kotlin(usage: Usage) -> list[str]:
    signature = text.kotlin(usage.signature)
    return [
        "import java.io.File",
        "import java.nio.ByteBuffer",
        "import java.nio.ByteOrder",
        "import org.tensorflow.lite.Interpreter",
        "",
        f"fun run(folder: File) = Interpreter(File(folder, {text.kotlin(usage.path.name)})).use {{",
        text.KOTLIN_ZEROS,
        *(
            f"    it.resizeInput({place}, intArrayOf({text.sizes(x)}))"
            for place, x in enumerate(usage.inputs.values())
            if not x.is_static
        ),
        "    val inputs = HashMap<String, Any>()",
        *(
            f"    inputs[{text.kotlin(name)}] = zeros({x.example_bytes}) // {text.remark(x)}"
            for name, x in usage.inputs.items()
        ),
        f"    it.runSignature(inputs, HashMap(), {signature})",
        *(
            f"    println(it.getOutputTensorFromSignature({text.kotlin(name)}, {signature})"
            f".asReadOnlyBuffer()) // {remark}"
            for name, _, remark in text.output_remarks(usage)
        ),
        "}",
    ]
