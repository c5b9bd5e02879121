import json
import re
import shlex

import pytest

from enginegate.artifacts.sources import locate
from enginegate.plan.schema import Model

PYTHIA = "EleutherAI/pythia-14m"


@pytest.mark.integration
def test_a_halved_rope_base_fails_and_the_original_passes(command, edited):
    copy = edited(locate(Model(source=PYTHIA)), rotary_emb_base=5000)
    broken = command("check", copy, "--reference", PYTHIA, "--dtype", "float32", "--tier", "smoke", "-k", "ragged")
    assert (broken.returncode, broken.summary["verdict"]) == (1, "failed")
    for words in ("than rounding explains", "the limit is", "Next: Start with", "Repeat with: enginegate check"):
        assert words in broken.stdout
    assert not re.search(r"\b(slices?|nats|control)\b|\de\+\d", broken.stdout)
    assert "The id says beams4 because" in broken.stdout
    assert "transformers with transformers" not in broken.stdout
    assert broken.summary["cases"][0]["divergence"]["tokens"][0]["candidates"]
    assert shlex.split(broken.summary["cases"][0]["repeat"])[2] == str(copy)

    healthy = command("check", PYTHIA, "--reference", PYTHIA, "--dtype", "float32", "--tier", "smoke")
    assert (healthy.returncode, healthy.summary["ran_on"]) == (0, "torch on CPU")
    assert "would have failed" in healthy.stdout
    assert "This compares transformers with transformers" in healthy.stdout
    assert "left out: any engine or conversion of yours" in healthy.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dtype", "float8"], "--dtype: unknown dtype 'float8'"),
        (["--quant", "int4"], "Did you mean 'int4_awq'?"),
        (["--quant", "nvfp4"], "no nvfp4 kernels"),
        (["--tp", "3"], "TP 3 does not divide 4 attention heads"),
        (["--pp", "0"], "--pp: expected greater than or equal to 1"),
        (["--lora", "nowhere"], "nowhere is not a folder"),
        (["--reference", "./nowhere"], "no such folder"),
        (["--engine", "."], "has no config.json"),
    ],
)
def test_bad_input_gets_one_message(cli, llama, arguments, message):
    done = cli("check", llama, *arguments)
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.integration
def test_a_damaged_checkpoint_is_bad_input_told_once(command, edited, llama):
    done = command("check", edited(llama, lambda weights: weights.pop("model.norm.weight")))
    assert done.returncode == 2
    assert done.stdout.count("lacks 1 weights, such as model.norm.weight") == 1
    assert "Traceback" not in done.stdout + done.stderr + json.dumps(done.summary)
