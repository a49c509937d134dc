"""The package's modules import only downward."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jax2tf"
MODULES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
LAYERS = [
    "errors dtypes dims targets specs",
    "ir",
    "frontend",
    "registry",
    "decompose",
    "passes",
    "rules",
    "machine emit native gradients sizes arguments program",
    "conversion calling_tf extending",
    "formats",
    "exporting",
    "__init__ cli __main__",
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names.split()}


def part(module):
    return module.split("/")[0].removesuffix(".py")


def imports(module):
    """Dotted names, without those that only annotations need."""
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


def test_imports_go_downward():
    upward = [
        (module, name)
        for module in MODULES
        for name in imports(module)
        if name.startswith("jax2tf.") and HEIGHT.get(name.split(".")[1], 0) > HEIGHT[part(module)]
    ]
    assert not upward


@pytest.mark.parametrize(
    ("library", "is_allowed"),
    [
        ("jax._src", lambda module: module.startswith("frontend/compat")),
        ("tensorflow", lambda module: HEIGHT[part(module)] >= HEIGHT["rules"]),
    ],
)
def test_library_stays_in_its_place(library, is_allowed):
    users = [m for m in MODULES if any(f"{name}.".startswith(f"{library}.") for name in imports(m))]
    assert users
    assert not [module for module in users if not is_allowed(module)]
