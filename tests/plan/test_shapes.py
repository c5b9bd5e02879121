"""Shapes and sizes, set against what transformers itself builds."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from enginegate.artifacts.dimensions import read_shape
from enginegate.artifacts.miniatures import CONFIGS, miniature_config
from enginegate.errors import InputError
from enginegate.plan import model_config
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape
from enginegate.plan.suite import read_catalogue

PUBLISHED = yaml.safe_load(Path(__file__).with_name("published.yaml").read_text())
SUITES = Path(__file__).parents[2] / "suites"


def true_count(config):
    """The weights of the text model that transformers builds from a config object."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config.get_text_config(decoder=True))
    return sum(weight.numel() for weight in model.parameters())


@pytest.fixture
def checkpoint(tmp_path):
    """Writes a one-layer Llama's config and some tensors, each given as its shape and numpy dtype."""

    def checkpoint(tensors, file="model.safetensors", **changes):
        (tmp_path / "config.json").write_text(
            json.dumps(miniature_config("llama") | {"num_hidden_layers": 1} | changes)
        )
        save_file({name: np.zeros(*layout) for name, layout in tensors.items()}, tmp_path / file)
        return tmp_path

    return checkpoint


@pytest.mark.parametrize("family", CONFIGS)
def test_a_miniatures_config_gives_the_size_that_transformers_builds(family):
    import transformers

    config = miniature_config(family)
    shape = Shape.from_config(config)
    built = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    assert shape.parameters == pytest.approx(true_count(built), rel=0.02)
    assert shape.layers == built.get_text_config().num_hidden_layers
    assert shape.recurrent == (family in ("qwen3_next", "nemotron_h", "lfm2"))
    assert shape.images == (family == "gemma3")


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_catalogue_has_the_published_shapes(name, tmp_path):
    """The catalogue's sizes are those of transformers' own models."""
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    listed = read_catalogue(SUITES)[name].shape
    shape = read_shape(tmp_path)
    assert shape.model_dump(exclude={"size", "rough_size"}) == listed.model_dump(exclude={"size", "rough_size"})
    assert shape.parameters == pytest.approx(listed.parameters, rel=0.001)


def test_experts_count_only_if_a_layer_has_them():
    assert Shape.from_config(miniature_config("nemotron_h") | {"n_routed_experts": 8}).experts == 0
    assert Shape.from_config({"model_type": "gemma4_text", "num_experts": 8}).experts == 0
    assert Shape.from_config({"model_type": "ernie4_5_moe", "moe_num_experts": 6}).experts == 6


def test_a_model_with_no_attention_has_a_shape():
    shape = Shape.from_config({"model_type": "mamba2"})
    assert (shape.heads, shape.recurrent, shape.impossible(Settings(pp=2))) == (0, True, None)


@pytest.mark.parametrize("changes", [{"hidden_size": "wide"}, {"num_hidden_layers": -1}, {"vocab_size": None}])
def test_a_dimension_that_is_no_number_is_refused(changes):
    with pytest.raises(InputError, match=f"no whole number '{next(iter(changes))}'"):
        Shape.from_config(miniature_config("llama") | changes)


def test_tensors_are_counted_but_not_draft_layers_or_buffers(checkpoint):
    tensors = {
        "model.layers.0.mlp.up_proj.weight": ((5, 7), "float16"),
        "model.layers.0.attn.bias": ((1, 1, 9, 9), "float32"),
        "model.layers.1.eh_proj.weight": ((3, 3), "float16"),
        "mtp.fc.weight": ((3, 3), "float16"),
    }
    assert read_shape(checkpoint(tensors)).parameters == 35


@pytest.mark.parametrize(
    ("quantization", "tensors"),
    [
        ({"quant_method": "gptq", "bits": 4}, {"qweight": ((8, 32), "int32"), "qzeros": ((1, 4), "int32")}),
        ({"quant_method": "gptq", "bits": 8}, {"qweight": ((16, 32), "int32"), "g_idx": ((64,), "int32")}),
        ({"quant_method": "awq", "bits": 4}, {"qweight": ((64, 4), "int32"), "scales": ((1, 32), "float16")}),
        ({"quant_method": "mxfp4"}, {"up_blocks": ((32, 2, 16), "uint8"), "up_scales": ((32, 2), "uint8")}),
        (
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            {"weight": ((32, 32), "uint8"), "weight_scale_2": ((), "float32")},
        ),
        (
            {"quant_method": "compressed-tensors", "format": "pack-quantized"}
            | {"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 8}}}},
            {"weight_packed": ((32, 16), "int32"), "weight_shape": ((2,), "int64")},
        ),
    ],
)
def test_a_packed_tensor_counts_as_the_values_that_it_holds(checkpoint, quantization, tensors):
    named = {f"model.layers.0.mlp.{name}": layout for name, layout in tensors.items()}
    shape = read_shape(checkpoint(named, quantization_config=quantization))
    assert (shape.parameters, shape.quant_method) == (32 * 64, quantization["quant_method"])
    assert shape.stored_bytes == sum(math.prod(size) * np.dtype(kind).itemsize for size, kind in tensors.values())


def test_a_partial_download_is_sized_by_its_index(checkpoint):
    folder = checkpoint({"a": ((2, 2), "float16")}, file="1.safetensors", dtype="float16")
    index = {"metadata": {"total_size": 2000}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert read_shape(folder).parameters == 1000


@pytest.mark.integration
def test_a_hub_model_has_the_same_shape_before_its_weights_are_fetched(tmp_path):
    """Shards plan on their own, and must agree whatever each has in its cache."""
    script = """if True:
        from enginegate.artifacts.sources import config_file, locate, shape_of
        from enginegate.plan.schema import Model
        model = Model(source="EleutherAI/pythia-14m")
        before = shape_of(model)
        assert not list(config_file(model).parent.glob("*.safetensors"))
        locate(model)
        assert shape_of(model) == before, (before, shape_of(model))
        print(before.parameters)
    """
    folders = {name: str(tmp_path / name) for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE")}
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | folders) == b"14067712\n"


@pytest.mark.integration
def test_the_recorded_classes_are_those_of_the_installed_transformers():
    """`modeling/config_classes.py` says how to write the file again."""
    described = subprocess.check_output([sys.executable, "-m", "enginegate.modeling.config_classes"], text=True)
    assert described == model_config.TABLE.read_text()


@pytest.mark.integration
def test_a_newer_transformers_is_asked_about_a_class_that_is_not_recorded(monkeypatch):
    monkeypatch.setattr(model_config, "_recorded", lambda: {"transformers": "1.0", "classes": {}})
    monkeypatch.setattr(model_config, "_installed_classes", model_config._installed_classes.__wrapped__)
    assert model_config.config_class("gemma3").text_type == "gemma3_text"


@pytest.mark.integration
@pytest.mark.slow
def test_every_causal_model_of_transformers():
    """Prints each class whose default config gives a size that is more than 2% off."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    errors = {}
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {"blt"}:  # BLT is three models, and has no one width
        try:
            config = transformers.AutoConfig.for_model(model_type)
            count = true_count(config)
        except Exception:  # some classes' defaults make no model
            continue
        errors[model_type] = Shape.from_config(json.loads(config.to_json_string(use_diff=False))).parameters / count - 1
    off = {name: round(error, 2) for name, error in sorted(errors.items()) if abs(error) > 0.02}
    print(f"{len(errors) - len(off)} of {len(errors)} are within 2%. The others: {off}")
    assert len(errors) > 150
    assert len(off) < 0.15 * len(errors)
