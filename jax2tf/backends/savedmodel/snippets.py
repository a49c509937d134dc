"""The lines that load a SavedModel and call it."""

from collections.abc import Iterator

from jax2tf.backends.common import source_text as text
from jax2tf.backends.common.reader import Snippet, Usage

_CPP_TYPES = text.CPP_TYPES | {"string": "tf::tstring"}
# In org.tensorflow.types.
_JAVA_TYPES = {
    x: f"T{x.title()}" for x in ("float32", "float64", "int32", "int64", "uint8", "bool")
}


def snippets(usage: Usage) -> Iterator[Snippet]:
    yield Snippet("Python", "TensorFlow", _python(usage), tested=True)
    if usage.dtypes <= _CPP_TYPES.keys():
        yield Snippet("C++", "TensorFlow", _cpp(usage), tested=True)
    if usage.dtypes <= _JAVA_TYPES.keys():
        yield Snippet("Kotlin", "TensorFlow Java", _kotlin(usage), tested=False)


def _python(usage: Usage) -> list[str]:
    return [
        "import numpy as np",
        "import tensorflow as tf",
        f"model = tf.saved_model.load({text.python(usage.path)})",
        *text.python_call(usage, f"model.signatures[{text.python(usage.signature)}](**inputs)"),
    ]


def _cpp(usage: Usage) -> list[str]:
    path = text.cpp(usage.path)
    body = [
        "namespace tf = tensorflow;  // Link libtensorflow_cc with -Wl,--no-as-needed.",
        "tf::SavedModelBundleLite model;",
        f'TF_CHECK_OK(tf::LoadSavedModel({{}}, {{}}, {path}, {{"serve"}}, &model));',
        f"const auto& signature = model.GetSignatures().at({text.cpp(usage.signature)});",
        "std::vector<std::pair<std::string, tf::Tensor>> inputs;",
    ]
    for name, x in usage.inputs.items():
        kind = _CPP_TYPES[x.dtype]
        tensor = (
            f"tf::Tensor(tf::DataTypeToEnum<{kind}>::v(), tf::TensorShape({{{text.sizes(x)}}}))"
        )
        body += [
            f"inputs.emplace_back(signature.inputs().at({text.cpp(name)}).name(), {tensor});",
            f"inputs.back().second.flat<{kind}>().setConstant({{}});  // {text.remark(x)}",
        ]
    names = ", ".join(f"signature.outputs().at({text.cpp(name)}).name()" for name in usage.outputs)
    body += [
        "std::vector<tf::Tensor> outputs;",
        f"TF_CHECK_OK(model.GetSession()->Run(inputs, {{{names}}}, {{}}, &outputs));",
        *(
            f"std::cout << outputs[{place}].SummarizeValue(8) << '\\n';  // {remark}"
            for place, (_, _, remark) in enumerate(text.output_remarks(usage))
        ),
    ]
    return text.cpp_program(["<iostream>", '"tensorflow/cc/saved_model/loader.h"'], body)


def _kotlin(usage: Usage) -> list[str]:
    return [
        "import org.tensorflow.SavedModelBundle",
        "import org.tensorflow.Tensor",
        "import org.tensorflow.ndarray.Shape",
        "import org.tensorflow.types.*",
        "",
        f'fun main() = SavedModelBundle.load({text.kotlin(usage.path)}, "serve").use {{ model ->',
        "    val inputs = HashMap<String, Tensor>() // Fill each one: it starts with any values.",
        *(
            f"    inputs[{text.kotlin(name)}] = {_JAVA_TYPES[x.dtype]}.tensorOf("
            f"Shape.of({text.sizes(x)})) // {text.remark(x)}"
            for name, x in usage.inputs.items()
        ),
        f"    model.function({text.kotlin(usage.signature)}).call(inputs).use {{ outputs ->",
        *(
            f"        println(outputs.get({text.kotlin(name)}).get()) // {remark}"
            for name, _, remark in text.output_remarks(usage)
        ),
        "    }",
        "}",
    ]
