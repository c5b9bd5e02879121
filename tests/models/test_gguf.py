"""GGUF files as models: the folder that stands for one, and the values that are read from it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tests.gguf_models import MODELS, folder_for, model_of, quantized, rewritten, tensors_of

from enginegate.artifacts import gguf_source
from enginegate.artifacts.model_files import read_json
from enginegate.artifacts.sources import gguf_file, locate, shape_of
from enginegate.backends.openai.spec import OpenaiSpec
from enginegate.errors import InputError, SetupError
from enginegate.modeling.export import Grid
from enginegate.modeling.loading import end_tokens, load_config, load_model, load_tokenizer
from enginegate.modeling.synthetic import make_miniature
from enginegate.modeling.weights import gguf as reader
from enginegate.modeling.weights import open_checkpoint
from enginegate.modeling.weights.stored import Part
from enginegate.plan.schema import Model
from enginegate.tools.drill import gguf_files

TYPES = gguf.GGMLQuantizationType
ONES = (np.ones(32, np.float32), TYPES.F32)


@pytest.fixture(scope="module")
def file(llama, tmp_path_factory):
    """The Llama miniature in F32."""
    folder = tmp_path_factory.mktemp("gguf")
    gguf_files.write(llama, "F32", folder)
    return folder / gguf_files.FILE


@pytest.mark.parametrize("name", MODELS)
def test_a_file_computes_what_its_original_does(name, tmp_path):
    make_miniature(MODELS[name], tmp_path / "original")
    gguf_files.write(tmp_path / "original", "F32", tmp_path)
    folder = folder_for(tmp_path / gguf_files.FILE)
    tokens = torch.arange(100, 200)[None]

    stored = load_file(tmp_path / "original" / "model.safetensors")
    torch.testing.assert_close(tensors_of(folder), stored, atol=1e-6, rtol=0)
    expected = load_model(tmp_path / "original", "float32", "eager")(tokens).logits
    torch.testing.assert_close(model_of(folder)(tokens).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", gguf.quants._type_traits, ids=lambda kind: kind.name)
def test_every_type_is_decoded_as_the_library_decodes_it(kind):
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    codes = np.random.default_rng(0).integers(256, size=(5, 4 * block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):  # some random scales are not numbers
        expected = gguf.dequantize(codes, kind)
        decoded = reader.dequantized(torch.from_numpy(codes), kind.name)
    np.testing.assert_allclose(decoded, expected, rtol=1e-6)


def test_a_quantized_file_is_read_as_transformers_loads_it(file, tmp_path):
    small = quantized(file, tmp_path / "small.gguf", TYPES.Q4_0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=small.name, dtype=torch.float32)
    torch.testing.assert_close(tensors_of(folder_for(small)), dict(theirs.state_dict()), atol=0, rtol=0)


def test_opening_reads_no_tensor_and_says_how_each_is_rounded(file, tmp_path, monkeypatch):
    long_blocks = {"blk.0.ffn_down.weight": (np.zeros((256, 2 * 210), np.uint8), TYPES.Q6_K)}
    small = quantized(file, tmp_path / "small.gguf", TYPES.Q4_0)
    folder = folder_for(rewritten(small, tmp_path / "mixed.gguf", tensors=long_blocks))
    monkeypatch.delattr(Part, "read_into")
    weights = open_checkpoint(folder).weights

    def rounding(name):
        weight = weights[f"model.{name}.weight"]
        return weight.grid, weight.inputs and weight.inputs.grid

    assert rounding("layers.0.mlp.up_proj") == (Grid("int4", 1, 32), Grid("int8", 1, 32))
    assert rounding("layers.0.mlp.down_proj") == (Grid("int6", 1, 16), Grid("int8", 1, 256))
    assert rounding("embed_tokens") == (Grid("int4", 1, 32), None)
    assert rounding("norm") == (None, None)


@pytest.mark.parametrize(("kind", "dtype"), [(TYPES.F16, "float16"), (TYPES.BF16, "bfloat16")])
def test_a_file_of_half_precision_gives_its_values_and_the_default_dtype(file, llama, tmp_path, kind, dtype):
    folder = folder_for(quantized(file, tmp_path / "half.gguf", kind))
    name = "model.layers.1.self_attn.k_proj.weight"
    assert torch.equal(tensors_of(folder)[name], load_file(llama / "model.safetensors")[name].to(getattr(torch, dtype)))
    assert OpenaiSpec().defaults(folder) == {"dtype": dtype}


def test_the_tokenizer_and_the_settings_are_the_files_own(file, llama, tmp_path):
    folder = folder_for(rewritten(file, tmp_path / "same.gguf", {"general.sampling.temp": 0.6}))
    text = "In 1984 <|user|>they  said: naïve!\n"
    assert load_tokenizer(folder).encode(text) == load_tokenizer(llama).encode(text)
    assert load_tokenizer(folder).chat_template == load_tokenizer(llama).chat_template
    assert end_tokens(folder, load_config(folder)) == end_tokens(llama, load_config(llama))
    assert read_json(folder / "generation_config.json")["temperature"] == 0.6

    unmarked = folder_for(rewritten(file, tmp_path / "unmarked.gguf", {"tokenizer.ggml.add_bos_token": False}))
    assert load_tokenizer(unmarked).encode(text) == load_tokenizer(llama).encode(text)[1:]


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "rwkv7"}, {}, "the architecture rwkv7"),
        ({"general.type": "adapter"}, {}, "holds no model"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "the key llama.attention.max_alibi_bias"),
        ({"llama.rope.dimension_count": 32}, {}, "llama.rope.dimension_count = 32"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type = longrope"),
        ({"llama.attention.head_count_kv": [2, 2, 1, 2]}, {}, "differs from layer to layer"),
        ({"llama.block_count": None}, {}, "lacks the key llama.block_count"),
        ({"llama.attention.head_count": 0}, {}, "llama.attention.head_count is 0"),
        ({"llama.block_count": "four"}, {}, "llama.block_count is four"),
        ({"llama.feed_forward_length": 256}, {}, r"has the shape \(512, 256\)"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "the pre-tokenizer viking"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "the tokenizer rwkv"),
        ({"split.count": 2}, {}, "is one of 2 parts"),
        ({}, {"rope_factors_long.weight": ONES}, "LongRoPE"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "the tensor blk.0.attn_q_norm.weight"),
        ({}, {"blk.3.ffn_up.weight": None}, "lacks the tensor blk.3.ffn_up.weight"),
        ({}, {"output_norm.weight": (np.ones(256, np.int32), TYPES.I32)}, "tensors of type I32"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(file, tmp_path, keys, tensors, words):
    with pytest.raises(InputError, match=f"odd.gguf.*{words}"):
        folder_for(rewritten(file, tmp_path / "odd.gguf", keys, tensors))


@pytest.mark.parametrize("kept", [4, 30, 5000, -1000])
def test_a_file_that_is_cut_short_is_refused(file, tmp_path, kept):
    (tmp_path / "short.gguf").write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"short\.gguf is damaged or cut short"):
        folder_for(tmp_path / "short.gguf")


def test_a_folder_stands_for_its_only_model(tmp_path):
    for name in ("a-00002-of-00002.gguf", "a-00001-of-00002.gguf", "mmproj-a.gguf"):
        (tmp_path / name).touch()
    assert gguf_file(Model(source=str(tmp_path))) == tmp_path / "a-00001-of-00002.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(InputError, match="holds 2 GGUF models"):
        locate(Model(source=str(tmp_path)))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(InputError, match="To check a GGUF file, name the file itself"):
        locate(Model(source=str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("gone.gguf", None, "gone.gguf: no such file"),
        ("page.gguf", b"<html>", "page.gguf is damaged"),
        ("model.safetensors", b"{}", "model.safetensors is not a GGUF file"),
        ("a-00001-of-00002.gguf", b"GGUF", "a-00002-of-00002.gguf is missing"),
    ],
)
def test_a_source_that_is_no_whole_model_is_bad_input(cli, tmp_path, name, content, words):
    if content:
        (tmp_path / name).write_bytes(content)
    done = cli("check", name)
    assert done.returncode == 2 and words in done.stderr


def test_a_missing_package_names_the_extra(file, monkeypatch):
    monkeypatch.setattr(gguf_source, "_MAKERS_PACKAGES", ("not-installed",))
    with pytest.raises(SetupError, match=r"the package not-installed.*`gguf` extra"):
        locate(Model(source=str(file)))


@pytest.mark.integration
def test_the_folder_is_made_once_and_again_when_the_file_changes(file, tmp_path, cli, capsys):
    blob = shutil.copy(file, tmp_path / "sha256-0123")  # as Ollama names its files
    model = Model(source=str(blob))
    with ThreadPoolExecutor() as threads:
        (folder,) = set(threads.map(locate, [model] * 3))
    assert capsys.readouterr().err.count("store: building") == 1
    assert folder.is_relative_to(os.environ["ENGINEGATE_CACHE"]) and (folder / "sha256-0123.gguf").samefile(blob)
    assert (shape_of(model).quant, shape_of(model).hidden) == ("gguf", 256)

    os.truncate(blob, 100_000)
    done = cli("check", blob)
    assert done.returncode == 2 and f"{blob} is damaged or cut short" in done.stderr


def test_the_parts_of_a_split_model_are_read_as_one(file, tmp_path):
    rewritten(file, tmp_path / "split.gguf", split_max_tensors=15)
    parts = sorted(tmp_path.glob("split-*.gguf"))
    assert len(parts) == 3
    whole = folder_for(rewritten(file, tmp_path / "whole.gguf"))
    torch.testing.assert_close(tensors_of(folder_for(*parts)), tensors_of(whole), atol=0, rtol=0)
