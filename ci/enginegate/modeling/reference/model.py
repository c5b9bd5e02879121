"""A reference or control model: one sequence at a time, with no cache."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from enginegate.artifacts.model_files import adapter_config, layer_of, stored_values
from enginegate.contract import Adapter, Answer, Query, ReferenceDevice, Scorer, Tokens
from enginegate.modeling.export import Export
from enginegate.modeling.linears import is_router
from enginegate.modeling.loading import activate_adapter, load_model, require_device
from enginegate.modeling.reference.noise import control_noise, flipped_ties, rounded_queries
from enginegate.modeling.reference.simulation import Rounding, RoundingCache, round_to_nearest, simulate
from enginegate.modeling.tensors import fast_half_precision
from enginegate.plan.settings import DTYPE_BYTES

WEIGHT_SHARE = 0.6
"""Weights stay on the GPU only if they leave the rest of the free memory to activations and logits."""


def fits(size: int, venue: ReferenceDevice, once_freed: int = 0) -> bool:
    """Whether so many bytes of weights may stay on the device."""
    if venue.device == "cpu":
        return True
    room = torch.cuda.mem_get_info()[0]
    if venue.memory_bytes:
        room = min(room, venue.memory_bytes - torch.cuda.memory_reserved())
    return size <= WEIGHT_SHARE * (room + once_freed)


def stream(model: nn.Module, device: torch.device) -> None:
    """Safe to call again after modules have been added."""
    for module in model.modules():
        if not is_router(module) and any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            if _fetch not in module._forward_pre_hooks.values():
                module.__dict__["_streams_to"] = device
                module.register_forward_pre_hook(_fetch)
                module.register_forward_hook(_release, always_call=True)
        else:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.data.to(device)


def _fetch(module: Any, _: Any) -> None:
    module.__dict__["_at_home"] = home = dict(module._parameters)
    module._parameters.update({name: p.to(module._streams_to) for name, p in home.items() if p is not None})


def _release(module: Any, *_: Any) -> None:
    module._parameters.update(module._at_home)


_ROWS_AT_ONCE = 64


def expected_bytes(scorer: Scorer) -> int:
    """0 if the model's files do not say."""
    return stored_values(scorer.folder) * DTYPE_BYTES[scorer.dtype]


class ReferenceModel:
    def __init__(self, scorer: Scorer, venue: ReferenceDevice, offloaded: bool = False) -> None:
        self.device, self.rounding = require_device(venue.device), Rounding()
        self._kv_scales = {}
        # Made where it will stay, if that is known beforehand. Billions of values take minutes on the CPU.
        direct = not offloaded and (expected := expected_bytes(scorer)) > 0 and fits(expected, venue)
        home = self.device if direct else torch.device("cpu")
        if scorer.export:
            export = Export(scorer.export)
            self.model, self._kv_scales = simulate(scorer, export, self.rounding, home), export.kv_scales
        elif scorer.round_to_nearest:
            self.model = round_to_nearest(scorer, self.rounding, home)
        else:
            where: dict[str, Any] = {"device_map": home} if home.type == "cuda" else {}
            self.model = load_model(scorer.folder, scorer.dtype, scorer.attention, **where)
        if scorer.kv_cache and not self._kv_scales:
            self._kv_scales = dict.fromkeys(range(self.model.config.num_hidden_layers), (torch.ones(()),) * 2)
        # A model's own code may predate this argument.
        self._keeps_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        self.size = sum(parameter.nbytes for parameter in self.model.parameters())
        self.offloaded = offloaded or not (direct or fits(self.size, venue))
        self._place()
        self._peft: Any = None
        self._adapters: dict[Adapter, str] = {}
        self._tuned: dict[Adapter, Any] = {}

    @torch.no_grad()
    def logits(
        self, tokens: Tokens, rows: int, adapter: Adapter | None = None, default_kv_scales: bool = False
    ) -> torch.Tensor:
        """The logits at the last `rows` positions."""
        scales = dict.fromkeys(self._kv_scales, (torch.ones(()),) * 2) if default_kv_scales else self._kv_scales
        cache = {"past_key_values": RoundingCache(scales, self.rounding)} if scales else {}
        ids = torch.tensor([tokens], device=self.device)
        with self._using(adapter) as model, fast_half_precision(self.model.dtype, self.device):
            logits: torch.Tensor = model(input_ids=ids, use_cache=False, **self._last(rows), **cache).logits
        return logits[0, -rows:]

    def answer(self, scorer: Scorer, query: Query) -> Answer:
        self.rounding.enabled = not scorer.weights_only
        self._load(query.adapter)
        with contextlib.ExitStack() as noise:
            if scorer.control:
                noise.enter_context(control_noise(self.model, scorer.dtype, self.rounding, query.tokens))
            if scorer.rounds_queries:
                noise.enter_context(rounded_queries())
            if scorer.near_tie:
                noise.enter_context(flipped_ties(self.model, scorer.near_tie))
            logits = self.logits(query.tokens, len(query.ids), query.adapter, scorer.default_kv_scales)
        normaliser = torch.cat([rows.float().logsumexp(dim=-1) for rows in logits.split(_ROWS_AT_ONCE)]).double()
        # An engine with a wider vocabulary may name a token that this model cannot produce.
        ids, width = torch.from_numpy(query.ids).to(logits.device), logits.shape[1]
        if query.likeliest:
            ids = torch.cat((ids, logits.topk(query.likeliest).indices), dim=1)
        picked = logits.gather(1, ids.clamp(0, width - 1)).double().masked_fill(ids >= width, -1e4)
        return Answer((picked - normaliser[:, None]).cpu().numpy(), normaliser.cpu().numpy(), ids.cpu().numpy())

    @torch.no_grad()
    def greedy(self, prompt: Tokens, steps: int, ends: Tokens, adapter: Adapter | None) -> Iterator[Tokens]:
        """Yields the five likeliest tokens at each step. Only this uses a cache: tasks would take hours without."""
        tokens, cache = prompt, None
        with self._using(adapter) as model:
            for _ in range(steps):
                ids = torch.tensor([tokens], device=self.device)
                output = model(input_ids=ids, past_key_values=cache, use_cache=True, **self._last(1))
                likeliest = tuple(output.logits[0, -1].topk(5).indices.tolist())
                yield likeliest
                if likeliest[0] in ends:
                    return
                tokens, cache = likeliest[:1], output.past_key_values

    def stray_keys(self, adapter: Adapter) -> list[str]:
        """LoRA matrices that only the adapter's file has, or only its configuration. peft merely warns of them."""
        import peft

        self._load(adapter)
        if adapter not in self._adapters:
            return []
        used = peft.get_peft_model_state_dict(
            self._peft, adapter_name=self._adapters[adapter], save_embedding_layers=False
        )
        keys = set(used) ^ set(peft.load_peft_weights(str(adapter.path), device="cpu"))
        # transformers renames experts and some heads as it loads, so their keys cannot be matched by name.
        return sorted(key for key in keys if ".lora_" in key and layer_of(key) is not None and ".experts." not in key)

    def _last(self, rows: int) -> dict[str, int]:
        return {"logits_to_keep": rows} if self._keeps_logits else {}

    def _place(self) -> None:
        if self.offloaded:
            stream(self.model, self.device)
        else:
            self.model.to(self.device)

    def _load(self, adapter: Adapter | None) -> None:
        if adapter is None or adapter in self._adapters or adapter in self._tuned:
            return
        import peft

        name, path = f"adapter{len(self._adapters)}", str(adapter.path)
        if adapter_config(adapter.path).get("peft_type") == "PROMPT_TUNING":
            self._tuned[adapter] = peft.PeftModel.from_pretrained(self.model, path)
            self._tuned[adapter].prompt_encoder.to(self.device)
            return
        if self._peft is None:
            self._peft = peft.PeftModel.from_pretrained(self.model, path, adapter_name=name)
        else:
            self._peft.load_adapter(path, adapter_name=name)
        self._peft.eval()
        self._adapters[adapter] = name
        self._place()

    @contextlib.contextmanager
    def _using(self, adapter: Adapter | None) -> Iterator[Any]:
        # One active adapter is peft's plain path, which shares nothing with the mixed batches under test.
        self._load(adapter)
        if adapter in self._adapters:
            activate_adapter(self._peft, self._adapters[adapter])
        idle = self._peft and adapter not in self._adapters
        with self._peft.disable_adapter() if idle else contextlib.nullcontext():
            yield self._tuned.get(adapter, self.model) if adapter else self.model
