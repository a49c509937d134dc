"""The generated C++, compiled and run on the interpreter in the tflite-micro wheel."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import jax2tf
from jax2tf.backends.micro.headers import resolver_method

pytestmark = [pytest.mark.needs("micro"), pytest.mark.needs("g++"), pytest.mark.any_jax]

# The methods of MicroMutableOpResolver for builtin operators, without their "Add".
METHODS = """Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BroadcastTo
    CallOnce Cast Ceil Concatenation Conv2D Cos CumSum DepthwiseConv2D Dequantize Div
    DynamicUpdateSlice Elu EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod
    FullyConnected Gather GatherNd Greater GreaterEqual HardSwish If L2Normalization LeakyRelu Less
    LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum Mean Minimum
    Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceAll ReduceMax ReduceMin Relu
    Relu6 Reshape ReverseV2 Round Rsqrt SelectV2 Shape Sin Slice Softmax Split SplitV Sqrt Square
    SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose TransposeConv VarHandle While
    """.split()  # noqa: SIM905
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wdouble-promotion", "-Wshadow", "-Werror"]
LABELS = ['"quoted" \\', "*/ ??/", "é日本", "%s\t1"]
PARAMS = {"hidden": normal(24, 32) / 5, "head": normal(32, 4) / 5}


def opcodes():
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    by_letters = {name.replace("_", ""): name for name in vars(BuiltinOperator)}
    return {x: (name := by_letters[x.upper()], getattr(BuiltinOperator, name)) for x in METHODS}


def step(p, state, frame):
    window = jnp.concatenate([state["past"], frame], 1)
    logits = jax.nn.relu(window @ p["hidden"]) @ p["head"]
    outputs = {"logits": logits, "class": state["count"], "a.b": -logits, "a-b": frame}
    return outputs, {"past": window[:, 8:], "count": state["count"] + 1}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with two exports of one name, and the headers that stand in for Micro's."""
    root = tmp_path_factory.mktemp("firmware")
    (micro := root / "tensorflow/lite/micro").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("micro_declarations.h"), root)
    for name in ("allocator", "interpreter", "log", "mutable_op_resolver", "resource_variable"):
        (micro / f"micro_{name}.h").write_text('#include "micro_declarations.h"\n')
    methods = (f"TfLiteStatus Add{x}() {{ return Add({n}); }}\n" for x, (_, n) in opcodes().items())
    (root / "resolver_methods.inc").write_text("".join(methods))

    options = {
        "to": "micro",
        "inputs": {"frame": "float32[1,8]"},
        "state": {"past": normal(1, 16), "count": np.int32(3)},
        "examples": [{"frame": x} for x in normal(24, 1, 8)],
        "test_cases": 4,
    }
    jax2tf.export(
        step, PARAMS, root / "held/9 words", labels={"logits": LABELS}, description="*/", **options
    )
    recipe = jax2tf.Recipe("int8", integer_io=True, budget=0.2)
    jax2tf.export(
        step, PARAMS, root / "passed/9 words", explicit_state=True, quantize=recipe, **options
    )
    return root


def run(project, *sources):
    """Compiles the sources with the wheel's library. Returns the status of main, and its text."""
    files = [project / f"unit{number}.cc" for number in range(len(sources))]
    for file, text in zip(files, sources):
        file.write_text(text, encoding="utf-8")
    wheel = Path(importlib.util.find_spec("tflite_micro").origin).parent
    library, program = next(wheel.rglob("_runtime*.so")), project / "program.so"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{project}", f"-I{project}/held/9 words"]
    subprocess.run(["g++", *flags, *STRICT, *files, library, "-o", program], check=True)
    # The library is a Python extension, and so loads only into Python.
    call = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).main())"
    done = subprocess.run([sys.executable, "-c", call, program], capture_output=True, timeout=60)
    return done.returncode, (done.stdout + done.stderr).decode()


def self_test(folder, function, arena="kMeasuredArenaSize"):
    return f"""
        #include "{folder}/9 words/self_test.h"
        int {function}() {{
          alignas(16) static uint8_t arena[words_model::{arena}];
          static words_model::Runner runner(arena, sizeof arena);
          return runner.Init() == kTfLiteOk ? words_model::SelfTest(runner) : 100;
        }}"""


def test_two_models_pass_their_self_tests_in_one_program(project):
    main = "int held(); int passed(); int main() { return held() != 0 || passed() != 0; }"
    assert run(project, self_test("held", "held"), self_test("passed", "passed"), main) == (0, "")


@pytest.mark.parametrize("folder", ["held", "passed"])
def test_the_self_test_fails_on_damaged_weights(project, folder):
    shutil.copytree(project / folder, damaged := project / f"damaged_{folder}")
    lines = (header := damaged / "9 words/model.h").read_text(encoding="utf-8").splitlines()
    last = max(number for number, line in enumerate(lines) if line.startswith("    0x"))
    lines[last - 20 : last - 2] = [re.sub("0x..", "0x3f", x) for x in lines[last - 20 : last - 2]]
    header.write_text("\n".join(lines), encoding="utf-8")
    status, text = run(project, self_test(damaged.name, "main", "kArenaSize"))
    assert 0 < status < 100 and "logits differs from JAX's answer" in text


def test_model_h_stands_alone_and_holds_the_file_once(project):
    folder = project / "held/9 words"
    (project / "other.cc").write_text(
        '#include "model.h"\nconst void* Other() { return words_model::ModelData(); }'
    )
    (project / "dump.cc").write_text("""
        #include <stdio.h>
        #include "model.h"
        #include "model.h"
        using namespace words_model;
        const void* Other();
        static_assert(input_frame::kShape[1] == 8 && output_class::kIndex == 1, "");
        static_assert(output_a_b::kSize == 4 && kOutputCount == 4, "");
        int main() {
          for (const char* label : output_logits::kLabels) printf("%s\\n", label);
          fwrite(ModelData(), 1, kModelSize, stdout);
          return Other() != ModelData() || reinterpret_cast<uintptr_t>(ModelData()) % 16;
        }""")
    sources = [project / "dump.cc", project / "other.cc", "-o", project / "dump"]
    subprocess.run(["g++", "-std=c++11", *STRICT, f"-I{folder}", *sources], check=True)
    labels = "".join(f"{label}\n" for label in LABELS).encode()
    expected = labels + (folder / "model.tflite").read_bytes()
    assert subprocess.check_output([project / "dump"]) == expected


def test_the_folder_is_inspected_verified_and_loaded_as_the_report_says(project):
    found = jax2tf.inspect(folder := project / "held/9 words")
    assert list(found.signatures) == ["serving_default", "reset"]
    assert found.labels == {"logits": LABELS}
    assert jax2tf.verify(folder).calls >= 4
    assert jax2tf.verify(project / "passed/9 words").calls >= 4
    code = {each["language"]: each["code"] for each in found.code}
    status, text = run(project, code["C++"])
    assert (status, text.split()[1]) == (0, "3")
    printed = subprocess.check_output([sys.executable, "-c", code["Python"]], text=True)
    assert printed.splitlines()[1] == "3"


def test_the_resolver_calls_each_method_by_its_real_name():
    named = {f"Add{method}": resolver_method(name) for method, (name, _) in opcodes().items()}
    assert list(named) == list(named.values())


@pytest.mark.slow
def test_the_headers_compile_for_a_cortex_m(project):
    if not (compiler := shutil.which("arm-none-eabi-g++")):
        pytest.skip("arm-none-eabi-g++ is not on PATH")
    (source := project / "board.cc").write_text(self_test("passed", "Test", "kArenaSize"))
    flags = ["-mcpu=cortex-m4", "-mthumb", "-Os", "-fno-exceptions", "-fno-rtti", "-std=c++17"]
    flags.append("-fno-strict-aliasing")  # For the declarations that stand in for Micro's.
    output = ["-c", source, "-o", project / "board.o"]
    subprocess.run([compiler, *flags, *STRICT, f"-I{project}", *output], check=True)
