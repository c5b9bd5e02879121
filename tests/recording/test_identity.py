"""Whether two folders hold the same model."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from enginegate.artifacts import identity
from enginegate.artifacts.identity import Identity
from enginegate.errors import InputError

TENSORS = {name: np.random.default_rng(seed).random((256, 256), np.float32) for seed, name in enumerate("abcd")}


@pytest.fixture
def model(tmp_path):
    def model(name, *shards, files=("config.json", "tokenizer.json")):
        folder = tmp_path / name
        folder.mkdir()
        for file in files:
            (folder / file).write_text("{}")
        for number, shard in enumerate(shards):
            save_file(shard, folder / f"model-{number}.safetensors")
        return folder

    return model


@pytest.mark.parametrize("whole_bytes", [identity.WHOLE_BYTES, 0], ids=["whole", "sampled"])
def test_any_changed_tensor_shows_and_other_shards_do_not(model, monkeypatch, whole_bytes):
    monkeypatch.setattr(identity, "WHOLE_BYTES", whole_bytes)
    recorded = Identity.of(model("recorded", TENSORS))
    recorded.require_same_weights(model("resharded", *({name: tensor} for name, tensor in TENSORS.items())))
    for name, tensor in TENSORS.items():
        with pytest.raises(InputError, match="other weights"):
            recorded.require_same_weights(model(name, TENSORS | {name: tensor * np.float32(1.01)}))


def test_a_large_model_is_only_sampled(model, monkeypatch):
    folder = model("large", TENSORS, files=())
    monkeypatch.setattr(identity, "WHOLE_BYTES", 0)
    lengths = []
    pread = identity.os.pread
    monkeypatch.setattr(
        identity.os, "pread", lambda file, length, at: lengths.append(length) or pread(file, length, at)
    )
    assert Identity.of(folder).weights
    assert sum(lengths) == len(TENSORS) * 3 * 4096


def test_a_recorder_with_no_weights_accepts_any_but_needs_some(model):
    bare = model("bare")
    recorded = Identity.of(bare)
    recorded.require_same_weights(model("whole", TENSORS))
    with pytest.raises(InputError, match="holds no weights"):
        recorded.require_same_weights(bare)


def test_a_further_file_is_refused_only_if_it_could_change_the_model(model):
    recorded = Identity.of(model("recorded"))
    recorded.require_same_files(model("fuller", files=("config.json", "tokenizer.json", "merges.txt", "README.md")))
    with pytest.raises(InputError, match=r"has a hf_quant_config\.json"):
        recorded.require_same_files(model("other", files=("config.json", "tokenizer.json", "hf_quant_config.json")))
    with pytest.raises(InputError, match=r"lacks the tokenizer\.json"):
        recorded.require_same_files(model("poorer", files=("config.json",)))
