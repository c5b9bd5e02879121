import json
import shutil

import pytest

from enginegate.tools.drill.catalogue import behind_vllm
from enginegate.tools.drill.healthy import WRONG_ON_VLLM, runs_on_servers, served_runs


def test_served_runs_need_both_programs(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name == "llama-server")
    assert not list(served_runs(200, seed=2))
    monkeypatch.setattr(shutil, "which", lambda name: name)
    few, many = list(served_runs(1, seed=2)), list(served_runs(200, seed=2))
    assert many[: len(few)] == few and len({run.seed for run in many}) == len(many) == 12
    assert {run.gguf for run in few} == {"F16", "Q8_0", "Q4_0"}


def test_each_defect_behind_vllm_has_a_healthy_twin_among_the_runs_on_servers():
    runs = list(runs_on_servers(30, seed=2))
    assert runs[:7] == list(runs_on_servers(7, seed=2)) and len({run.seed for run in runs}) == 30
    assert not any(run.edit or run.defect for run in runs)
    healthy = {(run.model_name, run.feature, run.settings) for run in runs if run.vllm}
    planted = {(trial.model_name, trial.feature, trial.settings) for trial in behind_vllm()}
    assert [feature for _, feature, _ in planted - healthy] == [WRONG_ON_VLLM]


def test_a_drill_on_servers_names_the_program_that_is_missing(cli, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name != "vllm")
    done = cli("drill", "--servers")
    assert done.returncode == 3 and "--servers needs vllm on PATH" in done.stderr


@pytest.mark.integration
@pytest.mark.slow
def test_healthy_gguf_files_raise_no_alarm(program, command, tmp_path):
    program("llama-server"), program("llama-quantize")
    done = command("drill", "--healthy", 1, "--quick", "-k", "served")
    runs = json.loads((tmp_path / "reports" / "drill.json").read_text())["runs"]
    half, eight_bits, four_bits = (run["outcome"] for run in runs)
    assert half == eight_bits == "quiet", done.stdout
    # llama-server scores no output with part of a character, and under 4 bits the tokens alone show too little.
    assert four_bits in ("quiet", "inconclusive"), done.stdout
    assert all(run["device"].startswith("llama.cpp") for run in runs)
