"""The JSON Schemas agree with what the core reads and writes."""

import json
import re
import runpy

import pytest

from gradaudit import ConfigError
from gradaudit._backends import BACKENDS
from gradaudit._cli import main
from gradaudit._native import core
from loops import ROOT
from reports import MAKERS, report

jsonschema = pytest.importorskip("jsonschema")
yaml = pytest.importorskip("yaml")


@pytest.fixture
def validator(capsys):
    def of(name):
        assert main(["schema", name]) == 0
        schema = json.loads(capsys.readouterr().out)
        jsonschema.Draft7Validator.check_schema(schema)
        return jsonschema.Draft7Validator(schema)

    return of


@pytest.mark.parametrize("sort", MAKERS)
def test_reports_fit_and_no_field_is_left_out(sort, validator):
    reports, fields = validator("report"), report(sort).to_dict()
    reports.validate(fields)
    known = reports.schema["properties"]
    assert fields.keys() == known.keys()
    assert fields["coverage"].keys() <= known["coverage"]["properties"].keys()
    assert not reports.is_valid({**fields, "verdict": "maybe"})


def test_the_sample_configs_fit(validator):
    configs = validator("config")
    texts = [path.read_text() for path in ROOT.glob("[ce]*/**/*.yaml")]
    for page in ROOT.glob("docs/*.md"):
        texts += re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    assert len(texts) > 5
    for text in texts:
        core.Config().read_settings(text, "sample")
        configs.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "warmup: -1",
        "train: {scripts: a.py}",
        "train: {script: []}",
        "tolerance: 0.1",
        "tolerance: {}",
        "tolerance: {relative: -1e-3}",
        "tolerance: {relative: 1, atol: 1}",
        "probes: [{kinds: [grad]}]",
        "probes: {match: a, kinds: []}",
        "allow: [{match: a}]",
        "steps: {until: 3}",
        "check: []",
        "check: [parity, [accumulation]]",
    ],
)
def test_both_refuse(text, validator):
    assert not validator("config").is_valid(yaml.safe_load(text))
    with pytest.raises(ConfigError):
        core.Config().read_settings(text, "sample")


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("{%s: 1}", "properties"),
        ("backend: %s", "definitions/backend/enum"),
        ("check: %s", "definitions/check/enum"),
        ("compile: {%s: 1}", "properties/compile/properties"),
        ("probes: {%s: 1}", "definitions/rule/properties"),
        ("probes: {kinds: %s}", "definitions/kind/enum"),
        ("allow: {cause: %s}", "definitions/cause/enum"),
    ],
)
def test_both_know_the_same_words(text, path, validator):
    words = validator("config").schema
    for key in path.split("/"):
        words = words[key]
    with pytest.raises(ConfigError, match="use one of") as error:
        core.Config().read_settings(text % ("z" * 40), "sample")
    assert set(str(error.value).partition("use one of ")[2].split(", ")) == set(words)


def test_the_schemas_lists_are_the_cores():
    schemas = runpy.run_path(str(ROOT / "scripts/generate.py"))["schemas"]()
    assert {path: path.read_text() for path in schemas} == schemas
    for path in schemas:
        causes = json.loads(path.read_text())["definitions"]["cause"]
        assert causes.get("enum", causes.get("examples")) == core.words()["cause"]


def test_every_backend_that_a_config_can_name_has_a_class():
    assert {"auto", *BACKENDS} == set(core.words()["backend"])
