"""A real llama-server, judged against the very file that it serves."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from tests.gguf_models import MODELS, folder_for, model_of, rewritten, with_scales_raised

from enginegate.artifacts import bundled
from enginegate.artifacts.miniatures import SPECIAL_TOKENS, VOCAB
from enginegate.artifacts.sources import locate
from enginegate.contract import Request
from enginegate.modeling.synthetic import make_miniature
from enginegate.plan.schema import Model
from enginegate.tools.drill import gguf_files

pytestmark = pytest.mark.integration
KINDS = gguf.TokenType
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def serving(program, start_server):
    def serving(file, *flags):
        where = ("--host", "{host}", "--port", "{port}", "--threads", "1", "--ctx-size", "2048")
        return start_server(program("llama-server"), "--model", str(file), *where, *flags)

    return serving


@pytest.fixture
def check(command):
    def check(file, url, *flags):
        return command("check", file, "--backend", "openai", "--url", url, "--tier", "smoke", *flags)

    return check


@pytest.fixture(scope="module")
def healthy(program, llama, tmp_path_factory):
    """The Llama miniature in Q4_0."""
    program("llama-quantize")
    folder = tmp_path_factory.mktemp("gguf")
    gguf_files.write(llama, "Q4_0", folder)
    return folder / gguf_files.FILE


@pytest.fixture(scope="module")
def spoiled(healthy):
    return with_scales_raised(healthy, healthy.with_name("spoiled.gguf"), "blk.2.ffn_down.weight", 1.25)


def test_a_healthy_file_passes_and_its_quality_and_scales_are_judged_with_a_reference(healthy, llama, serving, check):
    with serving(healthy) as url:
        done = check(healthy, url, "--reference", llama, "-k", "conversion or ragged_batch or quality or scales")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.summary["counts"]["passed"] == 4


def test_a_server_with_a_wrong_scale_fails_against_the_file_alone(healthy, spoiled, serving, check):
    with serving(spoiled) as url:
        done = check(healthy, url, "-k", "ragged_batch")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "groups of tokens are over their limits" in done.stdout


@pytest.mark.slow
def test_a_file_with_a_wrong_scale_fails_against_its_original(spoiled, llama, serving, check):
    with serving(spoiled) as url:
        done = check(spoiled, url, "--reference", llama, "-k", "scales")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "model.layers.2.mlp.down_proj comes back 1.25 times as large" in done.stdout


@pytest.mark.slow
def test_a_suite_takes_a_file_as_its_source(healthy, suites, command):
    start = ["llama-server", "--model", "{model}", "--host", "{host}", "--port", "{port}", "--threads", "1"]
    suite = {"server": {"command": start}, "smoke": [{"model": "tiny", "dtype": "float16"}]}
    tests = "from enginegate import checks\ntest_ragged = checks.standard('ragged_batch')"
    folder = suites(json.dumps(suite), tests, "models: {tiny: {source: tiny.gguf}}")
    (folder / "tiny.gguf").symlink_to(healthy)
    done = command("run", "--backend", "openai", "--suites", folder)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.summary["counts"]["passed"] == 1 and "float16-gguf" in done.stdout


@pytest.mark.slow
def test_smollm2_passes_against_its_file_and_fails_with_half_its_rope_base(program, serving, check, tmp_path):
    program("llama-quantize")
    gguf_files.write(locate(Model(source=SMOLLM2)), "Q4_K_M", tmp_path)
    file = tmp_path / gguf_files.FILE
    with serving(file) as url:
        done = check(file, url, "-k", "long_prompts")
    assert done.returncode == 0, done.stdout + done.stderr
    with serving(file, "--rope-freq-base", "50000") as url:
        done = check(file, url, "-k", "long_prompts")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "groups of tokens are over their limits" in done.stdout


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_is_read_as_the_server_reads_it(name, serving, load, tmp_path):
    make_miniature(MODELS[name], tmp_path / "original")
    gguf_files.write(tmp_path / "original", "F32", tmp_path)
    folder = folder_for(tmp_path / gguf_files.FILE)
    prompt = tuple(range(300, 600))
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    with serving(tmp_path / gguf_files.FILE, *exact) as url:
        (completion,) = load(folder, url=url).generate([Request(prompt, 1, logit_bias=((700, 100.0),))])
    scores = completion.outputs[0].scores
    ours = model_of(folder)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    # ggml looks Gemma's GELU up in a table of float16.
    np.testing.assert_allclose(scores.logprobs[0], ours[scores.ids[0]], atol=5e-3 if "gemma" in name else 1e-4)


def test_a_recurrent_model_is_not_sent_what_would_kill_its_server(serving, load, tmp_path):
    make_miniature(MODELS["qwen3_5"], tmp_path / "original")
    gguf_files.write(tmp_path / "original", "F32", tmp_path)
    with serving(tmp_path / gguf_files.FILE) as url:
        engine = load(folder_for(tmp_path / gguf_files.FILE), url=url)
        answers = [engine.generate([Request(tuple(range(300, 370)), 1)])[0] for _ in range(2)]
        assert "recurrent layers" in engine.profile().lacks["reuse counts"]
    assert [answer.error for answer in answers] == [None, None]


def sentencepiece_keys():
    """A vocabulary like Llama 2's: special tokens, a token for each byte, and pieces with scores."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    count = VOCAB - 256 - len(SPECIAL_TOKENS)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=count, show_progress=False)
    tokenizer.train_from_iterator(bundled.passages(), trainer)
    pieces = [tokenizer.id_to_token(token) for token in range(count)]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "tokenizer.ggml.token_type": [KINDS.CONTROL] * len(SPECIAL_TOKENS)
        + [KINDS.BYTE] * 256
        + [KINDS.NORMAL] * count,
        "tokenizer.ggml.scores": [-float(token) for token in range(VOCAB)],
        "tokenizer.ggml.merges": None,
    }


def padded_keys(file):
    """The miniature's vocabulary, ending as Qwen's does: in a token that is not special, and then in unused ones."""
    fields = gguf.GGUFReader(file).fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    return {
        "tokenizer.ggml.tokens": [*tokens[:-3], "<think>", "[PAD1022]", "[PAD1023]"],
        "tokenizer.ggml.token_type": [*kinds[:-3], KINDS.USER_DEFINED, KINDS.UNUSED, KINDS.UNUSED],
        "tokenizer.ggml.merges": merges[:-3],
    }


@pytest.mark.parametrize(
    "kind",
    [
        *("llama-bpe", "qwen2", "Llama 2"),
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("gpt-2", "smollm", "gpt-4o", "tekken", "Gemma", "Phi-3")
        ),
    ],
)
def test_each_tokenizer_is_read_as_the_server_reads_it(kind, llama, serving, load, tmp_path):
    gguf_files.write(llama, "F32", tmp_path)
    file = tmp_path / gguf_files.FILE
    if kind.islower():
        keys = padded_keys(file) | {"tokenizer.ggml.pre": kind}
    else:
        keys = sentencepiece_keys() | {"general.name": kind, "tokenizer.ggml.add_space_prefix": kind != "Gemma"}
    if kind == "Phi-3":  # llama.cpp looks these up
        keys["tokenizer.ggml.tokens"][:4] = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    file = rewritten(file, tmp_path / "changed.gguf", keys | {"tokenizer.ggml.add_bos_token": None})
    folder = folder_for(file)
    with serving(file) as url:
        comparison = load(folder, url=url).compare_text(folder)
    assert {proof.gate: proof.problems for proof in comparison.evidence} == dict.fromkeys(
        ("tokenizer", "chat template", "end tokens", "generation settings"), ()
    )
