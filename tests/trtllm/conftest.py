import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

HERE = Path(__file__).parent
SUITES = HERE.parents[1] / "suites"
ONLY_1_2 = ("_tensorrt_engine.py", "builder.py", "runtime.py", "quantization.py", "models", "lora_helper.py", "*-build")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the stand-in as one line, for child processes."""

    def install(line):
        site = tmp_path / "site"
        shutil.copytree(
            HERE / "standin", site, ignore=shutil.ignore_patterns(*ONLY_1_2 if line == "1.3" else ["_torch"])
        )
        for name in ("tensorrt_llm", "tensorrt") if line == "1.2" else ("tensorrt_llm",):
            (site / f"{name}-{line}.dist-info").mkdir()
            (site / f"{name}-{line}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {line}+standin\n")
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        monkeypatch.setenv("PATH", str(site / "bin"), prepend=os.pathsep)
        return site

    return install


@pytest.fixture
def on_cpu(tmp_path):
    """Runs a command, in a folder with a space in its name, and adds the `cases` of its summary."""

    def on_cpu(*arguments):
        (folder := tmp_path / "my work").mkdir(exist_ok=True)
        command = [sys.executable, HERE / "on_cpu.py", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=3000)
        summary = folder / "reports" / "summary.json"
        done.cases = json.loads(summary.read_text())["cases"] if summary.exists() else []
        done.said = done.stdout + done.stderr
        assert {file.name for file in folder.iterdir()} <= {"reports"}
        return done

    return on_cpu


@pytest.fixture
def shipped_suites(tmp_path):
    """The suites as shipped, with a miniature in TinyLlama's place."""
    folder = Path(shutil.copytree(SUITES, tmp_path / "suites"))
    catalogue = yaml.safe_load((folder / "models.yaml").read_text())
    targets = catalogue["models"]["tinyllama"]["lora_targets"]
    catalogue["models"]["tinyllama"] = {"miniature": "llama", "lora_targets": targets}
    (folder / "models.yaml").write_text(yaml.safe_dump(catalogue))
    return folder
