"""A reference or control model: one sequence at a time, with no cache."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from enginegate.artifacts.model_files import adapter_config, layer_of, stored_values
from enginegate.contract import Adapter, Answer, Query, ReferenceDevice, Scorer, Tokens
from enginegate.modeling.adapters import activate_adapter, load_adapter
from enginegate.modeling.export import Export, KvScales, unit_kv_scales
from enginegate.modeling.linears import is_router
from enginegate.modeling.loading import load_model, require_device
from enginegate.modeling.reference.noise import control_noise, flipped_ties, rounded_queries
from enginegate.modeling.reference.simulation import Rounding, RoundingCache, round_to_nearest, simulate
from enginegate.modeling.tensors import fast_half_precision
from enginegate.plan.settings import DTYPE_BYTES

WEIGHT_SHARE = 0.6
"""Weights stay on the GPU only if they leave the rest of the free memory to activations and logits."""
_ROWS_AT_ONCE = 64
"""Widening a few rows of logits at a time keeps the vocabulary-sized temporaries small."""
_IMPOSSIBLE_LOGIT = -1e4
"""Given to a token that this model cannot produce, which an engine with a wider vocabulary may name."""
_LIKELIEST_KEPT = 5
"""The length of each step of `Generated.likeliest`."""


class ReferenceModel:
    """The model that a `Scorer` describes, loaded and ready to score or generate.

    If it is `offloaded`, its weights stay in host memory and each matrix visits the device while it is used.
    """

    def __init__(self, scorer: Scorer, reference_device: ReferenceDevice, offloaded: bool = False) -> None:
        self.device = require_device(reference_device.device)
        self.rounding = Rounding()
        # Made where it will stay, if that is known beforehand. Billions of values take minutes on the CPU.
        known_to_fit = not offloaded and _known_to_fit(scorer, reference_device)
        home = self.device if known_to_fit else torch.device("cpu")
        self._kv_scales: KvScales = {}
        if scorer.export:
            export = Export(scorer.export)
            self.model = simulate(scorer, export, self.rounding, home)
            self._kv_scales = export.kv_scales
        elif scorer.round_to_nearest:
            self.model = round_to_nearest(scorer, self.rounding, home)
        else:
            where: dict[str, Any] = {"device_map": home} if home.type == "cuda" else {}
            self.model = load_model(scorer.folder, scorer.dtype, scorer.attention, **where)
        if scorer.kv_cache and not self._kv_scales:
            self._kv_scales = unit_kv_scales(range(self.model.config.num_hidden_layers))
        # A model's own code may predate this argument.
        self._keeps_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        self.size = sum(parameter.nbytes for parameter in self.model.parameters())
        self.offloaded = offloaded or not (known_to_fit or fits(self.size, reference_device))
        self._place()
        self._peft: Any = None
        self._lora_names: dict[Adapter, str] = {}
        """The name under which `_peft` holds each LoRA adapter."""
        self._prompt_tuned: dict[Adapter, Any] = {}
        """The model under each prompt-tuning adapter."""

    @torch.no_grad()
    def logits(
        self, tokens: Tokens, rows: int, adapter: Adapter | None = None, default_kv_scales: bool = False
    ) -> torch.Tensor:
        """The logits at the last `rows` positions."""
        scales = unit_kv_scales(self._kv_scales) if default_kv_scales else self._kv_scales
        cache = {"past_key_values": RoundingCache(scales, self.rounding)} if scales else {}
        ids = torch.tensor([tokens], device=self.device)
        with self._using(adapter) as model, fast_half_precision(self.model.dtype, self.device):
            logits: torch.Tensor = model(input_ids=ids, use_cache=False, **self._last(rows), **cache).logits
        return logits[0, -rows:]

    def answer(self, scorer: Scorer, query: Query) -> Answer:
        """Score the query, with whatever noise the scorer asks for."""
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
        ids = torch.from_numpy(query.ids).to(logits.device)
        if query.likeliest:
            ids = torch.cat((ids, logits.topk(query.likeliest).indices), dim=1)
        vocab = logits.shape[1]
        picked = logits.gather(1, ids.clamp(0, vocab - 1)).double().masked_fill(ids >= vocab, _IMPOSSIBLE_LOGIT)
        logprobs = picked - normaliser[:, None]
        return Answer(logprobs.cpu().numpy(), normaliser.cpu().numpy(), ids.cpu().numpy())

    @torch.no_grad()
    def greedy(self, prompt: Tokens, steps: int, ends: Tokens, adapter: Adapter | None) -> Iterator[Tokens]:
        """Yields the five likeliest tokens at each step. Only this uses a cache: tasks would take hours without."""
        tokens = prompt
        cache = None
        with self._using(adapter) as model:
            for _ in range(steps):
                ids = torch.tensor([tokens], device=self.device)
                output = model(input_ids=ids, past_key_values=cache, use_cache=True, **self._last(1))
                likeliest = tuple(output.logits[0, -1].topk(_LIKELIEST_KEPT).indices.tolist())
                yield likeliest
                if likeliest[0] in ends:
                    return
                tokens = likeliest[:1]
                cache = output.past_key_values

    def stray_keys(self, adapter: Adapter) -> list[str]:
        """LoRA matrices that only the adapter's file has, or only its configuration. peft merely warns of them."""
        import peft

        self._load(adapter)
        if adapter not in self._lora_names:
            return []
        name = self._lora_names[adapter]
        used = peft.get_peft_model_state_dict(self._peft, adapter_name=name, save_embedding_layers=False)
        stored = peft.load_peft_weights(str(adapter.path), device="cpu")
        keys = set(used) ^ set(stored)
        # transformers renames experts and some heads as it loads, so their keys cannot be matched by name.
        return sorted(key for key in keys if ".lora_" in key and layer_of(key) is not None and ".experts." not in key)

    def _last(self, rows: int) -> dict[str, int]:
        """The argument that makes the model compute only the last rows of logits, if it takes one."""
        return {"logits_to_keep": rows} if self._keeps_logits else {}

    def _place(self) -> None:
        if self.offloaded:
            stream(self.model, self.device)
        else:
            self.model.to(self.device)

    def _load(self, adapter: Adapter | None) -> None:
        if adapter is None or adapter in self._lora_names or adapter in self._prompt_tuned:
            return
        import peft

        path = str(adapter.path)
        if adapter_config(adapter.path).get("peft_type") == "PROMPT_TUNING":
            self._prompt_tuned[adapter] = peft.PeftModel.from_pretrained(self.model, path)
            self._prompt_tuned[adapter].prompt_encoder.to(self.device)
            return
        name = f"adapter{len(self._lora_names)}"
        self._peft = load_adapter(self.model, self._peft, adapter.path, name)
        self._lora_names[adapter] = name
        self._place()

    @contextlib.contextmanager
    def _using(self, adapter: Adapter | None) -> Iterator[Any]:
        """The model to call, with this adapter on and no other."""
        # One active adapter is peft's plain path, which shares nothing with the mixed batches under test.
        self._load(adapter)
        with contextlib.ExitStack() as stack:
            if adapter in self._lora_names:
                activate_adapter(self._peft, self._lora_names[adapter])
            elif self._peft:
                stack.enter_context(self._peft.disable_adapter())
            yield self._prompt_tuned.get(adapter, self.model) if adapter else self.model


def expected_bytes(scorer: Scorer) -> int:
    """The size of the weights once they are loaded. 0 if the model's files do not say."""
    return stored_values(scorer.folder) * DTYPE_BYTES[scorer.dtype]


def fits(size: int, reference_device: ReferenceDevice, once_freed: int = 0) -> bool:
    """Whether so many bytes of weights may stay on the device, if `once_freed` bytes were first given back."""
    if reference_device.device == "cpu":
        return True
    room, _ = torch.cuda.mem_get_info()
    if reference_device.memory_bytes:
        room = min(room, reference_device.memory_bytes - torch.cuda.memory_reserved())
    return size <= WEIGHT_SHARE * (room + once_freed)


def _known_to_fit(scorer: Scorer, reference_device: ReferenceDevice) -> bool:
    size = expected_bytes(scorer)
    return size > 0 and fits(size, reference_device)


def stream(model: nn.Module, device: torch.device) -> None:
    """Offload the model: each matrix is copied to the device only while its module runs. Small tensors move for good.

    It is safe to call again after modules have been added.
    """
    for module in model.modules():
        has_matrix = any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))
        if is_router(module) or not has_matrix:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.data.to(device)
        elif _fetch not in module._forward_pre_hooks.values():
            module.__dict__["_streams_to"] = device
            module.register_forward_pre_hook(_fetch)
            module.register_forward_hook(_release, always_call=True)


def _fetch(module: Any, _: Any) -> None:
    at_home = dict(module._parameters)
    module.__dict__["_at_home"] = at_home
    copies = {name: parameter.to(module._streams_to) for name, parameter in at_home.items() if parameter is not None}
    module._parameters.update(copies)


def _release(module: Any, *_: Any) -> None:
    module._parameters.update(module._at_home)
