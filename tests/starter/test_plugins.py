"""Another package's backend, really built and installed."""

import subprocess
import sys
from pathlib import Path

import pytest

from enginegate.backends import choose_backend

pytestmark = pytest.mark.integration
SUITE = "smoke: [{model: m, backends: parrot}, {model: m, beams: 2}]"
TESTS = """
    from enginegate.contract import Request

    def test_it(engine):
        (output,) = engine.generate([Request((7, 8), 1)])[0].outputs
        assert (output.tokens, output.text) == ((7, 8), "hello")
"""


@pytest.fixture(scope="module")
def site(program, tmp_path_factory):
    site, source = tmp_path_factory.mktemp("site"), Path(__file__).with_name("plugin")
    subprocess.run(
        [program("uv"), "pip", "install", f"--python={sys.executable}", f"--target={site}", source], check=True
    )
    return site


def test_it_plans_builds_and_runs(site, command, suites, model, monkeypatch):
    folder = suites(SUITE, TESTS, f"models: {{m: {{source: {model()}}}}}")
    assert "unknown backend 'parrot'" in command("plan", "--suites", folder).stderr
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    assert "a parrot has one voice" in command("plan", "--suites", folder, "--backend", "parrot").stdout
    done = command("run", "--suites", folder, "--backend", "parrot")
    assert (done.returncode, done.summary["counts"]["passed"]) == (0, 1), done.stdout


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [("broken", 3, "does not load"), ("misnamed", 3, "whose name is"), ("parot", 2, "Did you mean 'parrot'?")],
)
def test_a_bad_one_is_explained_and_harms_no_other(site, cli, monkeypatch, name, code, message):
    monkeypatch.syspath_prepend(site)
    done = cli("plan", "--backend", name)
    assert (done.returncode, message in done.stderr) == (code, True)
    assert choose_backend("torch").name == "torch"


@pytest.mark.slow
def test_the_speed_gate_takes_it_and_refuses_its_answers_of_the_wrong_length(site, command, suites, model, monkeypatch):
    """A parrot repeats its prompt, and has no `submit`."""
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    tests = "def test_it(speed): speed.against_stored(workload={'prompt_tokens': 2, 'output_tokens': 2})"
    folder = suites(SUITE, tests, f"models: {{m: {{source: {model()}}}}}")
    done = command("run", "--suites", folder, "--backend", "parrot")
    assert (done.returncode, "a request for 1 tokens got 2" in done.stdout) == (1, True), done.stdout
