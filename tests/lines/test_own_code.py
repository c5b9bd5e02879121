"""A model's own code runs only after the opt-in."""

import json

import numpy as np
import pytest

from enginegate.artifacts.miniatures import miniature_config
from enginegate.contract import TRUST_VARIABLE, Query, ReferenceDevice, Scorer
from enginegate.errors import InputError
from enginegate.modeling import checkpoint, loading, synthetic
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.plan.settings import Settings

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore")]

CODE = """
from pathlib import Path

import transformers

Path({witness!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, use_cache=None):
        output = super().forward(input_ids, use_cache=use_cache)
        output.logits = output.logits * 0
        return output
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A model whose code leaves a file named `ran`, and finds every token equally likely."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "model"
    synthetic.make_miniature(miniature_config("llama") | {"num_hidden_layers": 1}, folder)
    (folder / "own.py").write_text(CODE.format(witness=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_without_the_opt_in_nothing_runs_and_the_error_names_it(own, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, "")
    with pytest.raises(InputError, match=r"trust_remote_code: true.*--trust-remote-code"):
        loading.load_model(own, "float32")
    assert not (own.parent / "ran").exists()


def test_with_the_opt_in_the_reference_and_a_checkpoint_use_the_models_code(own, monkeypatch):
    monkeypatch.setenv(TRUST_VARIABLE, "1")
    checkpoint.make_checkpoint(own, Settings(), "cpu", (), own.parent / "converted")
    for scorer in (Scorer(folder=own), Scorer(folder=own.parent / "converted")):
        answer = ReferenceModel(scorer, ReferenceDevice("cpu")).answer(scorer, Query((1, 7, 9), np.array([[3, 4]])))
        np.testing.assert_allclose(answer.logprobs, -np.log(1024), rtol=1e-6)
    assert (own.parent / "ran").exists()
