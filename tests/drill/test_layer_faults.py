"""Each defect of one layer changes the block that it names, and no other."""

import contextlib
import pkgutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from enginegate.artifacts.miniatures import DEEP_CONFIGS, miniature_config
from enginegate.modeling.loading import load_model
from enginegate.tools.drill import catalogue, checkpoints
from enginegate.tools.drill.faults import layers
from enginegate.tools.drill.gains import gain_runs
from enginegate.tools.drill.layer_faults import KINDS, layer_runs
from enginegate.tools.drill.wrapper import Patches

TOKENS = torch.randint(6, 1024, (2, 140), generator=torch.Generator().manual_seed(0))
DEEP = [trial for trial in catalogue.DEFECTS if trial.model.miniature in DEEP_CONFIGS]
TRIALS = [
    *layer_runs("mini-llama", len(KINDS), seed=0),
    *gain_runs("mini-llama", 3, seed=0),
    *(pytest.param(trial, marks=pytest.mark.slow) for trial in DEEP),
]


def random_model(miniature):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**miniature_config(miniature))
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def patches_of(model):
    return Patches(SimpleNamespace(runner=SimpleNamespace(model=model)), None)


def planted(model, trial):
    patches = patches_of(model)
    pkgutil.resolve_name(trial.alteration)(patches, *trial.arguments)
    return patches


def block_calls(model):
    """Each block's module, arguments and output, in the order in which the model runs them."""
    calls = {}

    def noting(place):
        return lambda module, arguments, options, output: calls.update({place: (module, arguments, options, output)})

    with contextlib.ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            for block, module in (("attention", layer.self_attn), ("mlp", layer.mlp)):
                hooks.enter_context(module.register_forward_hook(noting((number, block)), with_kwargs=True))
        model(TOKENS[:1], use_cache=False)
    return calls


def changed_blocks(calls):
    """The blocks that now give another output for the same input."""
    changed = []
    for (layer, block), (module, arguments, options, before) in calls.items():
        now = module(*arguments, **options)
        same = torch.equal(now[0], before[0]) if block == "attention" else torch.equal(now, before)
        if not same:
            changed.append((layer, block))
    return changed


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.id)
def test_a_defect_changes_only_the_block_that_it_names_and_only_while_it_is_planted(trial):
    model = random_model(trial.model.miniature)
    calls = block_calls(model)
    with planted(model, trial):
        assert changed_blocks(calls) == [(trial.place.layer, trial.place.block)]
    assert changed_blocks(calls) == []


def test_a_window_in_every_layer_is_mistrals_in_prefill_in_chunks_and_in_padded_decoding():
    model = random_model("llama")
    config = transformers.AutoConfig.for_model(
        **miniature_config("llama") | {"model_type": "mistral"}, sliding_window=8
    )
    mistral = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    mistral.load_state_dict(model.state_dict())
    tokens = TOKENS[:, :21]
    for padding in (0, 15):
        mask = torch.ones_like(tokens)
        mask[1, :padding] = 0
        cache = transformers.DynamicCache()
        with patches_of(model) as patches:
            for layer in range(config.num_hidden_layers):
                layers.window(patches, layer, 8)
            for start, end in ((0, 16), (16, 20), (20, 21)):
                ours = model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
                theirs = mistral(tokens[:, :end], attention_mask=mask[:, :end]).logits
                torch.testing.assert_close(ours[:, -1], theirs[:, -1])


@pytest.mark.parametrize("block", ["attention", "mlp"])
def test_a_gain_in_served_weights_is_the_gain_that_is_planted_at_run_time(tmp_path, block):
    model = random_model("llama")
    model.save_pretrained(tmp_path / "original")
    (tmp_path / "served").mkdir()
    checkpoints.apply_one(tmp_path / "original", "block_gain", (2, block, 0.95), tmp_path / "served")
    served = load_model(tmp_path / "served", "float32", "fused")(TOKENS[:1]).logits
    assert not torch.allclose(model(TOKENS[:1]).logits, served, atol=1e-3)
    with patches_of(model) as patches:
        layers.block_gain(patches, 2, block, 0.95)
        torch.testing.assert_close(model(TOKENS[:1]).logits, served)
