import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_new_folder_is_a_suite_and_its_failure_stops_nothing(tmp_path, suites):
    for name in ("Makefile", "noxfile.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    folder = suites(
        "smoke: [{model: tiny}]", "def test_it(case): assert case.suite != 'broken'\ndef test_not(): assert 0"
    )
    folder = folder.rename(tmp_path / "suites")
    shutil.copytree(folder / "demo", folder / "broken")

    command = ["make", "smoke", f"NOX={sys.executable} -m nox --no-venv", "ARGS=-k test_it"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode != 0
    summary = json.loads((tmp_path / "reports" / "summary.json").read_text())
    assert [(case["suite"], case["outcome"]) for case in summary["cases"]] == [("broken", "failed"), ("demo", "passed")]
