"""The package as users get it: from a wheel and from a git URL, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import Distribution

import pytest
from places import ROOT

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process]

ORIGINS = ["from_wheel", pytest.param("from_git", marks=pytest.mark.slow)]


def run(*command, cwd, site=None):
    env = os.environ | {"PYTHONPATH": str(site or "")}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Only jax2tf itself: its dependencies are those of the environment that runs the tests."""
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *options, "-t", "site", requirement, cwd=folder)
    return folder / "site"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the working tree's package."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "jax2tf", folder / "jax2tf", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Package", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, source, cwd=folder)
    return install(next(folder.glob("*.whl")), folder)


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return install(f"git+{source.as_uri()}", tmp_path_factory.mktemp("git"))


def contents(package):
    files = [p for p in package.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    return {file.relative_to(package).as_posix(): file.read_bytes() for file in files}


@pytest.mark.parametrize("origin", ORIGINS)
def test_every_file_and_the_command_are_installed(origin, source, request, tmp_path):
    site = request.getfixturevalue(origin)
    installed = contents(site / "jax2tf")
    assert installed == contents(source / "jax2tf")
    assert {"py.typed", "backends/tfjs/runtime.cjs"} <= set(installed)
    where = run(sys.executable, "-c", "import jax2tf; print(jax2tf)", cwd=tmp_path, site=site)
    assert str(site) in where
    assert "export" in run(site / "bin" / "jax2tf", "--help", cwd=tmp_path, site=site)


def test_tensorflow_is_only_an_extra(from_wheel):
    requirements = Distribution.at(next(from_wheel.glob("*.dist-info"))).requires
    always = [text for text in requirements if "extra ==" not in text]
    assert any(text.startswith("jax") for text in always)
    assert not [text for text in always if re.search("tensorflow|keras", text)]


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.slow
def test_the_quick_start_runs(origin, request, tmp_path):
    shutil.copy(ROOT / "examples" / "quickstart.py", tmp_path)
    output = run(
        sys.executable, "quickstart.py", cwd=tmp_path, site=request.getfixturevalue(origin)
    )
    in_jax, in_tensorflow = map(float, re.findall(r"accuracy: ([\d.]+)%", output))
    assert in_jax == in_tensorflow > 95
    assert (tmp_path / "out" / "digits" / "saved_model.pb").exists()
