import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from enginegate.tools.init.schemas import schema_files

SUITES = Path(__file__).parents[2] / "suites"


def test_the_shipped_schemas_are_fresh():
    for name, text in schema_files().items():
        assert (SUITES / name).read_text() == text, "run `enginegate schema`"
        jsonschema.Draft202012Validator.check_schema(json.loads(text))


def test_every_shipped_file_names_a_schema_and_meets_it(validate):
    assert validate(SUITES) > 6


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("smoke: [{model: a, dtype: bf16, tp: auto, quant: none, context_fmha: on, backends: torch}]", True),
        ("matrices: [{models: a, axes: {tp: 2, beams: [1, 4]}}]", True),
        ("smoke: [{dtype: float16}]", False),
        ("smoke: [{model: a, dtype: float8}]", False),
        ("matrices: [{models: [a], axes: {beam: [1, 4]}}]", False),
        ("matrices: [{models: [a], axes: {tp: [0]}}]", False),
        ("rules: [{when: {model: a}, needs: {gpu: 2}}]", False),
        ("version: 2", False),
    ],
)
def test_the_schema_and_the_planner_agree(cli, suites, text, valid):
    schema = json.loads((SUITES / "suite.schema.json").read_text())
    assert jsonschema.Draft202012Validator(schema).is_valid(yaml.safe_load(text)) == valid
    assert (cli("plan", "--suites", suites(text, models="models: {a: {miniature: llama}}")).returncode == 0) == valid
