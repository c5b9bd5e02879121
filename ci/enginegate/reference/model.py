"""A reference or control model: one sequence at a time, with no cache."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from enginegate.contract import Adapter, Answer, Query, Scorer, Tokens
from enginegate.modeling.export import Export
from enginegate.modeling.loading import load_model
from enginegate.reference.noise import control_noise, flipped_ties
from enginegate.reference.simulation import Rounding, RoundingCache, simulate

_ROWS_AT_ONCE = 64


class ReferenceModel:
    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        self.device, self.rounding = device, Rounding()
        self._kv_scales = {}
        if scorer.export:
            export = Export(scorer.export)
            self.model, self._kv_scales = simulate(scorer, export, self.rounding), export.kv_scales
        else:
            self.model = load_model(scorer.folder, scorer.dtype, scorer.attention)
        self.model.to(device)
        self._peft: Any = None
        self._adapters: dict[Adapter, str] = {}

    @torch.no_grad()
    def logits(self, tokens: Tokens, rows: int, adapter: Adapter | None = None) -> torch.Tensor:
        """The logits at the last `rows` positions."""
        cache = RoundingCache(self._kv_scales, self.rounding) if self._kv_scales else None
        ids = torch.tensor([tokens], device=self.device)
        with self._using(adapter) as model:
            output = model(input_ids=ids, use_cache=False, past_key_values=cache, logits_to_keep=rows)
        logits: torch.Tensor = output.logits[0, -rows:]
        return logits

    def answer(self, scorer: Scorer, query: Query) -> Answer:
        self.rounding.enabled = not scorer.weights_only
        self._load(query.adapter)
        with contextlib.ExitStack() as noise:
            if scorer.control:
                noise.enter_context(control_noise(self.model, scorer.dtype, self.rounding, query.tokens))
            if scorer.near_tie:
                noise.enter_context(flipped_ties(self.model, scorer.near_tie))
            logits = self.logits(query.tokens, len(query.ids), query.adapter)
        normaliser = torch.cat([rows.float().logsumexp(dim=-1) for rows in logits.split(_ROWS_AT_ONCE)]).double()
        # An engine with a wider vocabulary may name a token that this model cannot produce.
        ids, width = torch.from_numpy(query.ids).to(logits.device), logits.shape[1]
        picked = logits.gather(1, ids.clamp(0, width - 1)).double().masked_fill(ids >= width, -1e4)
        return Answer((picked - normaliser[:, None]).cpu().numpy(), normaliser.cpu().numpy())

    def _load(self, adapter: Adapter | None) -> None:
        if adapter is None or adapter in self._adapters:
            return
        import peft

        name = f"adapter{len(self._adapters)}"
        if self._peft is None:
            self._peft = peft.PeftModel.from_pretrained(self.model, str(adapter.path), adapter_name=name)
        else:
            self._peft.load_adapter(str(adapter.path), adapter_name=name)
        self._peft.eval()
        self._adapters[adapter] = name

    @contextlib.contextmanager
    def _using(self, adapter: Adapter | None) -> Iterator[Any]:
        # One active adapter is peft's plain path, which shares nothing with the mixed batches under test.
        self._load(adapter)
        if adapter:
            self._peft.set_adapter(self._adapters[adapter], inference_mode=True)
        with self._peft.disable_adapter() if self._peft and not adapter else contextlib.nullcontext():
            yield self.model
