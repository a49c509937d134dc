"""The page's JavaScript libraries: their makers' npm packages, at the versions that are tested."""

import json
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from jax2tf.backends.tfjs.runtime import package_folders
from jax2tf.errors import MissingDependencyError

_NPM_SECONDS = 600


class Package(NamedTuple):
    name: str
    version: str
    # By its name on the site, each file's place in the package.
    files: Mapping[str, str]

    def is_in(self, folder: Path) -> bool:
        file = folder / self.name / "package.json"
        return file.is_file() and json.loads(file.read_bytes()).get("version") == self.version


def _builds(folder: str, stems: Iterable[str], script: str) -> dict[str, str]:
    return {f"{x}.{end}": f"{folder}/{x}.{end}" for x in stems for end in (script, "wasm")}


_LITERT_BUILDS = [f"litert_wasm{x}_internal" for x in ("", "_compat", "_threaded")]
_ONNX_BUILDS = ["ort-wasm-simd-threaded"]
FOR_TEXT = [
    Package("@huggingface/tokenizers", "0.2.0", {"tokenizers.mjs": "dist/tokenizers.min.mjs"}),
    Package("@huggingface/jinja", "0.5.13", {"jinja.js": "dist/index.js"}),
    Package("markdown-it", "15.2.2", {"markdown-it.mjs": "dist/browser/markdown-it.esm.min.mjs"}),
]
RUNTIMES = {
    "litert": [
        Package("@litertjs/wasm-utils", "2.5.3", {"wasm-utils.js": "dist/index.js"}),
        Package(
            "@litertjs/core",
            "2.5.3",
            {"litert.js": "dist/index.js", **_builds("wasm", _LITERT_BUILDS, "js")},
        ),
    ],
    "onnx": [
        Package(
            "onnxruntime-web",
            "1.31.1",
            {"ort.mjs": "dist/ort.wasm.min.mjs", **_builds("dist", _ONNX_BUILDS, "mjs")},
        )
    ],
}


def copy_libraries(runtime: str, target: Path, scratch: Path) -> None:
    """Copies them from a node_modules folder that has them, or else has npm fetch them."""
    packages = FOR_TEXT + RUNTIMES[runtime]
    holding = (folder for folder in package_folders() if all(x.is_in(folder) for x in packages))
    folder = next(holding, None) or _install(packages, scratch)
    target.mkdir()
    for package in packages:
        for name, place in package.files.items():
            shutil.copyfile(folder / package.name / place, target / name)
        for licence in (folder / package.name).glob("LICENSE*"):
            shutil.copyfile(licence, target / f"LICENSE-{Path(package.name).name}.txt")


def _install(packages: Iterable[Package], scratch: Path) -> Path:
    wanted = [f"{x.name}@{x.version}" for x in packages]
    if not (npm := shutil.which("npm")):
        raise MissingDependencyError(
            "the page's JavaScript libraries come through npm, which is not installed: get it "
            "with Node.js, from https://nodejs.org"
        )
    command = [npm, "install", "--prefix", str(scratch), "--ignore-scripts", "--no-audit", *wanted]
    try:
        subprocess.run(command, capture_output=True, check=True, timeout=_NPM_SECONDS)
    except subprocess.SubprocessError as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()[:400]
        raise MissingDependencyError(
            f"npm could not fetch the page's libraries. Run `npm install {' '.join(wanted)}` "
            f"where that works, and point NODE_PATH at its node_modules\n{said}"
        ) from None
    return scratch / "node_modules"
