"""Importing the object that MODULE:NAME stands for."""

import difflib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from jax2tf.errors import InputError


def split_reference(reference: str) -> tuple[str, str]:
    module, _, name = reference.rpartition(":")
    if not module or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"cannot read the model {reference!r}; write MODULE:NAME, "
            "as in model.py:CNN or my_package.models:build"
        )
    return module, name


def import_module(module: str) -> ModuleType:
    """Import a module by its dotted name, or by the path of its file."""
    # The module may read its own options on import, and must not see ours.
    arguments, sys.argv = sys.argv, [module]
    try:
        if module.endswith(".py") or "/" in module or os.sep in module:
            return _import_file(Path(module).expanduser())
        return _import_dotted(module)
    finally:
        sys.argv = arguments


def look_up(module: ModuleType, name: str) -> object:
    """The module's attribute with this dotted name."""
    found: object = module
    for part in name.split("."):
        if not hasattr(found, part):
            names = [
                known
                for known in dir(found)
                if not known.startswith("_")
                and not isinstance(getattr(found, "__dict__", {}).get(known), ModuleType)
            ]
            close = difflib.get_close_matches(part, names, n=1)
            public = ", ".join(names[:20]) or "nothing public"
            hint = f"did you mean {close[0]}?" if close else f"it has: {public}"
            raise InputError(f"{module.__name__} has no '{name}'; {hint}")
        found = getattr(found, part)
    return found


def _prepend_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import_dotted(module: str) -> ModuleType:
    if not all(module.split(".")):
        raise InputError(f"{module!r} is neither a dotted module name nor a .py file")
    _prepend_to_path(Path.cwd())
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"no module named '{module}' is installed or in {Path.cwd()}; "
            "install it, or give the path of its .py file"
        ) from None


def _import_file(file: Path) -> ModuleType:
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"there is no Python file {file}")
    file = file.resolve()
    _prepend_to_path(Path.cwd())

    # A file in a package is imported by its full name, so that its relative imports work.
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    _prepend_to_path(root)
    if root != file.parent:
        sys.path.append(str(file.parent))
        parts = file.relative_to(root).with_suffix("").parts
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
        if module.__file__ and file.samefile(module.__file__):
            return module

    name = file.stem
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
