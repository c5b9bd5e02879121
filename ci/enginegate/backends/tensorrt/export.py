"""Exports one step of a model to ONNX: new tokens and the past keys and values in, logits and the grown cache out."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import DynamicCache, GenerationConfig

from enginegate.backends.tensorrt.layout import GRAPH, cache_names
from enginegate.modeling.loading import end_tokens, load_model, load_tokenizer
from enginegate.plan.settings import Settings

_OPSET = 18
"""Every release of TensorRT 10 parses it."""
_DENSE_EXPERTS = ("MixtralExperts", "PhimoeExperts")
"""The modules that are exported so that every expert runs on every token."""


class _ExportedStep(torch.nn.Module):
    """A model whose inputs and outputs are all tensors. `past` is each layer's keys, then its values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        input_ids: torch.Tensor,
        position_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logit_rows: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        # With no config every layer keeps all its keys, and a sliding window is left to the mask.
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
            # `update` joined them to a tensor of another rank, which torch allows and ONNX does not.
            cache.layers[layer].keys = keys
            cache.layers[layer].values = values
        logits = self.model(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
            past_key_values=cache,
            logits_to_keep=logit_rows,
            use_cache=True,
        ).logits
        return logits, *_flat(cache)


@torch.no_grad()
def export_graph(source: Path, settings: Settings, out: Path) -> None:
    """Write the graph, its weights in a file of their own, and what is needed to serve it."""
    model = load_model(source, settings.dtype, settings.attention)
    load_tokenizer(source).save_pretrained(out)
    model.config.save_pretrained(out)
    GenerationConfig(eos_token_id=list(end_tokens(source, model.config)) or None).save_pretrained(out)
    for module in model.modules():
        if type(module).__name__ in _DENSE_EXPERTS:
            module.forward = functools.partial(_every_expert, module)

    program, layers = _trace(model)
    torch.onnx.export(
        program,
        f=out / GRAPH,
        input_names=["input_ids", "position_ids", "attention_mask", "logit_rows", *cache_names("past", layers)],
        output_names=["logits", *cache_names("present", layers)],
        opset_version=_OPSET,
        dynamo=True,
        external_data=True,
        verbose=False,
    )


def _trace(model: Any) -> tuple[torch.export.ExportedProgram, int]:
    """One step of the model, for inputs of any size. Also returns how many layers its cache has."""
    # torch.export fixes a size of 0 or 1, and takes equal sizes for one. The graph then serves those too.
    batch = 2
    logit_rows = 3
    length = 5
    past = 7
    tokens = torch.ones(batch, past + length, dtype=torch.int64)
    cache = _flat(model(input_ids=tokens[:, :past], past_key_values=DynamicCache(), use_cache=True).past_key_values)
    example = (
        tokens[:, past:].clone(),  # input_ids
        torch.arange(past, past + length).repeat(batch, 1),  # position_ids
        tokens,  # attention_mask
        torch.arange(logit_rows),
        [part.contiguous() for part in cache],
    )
    free = torch.export.Dim.DYNAMIC
    token_sizes = {0: free, 1: free}
    cache_sizes = [{0: free, 2: free}] * len(cache)
    sizes = (token_sizes, token_sizes, token_sizes, {0: free}, cache_sizes)
    program = torch.export.export(_ExportedStep(model).eval(), example, dynamic_shapes=sizes, strict=False)
    return program, len(cache) // 2


def _flat(cache: Any) -> list[torch.Tensor]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


def _every_expert(experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A forward pass that runs all the experts, and gives those that were not chosen a weight of zero.

    transformers loops over the experts that were chosen, which no graph can.
    """
    total = torch.zeros_like(hidden)
    for index, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        gate, up = functional.linear(hidden, gate_up).chunk(2, dim=-1)
        mask = chosen == index
        share = (weights * mask).sum(dim=-1, keepdim=True)
        output = functional.linear(experts.act_fn(gate) * up, down)
        total = total + (output * share).to(total.dtype)
    return total
