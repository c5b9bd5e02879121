"""The torch engine against transformers' uncached forward, for each way in which a family keeps its past."""

import random
from collections import Counter

import peft
import pytest
import torch
import transformers

from enginegate.artifacts.miniatures import miniature_config
from enginegate.backends.torch import splits
from enginegate.backends.torch.engine import TorchEngine
from enginegate.backends.torch.runner import BatchRunner
from enginegate.contract import Adapter, Request
from enginegate.errors import InputError, Unsupported
from enginegate.modeling import export, loading
from enginegate.modeling.reference import facts, sparse
from enginegate.plan.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = SMALL | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "qwen3_next": HEADS
    | LINEAR
    | SHARED
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 32},
    "lfm2": HEADS | {"layer_types": ["conv", "full_attention"]},
    "deepseek_v32": HEADS
    | {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "index_topk": 24, "index_head_dim": 64},
    "gemma4_text": HEADS
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 24,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 16,
    },
    "mamba": SMALL,
    "minimax": HEADS | EXPERTS | {"block_size": 16},
    "llama4_text": HEADS
    | EXPERTS
    | {"intermediate_size_mlp": 64, "attention_chunk_size": 24, "floor_scale": 20, "no_rope_layers": [1, 0]},
    "granite": HEADS | {"embedding_multiplier": 12.0},
    "qwen3": HEADS,
}
SLOWER_WAYS = {
    "mamba": ("prefill from a recurrent state",),
    "minimax": ("the cache", "batched decoding"),
    "llama4_text": ("batched decoding",),
}


def configured(family, **more):
    return transformers.AutoConfig.for_model(family, **FAMILIES[family] | more, initializer_range=0.15)


def built(family):
    torch.manual_seed(0)
    model = loading.blank_model(configured(family)).eval().requires_grad_(False)
    model.generation_config = transformers.GenerationConfig()
    return model


@pytest.fixture(scope="module")
def serve(llama):
    tokenizer = loading.load_tokenizer(llama)

    def serve(model, scales=None, **settings):
        runner = BatchRunner(model, tokenizer, Settings(**settings), torch.device("cpu"), scales or {})
        return TorchEngine(runner, (), Counter())

    return serve


def prompt(length):
    return tuple(random.Random(length).choices(range(3, 256), k=length))


def worst_error(model, completion):
    errors = []
    for output in completion.outputs:
        tokens = torch.tensor([completion.prompt_tokens + output.tokens[:-1]])
        logits = model(input_ids=tokens, use_cache=False).logits[0, -len(output.tokens) :]
        exact = logits.log_softmax(-1).gather(1, torch.from_numpy(output.scores.ids))
        errors.append(float((exact - torch.from_numpy(output.scores.logprobs)).abs().max()))
    return max(errors)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("granite", "qwen3")])
def test_batches_chunks_beams_and_reused_prefixes_change_no_answer(serve, family):
    model = built(family)
    engine = serve(model, beams=2, prefill_chunk=25)
    long = prompt(37)
    completions = engine.generate([Request(prompt(1), 4), Request(prompt(9), 2), Request(long, 3)])
    again = engine.generate([Request(long, 2), Request(long[:34] + prompt(2), 2)])
    completions += again + engine.generate([Request(prompt(5), 3, beams=2)])

    assert max(worst_error(model, completion) for completion in completions) < 1e-3
    has_cache = "reuse counts" not in engine.profile().lacks
    assert has_cache == (family != "minimax")
    assert [completion.reused_tokens for completion in again] == [32 * has_cache] * 2
    assert tuple(note.partition(",")[0] for note in engine.report().emulated) == SLOWER_WAYS.get(family, ())


@pytest.mark.parametrize(
    ("targets", "apart"),
    [
        ({"target_modules": ["q_proj", "shared_expert_gate"]}, False),
        ({"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, True),
    ],
    ids=["shared", "routed"],
)
def test_an_adapter_on_experts_reaches_only_its_own_rows(serve, tmp_path, targets, apart):
    adapted = peft.get_peft_model(built("qwen3_next"), peft.LoraConfig(r=4, init_lora_weights=False, **targets)).eval()
    adapted.save_pretrained(tmp_path)
    engine = serve(built("qwen3_next"), lora=1)
    requests = [Request(prompt(6), 3), Request(prompt(9), 3, adapter=Adapter("a", tmp_path)), Request(prompt(4), 3)]
    first, tuned, last = engine.generate(requests)

    plain = built("qwen3_next")
    assert (
        max(worst_error(plain, first), worst_error(adapted.requires_grad_(False), tuned), worst_error(plain, last))
        < 1e-3
    )
    assert worst_error(plain, tuned) > 0.05
    assert bool(engine.report().emulated) == apart


def test_an_nvfp4_cache_holds_rounded_values_and_is_reported_as_emulated(serve):
    scale = torch.tensor(0.01)
    engine = serve(built("lfm2"), {1: (scale, scale)}, kv_cache="nvfp4")
    _, cache = engine.runner.prefill(engine.admit(Request(prompt(9), 1)))
    ((keys, values),) = cache.stored()
    assert max(len(block.abs().unique()) for block in torch.cat((keys, values)).reshape(-1, export.NVFP4_BLOCK)) <= 8
    report = engine.report()
    assert report.kv_cache_dtype == "nvfp4"
    assert "NVFP4" in report.emulated[0]


@pytest.mark.parametrize(
    ("family", "edges"),
    [
        ("qwen3_next", {64}),
        ("deepseek_v32", {24}),
        ("gemma4_text", {24}),
        ("minimax", {16}),
        ("llama4_text", {20, 24}),
        ("qwen3", set()),
    ],
)
def test_edges_come_from_the_configuration(family, edges):
    assert facts.edges(configured(family)) == edges


def test_a_rope_limit_of_one_type_of_layer_is_found_in_a_nested_configuration():
    config = transformers.AutoConfig.for_model(**miniature_config("gemma3"))
    scaled = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200}
    config.text_config.rope_parameters["full_attention"] |= scaled
    assert (loading.rope_kind(config), loading.rope_limit(config), facts.edges(config)) == ("yarn", 200, {96, 200})


def test_a_nested_model_loads_as_it_was_saved_and_its_tower_has_no_text_layers(open_case, edited):
    from safetensors.torch import load_file

    folder = open_case("gemma3").artifacts.source
    text = transformers.AutoConfig.from_pretrained(folder).text_config.to_dict()
    claims_fp8 = edited(folder, text_config=text | {"quantization_config": {"quant_method": "fp8"}})
    model = loading.load_model(claims_fp8, "float32", weights=load_file(folder / "model.safetensors"))
    assert type(model).__name__ == "Gemma3ForConditionalGeneration"
    assert list(loading.text_layers(model)) == [f"model.language_model.layers.{layer}" for layer in range(4)]


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    transformers.XLNetConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="xlnet is not a causal language model"):
        loading.load_config(tmp_path)


def test_a_push_flips_only_the_near_ties_of_sparse_attention():
    model = built("deepseek_v32")
    indexer = next(filter(sparse.is_indexer, model.modules()))
    flipped = {}

    def count(indexer, inputs, named, chosen):
        for push in (0.0, 1e-2):
            other = sparse.flipped_choices(
                indexer, inputs, named, chosen, lambda values, push=push: values * (1 + push * torch.randn_like(values))
            )
            flipped[push] = int((other.sort().values != chosen.sort().values).any(-1).sum())

    indexer.register_forward_hook(count, with_kwargs=True)
    model(torch.tensor([prompt(100)]))
    assert flipped[0.0] == 0 < flipped[1e-2] < 50


@pytest.mark.parametrize(
    ("family", "words"), [("lfm2", "embedding_norm"), ("granite", "scale its input"), ("mamba", "norm_f")]
)
def test_stages_that_would_be_wrong_are_refused(family, words):
    splits.require_stages(built("qwen3"))
    with pytest.raises(Unsupported, match=words):
        splits.require_stages(built(family))
