"""What the HTML report says, and how Chromium lays it out."""

import dataclasses
import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import pytest
from helpers import normal
from runtimes import CHROMIUM

import jax2tf
from jax2tf.exporting.html.markup import percent
from jax2tf.exporting.html.page import render

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

PARAMS = {name: normal(64, 64, seed=i) / 8 for i, name in enumerate(["first", "mid", "head"])}
MARKUP = '<i>"x"&amp;</i><script>y</script><img src=z>'


def exported(folder, **options):
    def fn(p, x):
        features = jnp.sin(x @ (p["first"] * 500)) @ p["mid"]
        return {"features": features, "logits": features @ p["head"]}

    page, inputs = folder / "report.html", {"x": "f32[b,64]"}
    options |= {"inputs": inputs, "examples": [{"x": normal(256, 64, seed=5)}]}
    report = jax2tf.export(fn, PARAMS, folder / "model.tflite", html_report=page, **options)
    assert page.read_text("utf-8") == render(report)
    return report


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """The budget widens `first`, the recipe sets `head`, and `mid` is as asked."""
    recipe = jax2tf.Recipe("dynamic", weights={"head": "float16"})
    return exported(tmp_path_factory.mktemp("quantised"), quantize=recipe)


@pytest.fixture(scope="module")
def in_float(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("float"))


def with_facts(report, **facts):
    return dataclasses.replace(report, quantization=report.quantization | facts)


def unverified(report):
    changes = {"verification": "no input has a stable answer", "max_error": None}
    return dataclasses.replace(report, verified=False, **changes)


def body(report):
    return ElementTree.fromstring(
        f"<body>{re.search('(?s)<h1>.*(?=</html>)', render(report))[0]}</body>"
    )


def text(node):
    return " ".join(node.itertext())


def cards(report):
    return [text(card) for card in body(report).find("div")]


def test_only_a_layer_that_the_budget_widened_is_called_kept_wider(quantised):
    rows = {row[0][0].text: text(row) for row in body(quantised).iterfind(".//td/div/../..")}
    assert "kept wider: in dynamic" in rows["first"]
    assert "set by the recipe" in rows["head"] and "wider" not in rows["head"]
    assert "recipe" not in rows["mid"] and "wider" not in rows["mid"]
    bars = {g.find(".//tspan").text: g[-1].get("class") for g in body(quantised).iter("g")}
    assert bars == {"first": "wider", "mid": "asked", "head": "recipe"}
    by_recipe = [x for x in quantised.quantization["layers"] if x["name"] == "head"]
    unadvised = dataclasses.replace(quantised, warnings=[])
    assert "wider" not in text(body(with_facts(unadvised, layers=by_recipe, advice=[])))


def test_the_top_class_is_that_of_the_logits_and_names_them(quantised):
    features, logits = quantised.quantization["outputs"]
    assert logits["logits"] and not features["logits"]
    features = features | {"error": 0.04, "top_class_agreement": 0.5}
    logits = logits | {"error": 0.01, "top_class_agreement": 0.975}
    shown = cards(with_facts(quantised, outputs=[features, logits]))
    assert [x for x in shown if "top class" in x] == [
        "97.5% of the rows of “logits” have JAX's top class"
    ]
    assert any(x.startswith("4% error in “features”") for x in shown)
    two = [logits | {"signature": name} for name in ("prefill", "decode")]
    assert "“logits” of decode have" in str(cards(with_facts(quantised, outputs=two)))
    no_logits = with_facts(quantised, outputs=[features, logits | {"logits": False}])
    assert "top class" not in text(body(no_logits))


def test_an_unverified_export_shows_no_error(quantised, in_float):
    for report in map(unverified, [quantised, in_float]):
        assert [x for x in cards(report) if "error" in x] == ["Not verified no error was measured"]
        assert "top class" not in text(body(report))
        assert "Not verified: no input has a stable answer" in text(body(report))
    assert "estimates" in text(body(unverified(quantised)))


@pytest.mark.parametrize(
    ("size", "start"), [(260, "74% smaller"), (1670, "67% larger"), (1000, "Same size")]
)
def test_the_change_in_size_has_its_direction(quantised, size, start):
    report = dataclasses.replace(with_facts(quantised, float_size_bytes=1000), size_bytes=size)
    assert cards(report)[1].startswith(start)


def test_errors_are_percentages_and_small_ones_keep_their_digits(quantised, in_float):
    shares = [0, 2.1e-7, 1e-3, 0.01234, 0.05, 1]
    assert list(map(percent, shares)) == ["0%", "0.000021%", "0.1%", "1.23%", "5%", "100%"]
    assert f"{percent(in_float.max_error)} largest error; 0.1% is allowed" in cards(in_float)
    for report in (quantised, in_float):
        shown = text(body(dataclasses.replace(report, min_runtime=None, limits={})))
        assert not re.findall(r"\b(?:0\.\d++|[\d.]+e-\d++)(?!%| nats| kB)", shown)


def test_advice_comes_first_and_the_rest_is_shown(quantised):
    coverage = [{"case": "t=1024", "handling": "probed", "error": 0.02}]
    report = with_facts(quantised, advice=["give more examples"], coverage=coverage)
    report = dataclasses.replace(report, min_runtime="Runtime 1.4", gaps=["a branch"])
    assert "give more examples" in text(body(report).find("section"))
    expected = ["t=1024 probed 2%", "Runtime 1.4 or later", "not covered: a branch", " nats"]
    expected += [report.quantization["measured_on"], "serving_default(x: float32[b,64])"]
    assert [x for x in expected if x not in text(body(report))] == []


def with_markup(report):
    """A report in which every text that a user can influence holds markup."""
    facts = report.quantization
    report = with_facts(
        report,
        layers=[x | dict.fromkeys(["name", "source", "reason"], MARKUP) for x in facts["layers"]],
        outputs=[x | {"name": MARKUP} for x in facts["outputs"]],
        coverage=[{"case": MARKUP, "handling": "probed", "error": None}],
        advice=[MARKUP],
    )
    texts = {"warnings": [MARKUP], "gaps": [MARKUP], "limits": {MARKUP: [MARKUP]}}
    return dataclasses.replace(report, path=Path("<i>&"), verification=MARKUP, **texts)


def test_users_text_stays_text(quantised):
    report = with_markup(quantised)
    assert not re.search("<i>|<script|<img", render(report))
    assert body(report).find(".//td/div").text == body(report).find(".//li").text == MARKUP


@pytest.mark.needs("browser")
def test_chromium_shows_every_name_without_overflow(quantised, in_float, tmp_path):
    layers, outputs = (quantised.quantization[key] for key in ("layers", "outputs"))
    name = "params/encoder/transformer_layer_{}/multi_head_attention/output_projection/kernel"
    many = [
        layers[n % 3] | {"name": name.format(n), "weights": 123_456_789, "source": "/long" * 30}
        for n in range(100)
    ]
    reports = {
        "quantised": quantised,
        "float": dataclasses.replace(in_float, path=Path("a_long_name" * 12)),
        "unverified": unverified(quantised),
        "many": with_facts(quantised, layers=many, outputs=[x | {"name": name} for x in outputs]),
        "markup": with_markup(quantised),
    }
    for label, report in reports.items():
        (tmp_path / f"{label}.html").write_text(render(report), "utf-8")
    driver = Path(__file__).with_name("measure_pages.cjs")
    printed = subprocess.check_output(["node", driver, CHROMIUM, tmp_path, "360", "1280"])
    layouts = json.loads(printed)
    assert len(layouts) == 2 * len(reports)
    for seen in layouts:
        facts = reports[Path(seen["file"]).stem].quantization
        assert seen["overflow"] == seen["injected"] == 0, seen["file"]
        assert seen["names"] == [x["name"] for x in (facts["layers"] if facts else [])]
