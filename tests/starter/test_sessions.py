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
