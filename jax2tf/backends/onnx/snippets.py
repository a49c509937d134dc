"""The lines that load a model on ONNX Runtime and call it."""

from collections.abc import Iterator
from pathlib import Path

from jax2tf.backends.common import source_text as text
from jax2tf.backends.common.reader import Snippet, Usage
from jax2tf.backends.onnx import origin

_RUNTIME = "ONNX Runtime"
_JAVA_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}
_JAVA_TYPES |= {x: x.upper() for x in ("bool", "uint8", "int8", "int16", "int32", "int64")}


def snippets(usage: Usage) -> Iterator[Snippet]:
    file = origin.model_path(usage.path, usage.signature)
    yield Snippet("Python", _RUNTIME, _python(usage, file), tested=True)
    if usage.dtypes <= text.CPP_TYPES.keys():
        yield Snippet("JavaScript", f"{_RUNTIME} Web", _javascript(usage, file), tested=True)
        yield Snippet("C++", _RUNTIME, _cpp(usage, file), tested=True)
    if usage.dtypes <= _JAVA_TYPES.keys():
        yield Snippet("Kotlin", _RUNTIME, _kotlin(usage, file), tested=False)


def _python(usage: Usage, file: Path) -> list[str]:
    call = "dict(zip((y.name for y in session.get_outputs()), session.run(None, inputs)))"
    return [
        "import numpy as np",
        "import onnxruntime",
        f"session = onnxruntime.InferenceSession({text.python(file)})",
        *text.python_call(usage, call),
    ]


def _javascript(usage: Usage, file: Path) -> list[str]:
    is_folder, options = file != usage.path, ""
    folder = f"{usage.path.name}/" * is_folder
    # A browser does not look for the weights beside the model.
    for name in [origin.SHARED_WEIGHTS] if is_folder else usage.sidecars:
        weights = f"path: {text.javascript(name)}, data: {text.url(folder + name)}"
        options = f", {{ externalData: [{{ {weights} }}] }}"
    url, tensor = text.url(folder + file.name), "new ort.Tensor({dtype}, {data}, {shape})"
    return [
        'import * as ort from "onnxruntime-web";',
        f"const session = await ort.InferenceSession.create({url}{options});",
        *text.javascript_call(usage, tensor, "await session.run(inputs)", ".getData()"),
    ]


def _cpp(usage: Usage, file: Path) -> list[str]:
    inputs, outputs = (", ".join(map(text.cpp, side)) for side in (usage.inputs, usage.outputs))
    body = [
        "Ort::Env env;",
        f"Ort::Session session(env, ORT_TSTR({text.cpp(file)}), Ort::SessionOptions());",
        "Ort::AllocatorWithDefaultOptions allocator;",
        "std::vector<Ort::Value> inputs;",
    ]
    for x in usage.inputs.values():
        kind, shape = text.CPP_TYPES[x.dtype], f"std::vector<int64_t>{{{text.sizes(x)}}}.data()"
        body += [
            f"inputs.push_back(Ort::Value::CreateTensor<{kind}>(allocator, {shape}, "
            f"{len(x.example_shape)}));  // {text.remark(x)}",
            f"std::fill_n(inputs.back().GetTensorMutableData<{kind}>(), {x.example_size}, 0);",
        ]
    body += [
        f"std::vector<const char*> from{{{inputs}}}, to{{{outputs}}};",
        "auto outputs = session.Run(Ort::RunOptions(), from.data(), inputs.data(), from.size(), "
        "to.data(), to.size());",
        *(
            f"std::cout << +outputs[{place}].GetTensorData<{text.CPP_TYPES[y.dtype]}>()[0] "
            f"<< '\\n';  // {remark}"
            for place, (_, y, remark) in enumerate(text.output_remarks(usage))
        ),
    ]
    return text.cpp_program(["<algorithm>", "<iostream>", "<onnxruntime_cxx_api.h>"], body)


def _kotlin(usage: Usage, file: Path) -> list[str]:
    name = text.kotlin(file.relative_to(usage.path.parent).as_posix())
    return [
        "import ai.onnxruntime.*",
        "import java.io.File",
        "import java.nio.ByteBuffer",
        "import java.nio.ByteOrder",
        "",
        "fun run(folder: File) {",
        text.KOTLIN_ZEROS,
        "    val env = OrtEnvironment.getEnvironment()",
        f"    val session = env.createSession(File(folder, {name}).path)",
        "    val inputs = HashMap<String, OnnxTensor>()",
        *(
            f"    inputs[{text.kotlin(name)}] = OnnxTensor.createTensor(env, "
            f"zeros({x.example_bytes}), longArrayOf({text.sizes(x)}), "
            f"OnnxJavaType.{_JAVA_TYPES[x.dtype]}) // {text.remark(x)}"
            for name, x in usage.inputs.items()
        ),
        "    session.run(inputs).use { outputs ->",
        *(
            f"        println(outputs.get({text.kotlin(name)}).get().value) // {remark}"
            for name, _, remark in text.output_remarks(usage)
        ),
        "    }",
        "}",
    ]
