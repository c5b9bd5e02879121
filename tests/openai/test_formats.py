"""A real vLLM that serves a checkpoint as it ships, judged against that checkpoint and with no original."""

import pytest

from enginegate.tools.drill.servers import vllm_command

from ..formats import writers

pytestmark = [pytest.mark.integration, pytest.mark.slow]


@pytest.fixture
def check(program, start_server, command):
    """Serves one folder, and checks it against another."""

    def check(served, model, *flags):
        program("vllm")
        with start_server(*vllm_command(str(served), "--dtype", "bfloat16", "--served-model-name", "served")) as url:
            server = ("--backend", "openai", "--url", url, "--dtype", "bfloat16")
            return command("check", model, *server, "--tier", "smoke", *flags)

    return check


@pytest.fixture(scope="module")
def w8a8(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "w8a8"
    writers.compressed(llama, folder, {"Linear": "W8A8"})
    return folder


def test_a_compressed_tensors_checkpoint_passes(check, w8a8):
    done = check(w8a8, w8a8)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_wrong_scale_in_the_served_copy_fails(check, w8a8, edited):
    spoiled = edited(w8a8, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight_scale"].mul_(2))
    done = check(spoiled, w8a8, "-k", "ragged_batch")
    (case,) = done.summary["cases"]
    assert done.returncode == 1, done.stdout + done.stderr
    assert "fidelity" in [finding["gate"] for finding in case["findings"] if finding["outcome"] == "failed"]


def test_a_mixture_of_experts_passes(check, open_case):
    folder = open_case("qwen3_moe").artifacts.source
    done = check(folder, folder)
    assert done.returncode == 0, done.stdout + done.stderr
