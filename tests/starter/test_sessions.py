import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import nox
import pytest

from enginegate.sessions import Pipeline

ROOT = Path(__file__).parents[2]


def test_the_sessions_need_nothing_but_nox():
    code = "import sys, types; sys.modules['nox'] = types.SimpleNamespace(Session=None); import enginegate.sessions"
    subprocess.run([sys.executable, "-E", "-S", "-c", code], cwd=ROOT / "ci", check=True)


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        ("", []),
        ("--backend tensorrt", ["tensorrt"]),
        ("--backend=my-engine --tier pr", ["my-engine"]),
        ("--backend torch", []),
        ("--backend tensorrt --backend my-engine", ["my-engine"]),
    ],
)
def test_a_suite_installs_the_group_that_is_named_like_its_backend(arguments, groups, tmp_path, monkeypatch):
    (tmp_path / "suites/demo").mkdir(parents=True)
    (tmp_path / "suites/demo/suite.yaml").touch()
    (tmp_path / "pyproject.toml").write_text("[dependency-groups]\ndefault-suite = []\ntensorrt = []\nmy-engine = []\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ENGINEGATE_TRTLLM", raising=False)
    defined = {}
    monkeypatch.setattr(nox, "session", lambda *_, name=None, **__: lambda run: defined.setdefault(name, run))
    Pipeline()
    session = mock.Mock(posargs=arguments.split())
    defined["demo"](session)
    installed = [option for option in session.install.call_args.args if option.startswith("--group=")]
    assert installed == [f"--group={group}" for group in ["default-suite", *groups]]


@pytest.fixture
def nox_in(tmp_path):
    """Writes these suite files into a copy of the pipeline, and runs nox there."""

    def nox_in(files, *arguments, python=sys.executable):
        for name in ("noxfile.py", "pyproject.toml"):
            shutil.copy(ROOT / name, tmp_path)
        (tmp_path / "ci").symlink_to(ROOT / "ci")
        for name, text in files.items():
            (tmp_path / "suites" / name).mkdir(parents=True)
            (tmp_path / "suites" / name / "suite.yaml").write_bytes(text)
        return subprocess.run([python, "-m", "nox", *arguments], cwd=tmp_path, capture_output=True, text=True)

    return nox_in


ON_REQUEST = {
    "quoted": b'kind: "native"',
    "wide": "Kind : Native".encode("utf-16"),
    "flow": b"{only-when-named: y}",
    "below": b"only_when_named:\n  true",
}
UNASKED = {"plain": b"description: 'a\nkind: native'", "broken": b"smoke: ["}


def by_default(listing):
    return {line.split()[1] for line in listing.splitlines() if line.startswith("* ")}


def test_nox_reads_suite_files_as_the_planner_does(nox_in):
    assert by_default(nox_in(ON_REQUEST | UNASKED, "--list").stdout) == {*UNASKED, "report"}


@pytest.mark.integration
def test_an_environment_with_nothing_but_nox_and_uv_reads_them_too(nox_in, tmp_path):
    subprocess.run([sys.executable, ROOT / "ci/bootstrap.py", tmp_path / "tools"], check=True)
    done = nox_in(ON_REQUEST | UNASKED, "--list", python=tmp_path / "tools/bin/python")
    assert by_default(done.stdout) == {*UNASKED, "report"}, done.stderr


@pytest.mark.parametrize("name", ["smoke", "report", "drill"])
def test_a_suite_that_is_named_like_a_session_or_a_target_is_refused(nox_in, tmp_path, name):
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports/summary.json").touch()
    done = nox_in({name: b"smoke: []"}, "--no-venv")
    assert done.returncode != 0 and f"'{name}' is already a make target or a nox session" in done.stderr
    assert not (tmp_path / "reports/summary.json").exists()
