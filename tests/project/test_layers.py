"""The package's modules import only downward."""

import ast
import functools
import re

import pytest
from places import ROOT

from jax2tf.backends import FORMATS

pytestmark = pytest.mark.any_jax

PACKAGE = ROOT / "jax2tf"
MODULES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
FORMAT_FOLDERS = {"/".join(each.backend.split(".")[1:3]) for each in FORMATS.values()}
LAYERS = [
    "errors dtypes dims",
    "ir",
    "frontend",
    "decompose",
    "passes",
    "quantise",
    "backends/common",
    "backends/tensorflow",
    "interop",
    " ".join(FORMAT_FOLDERS),
    "backends/__init__",
    "loading",
    "exporting",
    "language",
    "existing",
    "__init__ cli __main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
FORMAT_NAMES = re.compile(r"saved.?model|serving|tf\.?js|tf.?lite|litert|onnx", re.IGNORECASE)


def part(module):
    first, *rest = module.removesuffix(".py").split("/")
    if first != "backends":
        return first
    return name if (name := "/".join([first, *rest[:1]])) in HEIGHT else "backends/__init__"


@functools.cache
def imports(module):
    return list(_imports(module))


def _imports(module):
    """Yields dotted names, without those that only annotations need."""
    pending = [ast.parse((PACKAGE / module).read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


def users_of(*libraries):
    starts = tuple(f"{library}." for library in libraries)
    return {m for m in MODULES if any(f"{name}.".startswith(starts) for name in imports(m))}


def test_imports_go_downward():
    upward = [
        (module, name)
        for module in MODULES
        for name in imports(module)
        if name.startswith("jax2tf.")
        and HEIGHT.get(part(name.removeprefix("jax2tf.").replace(".", "/")), 0)
        > HEIGHT[part(module)]
    ]
    # `rule` checks the name of a TensorFlow op.
    assert upward == [("ir/extensions.py", "jax2tf.backends.tensorflow.op_names.OP_NAMES")]


def test_the_root_holds_only_vocabulary_and_the_public_names():
    names = {module for module in MODULES if "/" not in module}
    assert names == {"__init__.py", "__main__.py", "dims.py", "dtypes.py", "errors.py"}


def test_private_modules_stay_in_their_place():
    assert {module[:15] for module in users_of("jax._src")} == {"frontend/compat"}
    private = users_of("tensorflow.python", "tensorflow.compiler", "tensorflow.lite")
    private |= {m for m in MODULES if "__internal__" in (PACKAGE / m).read_text()}
    assert private == {"backends/tensorflow/compat.py"}


def test_only_formats_that_are_tensorflow_graphs_import_tensorflow():
    allowed = {"backends/tensorflow", "interop", "backends/savedmodel", "backends/tfjs"}
    assert set(map(part, users_of("tensorflow"))) == allowed


@pytest.mark.parametrize("folder", ["ir", "passes", "quantise", "exporting", "existing"])
def test_no_format_is_named(folder):
    sources = {m: (PACKAGE / m).read_text() for m in MODULES if part(m) == folder}
    assert sources
    assert {m: found for m, text in sources.items() if (found := FORMAT_NAMES.findall(text))} == {}


def test_no_module_is_imported_for_its_side_effects():
    assert not [module for module in MODULES if "F401" in (PACKAGE / module).read_text()]
