"""What a user is told when TensorRT-LLM is missing, broken or not as recorded."""

import pytest

from enginegate.backends.trtllm.spec import LAUNCHER, TrtllmSpec
from enginegate.launch.worker import Worker


@pytest.mark.parametrize("arguments", [("run",), ("check", "org/model")])
def test_without_tensorrt_llm_there_is_no_verdict_and_a_way_to_install_it(cli, arguments):
    done = cli(*arguments, "--backend", "trtllm")
    assert done.returncode == 3
    assert "not installed" in done.stderr
    assert "ENGINEGATE_TRTLLM=" in done.stderr


def test_an_install_that_crashes_on_import_is_chosen_and_never_falls_back(install, on_cpu):
    crash = "import os, sys; print('libnvinfer.so: no such file', file=sys.stderr, flush=True); os.abort()"
    (install("1.3") / "tensorrt_llm/__init__.py").write_text(crash)
    done = on_cpu("run")
    assert done.returncode == 3
    assert "fails to import" in done.stderr
    assert "libnvinfer.so" in done.stderr


@pytest.mark.integration
def test_doctor_names_each_keyword_and_flag_that_has_gone(install, on_cpu):
    site = install("1.2")
    recorded = site / "tensorrt_llm/interface.yaml"
    text = recorded.read_text().replace("return_perf_metrics", "gone").replace("--tokens_per_block", "--gone")
    recorded.write_text(text)
    (site / "tensorrt_llm/lora_helper.py").unlink()
    done = on_cpu("doctor")
    assert done.returncode == 3
    problems = [line.split("BROKEN")[1].strip() for line in done.stdout.splitlines() if "BROKEN" in line]
    assert problems[0].startswith("checked the 1.2 line")
    assert sorted(problem.split(" (")[0] for problem in problems[1:]) == [
        "tensorrt_llm.lora_helper:LoraConfig cannot be found",
        "tensorrt_llm:SamplingParams takes no return_perf_metrics",
        "trtllm-build has no --tokens_per_block",
    ]


@pytest.mark.integration
def test_launches_side_by_side_do_not_share_the_launchers_address(install, tmp_path):
    install("1.2")
    workers = [Worker(1, tmp_path / name, wrapper=[LAUNCHER]) for name in ("one", "other")]
    try:
        addresses = {worker.call("os:getenv", "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR", timeout=60)[0] for worker in workers}
    finally:
        for worker in workers:
            worker.close()
    assert len(addresses) == 2


@pytest.mark.parametrize("line", ["1.2", "1.3", "1.4"])
def test_the_installed_line_is_recognised(install, monkeypatch, line):
    monkeypatch.syspath_prepend(install(line))
    assert TrtllmSpec().line == line
