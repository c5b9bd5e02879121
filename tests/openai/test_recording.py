"""A server is recorded on a machine that has no weights."""

import runpy
import shutil
import zipfile
from pathlib import Path

import pytest

Vllm = runpy.run_path(str(Path(__file__).with_name("mocks.py")))["Vllm"]
KEY = "sk-Zq81xLmW0pTe7RkA"


@pytest.mark.integration
def test_a_server_is_recorded_with_no_weights_and_no_key(command, serve, llama, edited, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    small = shutil.copytree(llama, tmp_path / "small", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ["--backend", "openai", "--url", serve(Vllm, llama, key=KEY).url, "--dtype", "float32", "--tier", "smoke"]
    recorded = command(
        "check", small, *flags, "-k", f"conversion or ragged or stopping or {KEY}", "--record", "run.zip"
    )
    assert (recorded.returncode, "NOT JUDGED: 2 recorded, 1 passed" in recorded.stdout) == (3, True), recorded.stdout
    with zipfile.ZipFile(tmp_path / "run.zip") as recording:
        assert not [name for name in recording.namelist() if KEY.encode() in recording.read(name)]

    unfound = command("judge", "run.zip")
    assert (unfound.returncode, "holds no weights" in unfound.stderr) == (2, True), unfound.stderr
    right = command("judge", "run.zip", "--model", llama, "--reference-memory", "0.009")
    assert (right.returncode, right.summary["ran_on"].startswith("openai on")) == (0, True), right.stdout
    logs = "".join(log.read_text() for log in (tmp_path / "reports/logs").iterdir())
    assert logs.count("streamed ") == 1
    other = edited(llama, lambda weights: weights["model.layers.1.mlp.down_proj.weight"].mul_(1.1))
    assert command("judge", "run.zip", "--model", other).returncode == 1
