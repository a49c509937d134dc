"""Errors from Python name Python's arguments, and the command's name its flags."""

import ast
import inspect
import json
import re

import numpy as np
import pytest
from places import ROOT

import jax2tf
from jax2tf.cli import wording
from jax2tf.cli.main import main

pytestmark = pytest.mark.any_jax

PACKAGE = ROOT / "jax2tf"
# Functions outside cli/ that only the command reaches, and which so name its flags.
FOR_THE_COMMAND = {
    "loading/calling.py": {"_check_constants"},
    "loading/functions.py": {"from_function", "_check_takes_no_weights"},
    "loading/models.py": {"load_model", "_run_factories"},
    "loading/request.py": {"abstract_inputs"},
}
ARGUMENTS = {
    name
    for each in (jax2tf.export, jax2tf.Recipe, jax2tf.Checkpoint)
    for name in inspect.signature(each).parameters
}
# These have no flag of their name.
PYTHON_ONLY = {"save_options", "precision"}


def messages(node, skipped):
    """The strings with a space in them, but for docstrings. An "x" stands for each field."""
    if isinstance(node, ast.JoinedStr):
        text = "".join(x.value if isinstance(x, ast.Constant) else "x" for x in node.values)
    else:
        text = node.value if isinstance(node, ast.Constant) else None
    if isinstance(text, str):
        yield from [text] * (" " in text)
    elif getattr(node, "name", None) not in skipped and not (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    ):
        for child in ast.iter_child_nodes(node):
            yield from messages(child, skipped)


def messages_in(*, command):
    for path in sorted(PACKAGE.rglob("*.py")):
        module = path.relative_to(PACKAGE).as_posix()
        # `convert` and `call_tf` have no command.
        if module.startswith("cli/") == command and not re.match("interop|cli/wording", module):
            tree = ast.parse(path.read_text())
            yield from ((module, x) for x in messages(tree, FOR_THE_COMMAND.get(module, ())))


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) & wording.flags()


def arguments_in(text):
    named = re.findall(r"(?<![\w-])(\w+)=(?!VALUE)|`(\w+)`|\b([a-z]+_\w+)\b", text)
    return {"".join(groups) for groups in named} & ARGUMENTS - PYTHON_ONLY


def test_no_message_for_python_names_a_flag():
    """Write `name=value`, or `name` in backticks, and the command shows its flag."""
    found = [(module, x) for module, x in messages_in(command=False) if flags_in(x)]
    assert found == []


def test_no_message_of_the_command_names_an_argument():
    shown = [(module, wording.for_command(x)) for module, x in messages_in(command=False)]
    shown += messages_in(command=True)
    assert [(module, x) for module, x in shown if arguments_in(x)] == []


def test_every_phrase_is_in_use_and_gives_real_flags():
    texts = [x for _, x in messages_in(command=False)]
    assert [x for x in wording._PHRASES if not any(re.search(x, text) for text in texts)] == []
    for text in texts:
        added = set(re.findall(r"--[\w-]+", wording.for_command(text)))
        assert added - set(re.findall(r"--[\w-]+", text)) <= wording.flags(), text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("replace it with overwrite=True.", "replace it with --overwrite."),
        ("set assume_finite=False", "set --no-assume-finite"),
        ('faster with jit_compile="auto"; try it', "faster with --jit-compile auto; try it"),
        ("with trainable=False", "with no --trainable"),
        ("pad_values={'ids': 0, 'mask': -1}", "--pad-value ids=0 --pad-value mask=-1"),
        ('as in buckets={"b": [1, 8]}', "as in --bucket b=1,8"),
        ("`to` chooses; drop integer_io", "--to chooses; drop --integer-io"),
        ("pad_values needs buckets", "--pad-value needs --bucket"),
        ("runs/jit_compile=True/m has 'pad_values' and tolerance", None),
    ],
)
def test_arguments_become_flags(text, shown):
    assert wording.for_command(text) == (shown or text)


MODELS = """
def fussy(params, x):
    raise ValueError("my layers want trainable=True, so give examples")

def double(x):
    return 2 * x
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "worded.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_one_mistake_in_both_languages(project, capsys):
    path = "sweep jit_compile=True .tflite"
    arguments = ["export", "worded.py:double", "-i", "x=f32[2]", "-o", path, "-q"]
    assert main(arguments) == 0
    assert main(arguments) == 1
    assert f"{path} holds an export; replace it with --overwrite\n" in capsys.readouterr().err
    with pytest.raises(jax2tf.InputError, match=r"replace it with overwrite=True$"):
        jax2tf.export(lambda _, x: x, None, path, inputs={"x": "f32[2]"}, to="tflite")


def test_the_models_own_error_is_not_reworded(project, capsys):
    np.savez("w.npz", w=np.ones(2))
    assert main(["check", "worded.py:fussy", "--params", "w.npz", "-i", "x=f32[2]"]) == 1
    assert "my layers want trainable=True, so give examples" in capsys.readouterr().err


def test_the_report_and_its_page_name_flags(project, capsys, tmp_path):
    arguments = ["worded.py:double", "-i", "x=f32[2]", "-o", "m.h5", "--to", "tflite"]
    assert main(["export", *arguments, "--json", "--html-report", "r.html"]) == 0
    assert any("--to chooses" in x for x in json.loads(capsys.readouterr().out)["warnings"])
    assert "--to chooses" in (tmp_path / "r.html").read_text()
