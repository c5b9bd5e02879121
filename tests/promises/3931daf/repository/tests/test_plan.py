import json
from pathlib import Path

import pytest
from enginegate.cli import main

SUITES = sorted(path.parent.name for path in Path("suites").glob("*/suite.yaml"))


@pytest.mark.parametrize("tier", ["smoke", "pr", "nightly"])
@pytest.mark.parametrize("suite", SUITES)
def test_the_suite_is_valid_and_has_cases(suite, tier, capsys):
    cases = []
    for backend in ("torch", "trtllm"):
        assert main(["plan", suite, "--tier", tier, "--backend", backend, "--json"]) == 0
        cases += json.loads(capsys.readouterr().out)
    assert cases
