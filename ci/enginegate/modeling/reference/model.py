"""A reference or control model: one sequence at a time, with no cache."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from enginegate.artifacts.formats import shipped_formats
from enginegate.artifacts.model_files import adapter_config, layer_of
from enginegate.contract import TOP_LOGPROBS, Adapter, Answer, Query, ReferenceDevice, Scorer, Scores, Tokens
from enginegate.modeling.adapters import activate_adapter, load_adapter
from enginegate.modeling.deferred import widen
from enginegate.modeling.export import KvScales
from enginegate.modeling.loading import load_model, require_device
from enginegate.modeling.reference.noise import Draws, Noise
from enginegate.modeling.reference.simulation import Rounding, RoundingCache, simulate
from enginegate.modeling.reference.streaming import Units
from enginegate.modeling.tensors import fast_half_precision
from enginegate.modeling.weights import open_checkpoint

_ROWS_AT_ONCE = 64
"""Widening a few rows of logits at a time keeps the vocabulary-sized temporaries small."""
_IMPOSSIBLE_LOGIT = -1e4
"""Given to a token that this model cannot produce, which an engine with a wider vocabulary may name."""
_CACHE_NAMES = ("past_key_values", "cache_params")
"""State-space models have the second name for it. With neither, each step starts afresh."""
_LIKELIEST_KEPT = 5
"""The length of each step of `Generated.likeliest`."""


class ReferenceModel:
    """The model that a `Scorer` describes, ready to score or generate.

    If it is `streamed`, its matrices stay in the checkpoint, and its work belongs in `streaming.run_together`. With
    `fused_experts`, a layer's experts stay in the form that an adapter of them needs, and are read all at once.
    """

    def __init__(
        self, scorer: Scorer, reference_device: ReferenceDevice, streamed: bool = False, fused_experts: bool = False
    ) -> None:
        self.device = require_device(reference_device.device)
        self.streamed = streamed
        self.rounding = Rounding()
        if streamed or scorer.export or scorer.round_to_nearest:
            self.model = simulate(scorer, self.rounding, self.device, fused_experts)
        else:
            where: dict[str, Any] = {"device_map": self.device} if self.device.type == "cuda" else {}
            self.model = load_model(scorer.folder, scorer.dtype, scorer.attention, **where)
        self.units = Units(self.model)
        if streamed:
            self.units.make_sequences_wait()
        else:
            self.units.widen_all(self.device)
            widen(self.model)
        self.size = sum(parameter.nbytes for parameter in self.model.parameters())
        self._dtype = self.model.dtype
        self._noise = Noise(self.model, self.rounding)
        self.kv_format = scorer.kv_cache or (shipped_formats(scorer.export)[1] if scorer.export else None)
        self._kv_scales = _kv_scales(scorer, self.device) if self.kv_format else None
        # A model's own code may predate this argument.
        self._keeps_logits = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        self._peft: Any = None
        self._lora_names: dict[Adapter, str] = {}
        """The name under which `_peft` holds each LoRA adapter."""
        self._lora_on: str | None = None
        self._prompt_tuned: dict[Adapter, Any] = {}
        """The model under each prompt-tuning adapter."""

    @contextlib.contextmanager
    def conditions(self, scorer: Scorer, adapter: Adapter | None, draws: Draws) -> Iterator[None]:
        """Switch on the scorer's noise, and this adapter and no other. `last_logits` and `greedy` need it."""
        self._switch_to(adapter)
        with self._noise.applied(scorer, draws), fast_half_precision(self._dtype, self.device):
            yield

    @torch.no_grad()
    def logits(self, tokens: Tokens, rows: int, adapter: Adapter | None = None) -> torch.Tensor:
        """The logits at the last `rows` positions, with no noise."""
        self._switch_to(adapter)
        with fast_half_precision(self._dtype, self.device):
            return self.last_logits(tokens, rows, adapter)

    @torch.no_grad()
    def answer(self, scorer: Scorer, query: Query) -> Answer:
        """Score one query, with whatever noise the scorer asks for."""
        with self.conditions(scorer, query.adapter, Draws(query.tokens)):
            logits = self.last_logits(query.tokens, len(query.ids), query.adapter, scorer.default_kv_scales)
        return answer_from(logits, query)

    def last_logits(
        self, tokens: Tokens, rows: int, adapter: Adapter | None, default_kv_scales: bool = False
    ) -> torch.Tensor:
        """The logits at the last `rows` positions, under the conditions that are on."""
        ids = torch.tensor([tokens], device=self.device)
        return self.batch_logits(ids, adapter, default_kv_scales, **self._last(rows))[0, -rows:]

    def batch_logits(
        self, ids: torch.Tensor, adapter: Adapter | None, default_kv_scales: bool = False, **options: Any
    ) -> torch.Tensor:
        """The logits of a batch with no padding before its tokens, under the conditions that are on."""
        if self.kv_format:
            options["past_key_values"] = self.new_cache(default_kv_scales)
        logits: torch.Tensor = self._callable(adapter)(input_ids=ids, use_cache=False, **options).logits
        return logits

    def new_cache(self, default_kv_scales: bool = False) -> RoundingCache | None:
        """What rounds one pass's keys and values, if the model has a quantized cache."""
        if not self.kv_format:
            return None
        scales = {} if default_kv_scales else self._kv_scales
        return RoundingCache(self.model.config, self.kv_format, scales, self.rounding)

    def greedy(self, prompt: Tokens, steps: int, ends: Tokens, adapter: Adapter | None) -> Iterator[Tokens]:
        """Yields the five likeliest tokens at each step. Only this uses a cache: tasks would take hours without."""
        tokens = prompt
        cache: dict[str, Any] = {}
        for _ in range(steps):
            ids = torch.tensor([tokens[-1:] if cache else tokens], device=self.device)
            output = self._callable(adapter)(input_ids=ids, use_cache=True, **cache, **self._last(1))
            likeliest = tuple(output.logits[0, -1].topk(_LIKELIEST_KEPT).indices.tolist())
            yield likeliest
            if likeliest[0] in ends:
                return
            tokens += likeliest[:1]
            cache = {name: output[name] for name in _CACHE_NAMES if name in output}

    def stray_keys(self, adapter: Adapter) -> list[str]:
        """LoRA matrices that only the adapter's file has, or only its configuration. peft merely warns of them."""
        import peft

        self.load(adapter)
        if adapter not in self._lora_names:
            return []
        name = self._lora_names[adapter]
        used = peft.get_peft_model_state_dict(self._peft, adapter_name=name, save_embedding_layers=False)
        stored = peft.load_peft_weights(str(adapter.path), device="cpu")
        keys = set(used) ^ set(stored)
        # transformers renames experts and some heads as it loads, so their keys cannot be matched by name.
        return sorted(key for key in keys if ".lora_" in key and layer_of(key) is not None and ".experts." not in key)

    def load(self, adapter: Adapter | None) -> None:
        """Add an adapter to the model, which must not happen while sequences are on their way through it."""
        if adapter is None or adapter in self._lora_names or adapter in self._prompt_tuned:
            return
        import peft

        if adapter_config(adapter.path).get("peft_type") == "PROMPT_TUNING":
            self._prompt_tuned[adapter] = peft.PeftModel.from_pretrained(self.model, str(adapter.path))
            self._prompt_tuned[adapter].prompt_encoder.to(self.device)
            return
        name = f"adapter{len(self._lora_names)}"
        self._peft = load_adapter(self.model, self._peft, adapter.path, name)
        self._lora_names[adapter] = name
        self._switch_lora(name)

    def _last(self, rows: int) -> dict[str, Any]:
        """The argument that makes the model compute only the last rows of logits, if it takes one."""
        return {"logits_to_keep": rows} if self._keeps_logits else {}

    def _callable(self, adapter: Adapter | None) -> Any:
        return self._prompt_tuned.get(adapter, self.model) if adapter else self.model

    def _switch_to(self, adapter: Adapter | None) -> None:
        self.load(adapter)
        name = self._lora_names.get(adapter) if adapter else None
        if name != self._lora_on:
            self._switch_lora(name)

    def _switch_lora(self, name: str | None) -> None:
        # One active adapter is peft's plain path, which shares nothing with the mixed batches under test.
        if name is None:
            self._peft.base_model.disable_adapter_layers()
        else:
            self._peft.base_model.enable_adapter_layers()
            activate_adapter(self._peft, name)
        self._lora_on = name


def answer_from(logits: torch.Tensor, query: Query, with_likeliest: bool = False) -> Answer:
    """The log-probabilities that a query asks for, from the logits at its positions."""
    normaliser = torch.cat([rows.float().logsumexp(dim=-1) for rows in logits.split(_ROWS_AT_ONCE)]).double()
    ids = torch.from_numpy(query.ids).to(logits.device)
    if query.likeliest:
        ids = torch.cat((ids, logits.topk(query.likeliest).indices), dim=1)
    vocab = logits.shape[1]
    picked = logits.gather(1, ids.clamp(0, vocab - 1)).double().masked_fill(ids >= vocab, _IMPOSSIBLE_LOGIT)
    logprobs = picked - normaliser[:, None]
    likeliest = None
    if with_likeliest:
        best = logits.topk(min(TOP_LOGPROBS, vocab))
        likeliest = Scores(best.indices.cpu().numpy(), (best.values.double() - normaliser[:, None]).cpu().numpy())
    return Answer(logprobs.cpu().numpy(), normaliser.cpu().numpy(), ids.cpu().numpy(), likeliest)


def _kv_scales(scorer: Scorer, device: torch.device) -> KvScales | None:
    """The calibrated scales of the cache. Plain rounding has none, not even 1.0."""
    if scorer.round_to_nearest:
        return None
    stored = open_checkpoint(scorer.export).kv_scales if scorer.export else {}
    return {layer: (keys.to(device), values.to(device)) for layer, (keys, values) in stored.items()}
