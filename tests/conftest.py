import gc
import os
import signal
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Every graph is checked against the op set after every pass, in subprocesses too.
os.environ["JAX2TF_VERIFY"] = "1"
# JAX spends most of its time here on compiling small programs that then run once.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")


def pytest_addoption(parser):
    add = parser.addoption
    add("--slow", action="store_true", help="also run the long sweeps")
    add("--require-runtimes", action="store_true", help="fail where a runtime is missing")
    add(
        "--require-firing",
        action="store_true",
        help="fail unless every rule, decomposition and rewrite fires; for runs of the whole suite",
    )


def pytest_configure(config):
    # A shell starts its background jobs with Ctrl-C ignored, and some tests interrupt an export.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Several formats and modes are held against one answer of JAX's, which is compiled once.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".pytest_cache/jax"))
    if config.getoption("--require-firing"):
        import firing

        firing.record()


def _starts_a_large_process(item):
    in_browser = any(mark.args == ("browser",) for mark in item.iter_markers("needs"))
    return in_browser or item.get_closest_marker("large_process") is not None


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    # One worker starts all the large processes, so that no two meet; it begins with the largest,
    # while the workers are still small. Other tests stay with their file, whose exports they share.
    items.sort(key=lambda x: (not _starts_a_large_process(x), "device_examples" not in x.path.name))
    for item in items:
        file = f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group("large" if _starts_a_large_process(item) else file))
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="a long test; run it with --slow"))


def _need(config, name):
    from runtimes import MISSING

    if reason := MISSING[name]():
        (pytest.fail if config.getoption("--require-runtimes") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        _need(item.config, *mark.args)


@pytest.fixture
def needs(request):
    """The mark as a function, for a file that cannot import pytest at its top."""
    return lambda name: _need(request.config, name)


@pytest.fixture(autouse=True, scope="module")
def _bounded_memory():
    """JAX keeps every program that it has compiled, which over the suite comes to gigabytes."""
    # A full collection would otherwise walk all of TensorFlow and JAX, each time.
    gc.freeze()
    yield
    import jax

    from jax2tf.exporting import memory

    jax.clear_caches()
    gc.unfreeze()
    gc.collect()
    memory.release()


def pytest_testnodedown(node):
    if node.config.getoption("--require-firing"):
        import firing

        firing.FIRED.update(node.workeroutput["fired"])


def pytest_sessionfinish(session):
    if not session.config.getoption("--require-firing"):
        return
    import firing

    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["fired"] = list(firing.FIRED)
    elif idle := sorted(firing.declared() - firing.FIRED):
        print("\nFAILED: these never fired; give each a test, or delete it:", *idle, sep="\n  ")
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def faulty(monkeypatch):
    """Makes a primitive that is the identity in JAX, and `exported` in every format."""
    from jax.extend.core import Primitive
    from jax.interpreters import mlir

    import jax2tf
    from jax2tf.ir import extensions

    def make(exported):
        primitive = Primitive(f"identity_{uuid.uuid4().hex}")
        primitive.def_abstract_eval(lambda x: x)
        primitive.def_impl(lambda x: x)
        mlir.register_lowering(primitive, mlir.lower_fun(lambda x: x, multiple_results=False))
        monkeypatch.setitem(extensions.USERS_DECOMPOSITIONS._handlers, primitive.name, [])
        jax2tf.decomposition(primitive.name)(exported)
        return primitive.bind

    return make


@pytest.fixture(scope="module")
def node():
    from jax2tf.backends.tfjs.runtime import TfjsRuntime

    with TfjsRuntime(timeout=120) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def litert():
    from jax2tf.backends.tflite.runtime import LiteRt

    with LiteRt() as runtime:
        yield runtime


@pytest.fixture(scope="session")
def tensorflow_release():
    """Gives the Python of an environment that holds only that TensorFlow, installed once."""

    def python_with(version):
        if sys.version_info >= (3, 12):
            pytest.skip("old releases of TensorFlow need Python 3.11")
        folder = Path(tempfile.gettempdir(), f"jax2tf-tensorflow-{version}")
        if not (folder / "installed").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run(
                [folder / "bin/pip", "install", "-q", f"tensorflow-cpu=={version}"], check=True
            )
            (folder / "installed").touch()
        return folder / "bin/python"

    return python_with
