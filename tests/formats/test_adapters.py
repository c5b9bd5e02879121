"""Seeded adapters for a checkpoint that ships quantized."""

import pytest
from safetensors.torch import load_file

from enginegate.errors import InputError
from enginegate.modeling import synthetic


def seeded_tensors(source, out):
    out.mkdir()
    synthetic.make_adapters(source, (), 1, 0, "float32", out)
    synthetic.make_prompt_adapter(source, out)
    return {name: tensor for file in out.glob("*/*.safetensors") for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("variant", ["awq", "gptq"])
def test_they_are_about_those_of_its_original(written, tmp_path, variant):
    folder, original = written(variant)
    made = seeded_tensors(folder, tmp_path / "made")
    expected = seeded_tensors(original, tmp_path / "expected")
    assert made.keys() == expected.keys() > {"prompt_embeddings"}
    for name, tensor in expected.items():
        assert made[name].sign().equal(tensor.sign()), name
        assert 0.5 < made[name].norm() / tensor.norm() < 2, name  # AWQ moves factors from one matrix to the next


def test_a_folder_with_no_weights_gets_none(llama, edited, tmp_path):
    bare = edited(llama)
    (bare / "model.safetensors").unlink()
    with pytest.raises(InputError, match="holds no weights"):
        seeded_tensors(bare, tmp_path / "made")
