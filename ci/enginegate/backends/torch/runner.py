"""Runs batches on a loaded model: prefill each request alone, then decode them together."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import transformers

from enginegate.artifacts.model_files import layer_of
from enginegate.backends.torch.adapters import AdapterSlots
from enginegate.backends.torch.cache import KeysAndValues, PrefixCache, Scales, StoredKvCache, join
from enginegate.backends.torch.decoding import Decoding
from enginegate.contract import Adapter, Completion, Iteration, Output, Tokens
from enginegate.modeling.loading import decode, rope_limit
from enginegate.modeling.tensors import fast_half_precision, score
from enginegate.plan.settings import Settings

_KEPT_ITERATIONS = 10_000
"""How many of the latest steps are remembered until `Engine.iterations` takes them."""


class BatchRunner:
    """This rank's share of a model, with the adapters and the prefixes that it keeps between batches."""

    def __init__(self, model: Any, tokenizer: Any, settings: Settings, device: torch.device, scales: Scales) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.settings = settings
        self.device = device
        layers = {layer_of(name) for name, _ in model.named_parameters()}
        self.layers = sorted(layer for layer in layers if layer is not None)
        """The decoder layers that this rank holds."""
        self.scales = {layer: (k.to(device), v.to(device)) for layer, (k, v) in scales.items()}
        self.adapters = AdapterSlots(model, settings.adapter_slots)
        self.prefixes = PrefixCache()
        self.iterations: deque[Iteration] = deque(maxlen=_KEPT_ITERATIONS)
        self.cache_dtype: torch.dtype | None = None
        self._rope_limit = rope_limit(model.config)
        self._steps = 0

    def past_rope_limit(self, prompt: Tokens) -> bool:
        """Whether the prompt is long enough to need the model's other rotary table.

        transformers picks one table for a whole batch, so such prompts must not mix with others.
        """
        return self._rope_limit is not None and len(prompt) > self._rope_limit

    def new_cache(self, stored: Sequence[KeysAndValues] = ()) -> StoredKvCache:
        return StoredKvCache(self.layers[0], self.scales, stored)

    def forward(self, adapters: Sequence[Adapter | None], **inputs: Any) -> torch.Tensor:
        """The logits of one pass through the model. `adapters` has an entry for each row."""
        with self.adapters.applied(adapters), fast_half_precision(self.model.dtype, self.device):
            logits: torch.Tensor = self.model(use_cache=True, **inputs).logits
        return logits

    @torch.no_grad()
    def run(self, batch: Sequence[Decoding], done: list[Completion]) -> Iterator[None]:
        """Run a batch to its end. Yields after every step, and leaves the completions in `done`."""
        self.adapters.hold([row.request.adapter for row in batch])
        if batch[0].request.beams > 1:
            done += [self.beam_search(row) for row in batch]
            return
        started, caches = zip(*(self.prefill(row) for row in batch), strict=True)
        yield
        rows = [row for row in batch if row.finish_reason is None]
        if rows:
            unfinished = [cache.stored() for cache, row in zip(caches, batch, strict=True) if row in rows]
            del caches
            yield from self.decode(rows, unfinished)
        done += [replace(start, outputs=(row.output(),)) for start, row in zip(started, batch, strict=True)]

    def prefill(self, row: Decoding) -> tuple[Completion, StoredKvCache]:
        """Run one prompt and choose its first token. Returns its completion, with no output yet, and its cache."""
        request = row.request
        prompt = row.prompt
        wants_all_logits = request.score_prompt or request.return_logits
        variant = (request.adapter, self.past_rope_limit(prompt))
        virtual = self.adapters.virtual_prompt(request.adapter) if request.adapter else None
        reuse = self.settings.block_reuse and virtual is None
        if reuse and not wants_all_logits:
            cache = self.new_cache(self.prefixes.find(variant, prompt))
        else:
            cache = self.new_cache()
        reused = cache.get_seq_length()
        if virtual is not None:
            self.forward([None], inputs_embeds=virtual[None].to(self.device, self.model.dtype), past_key_values=cache)

        chunk = self._chunk_length(prompt)
        logits_to_keep = 0 if wants_all_logits else 1  # to transformers, 0 means all
        pieces = []
        for start in range(reused, len(prompt), chunk):
            tokens = torch.tensor([prompt[start : start + chunk]], device=self.device)
            positions = torch.arange(tokens.shape[1], device=self.device)[None] + cache.get_seq_length()
            inputs = {"input_ids": tokens, "position_ids": positions, "past_key_values": cache}
            pieces.append(self.forward([request.adapter], logits_to_keep=logits_to_keep, **inputs)[0])
            self._count(prefill_tokens=tokens.shape[1])
        logits = torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        if reuse:
            self.prefixes.keep(variant, prompt, cache.stored())
        first_keys, _ = cache.stored()[0]
        self.cache_dtype = first_keys.dtype
        row.advance(logits[-1])
        prompt_scores = score(logits, prompt[1:]) if request.score_prompt else None
        context_logits = logits.float().cpu().numpy() if request.return_logits else None
        return Completion(prompt, (), prompt_scores, context_logits, reused), cache

    def decode(self, rows: list[Decoding], caches: list[list[KeysAndValues]]) -> Iterator[None]:
        """Decode prefilled rows together, and yield after every step. Empties `caches`, to free their memory."""
        positions = torch.tensor([[_length_of(stored)] for stored in caches], device=self.device)
        cache = self.new_cache(join(caches, dim=0))
        caches.clear()
        padding = cache.get_seq_length() - positions
        while rows:
            columns = torch.arange(cache.get_seq_length() + 1, device=self.device)
            logits = self.forward(
                [row.request.adapter for row in rows],
                input_ids=torch.tensor([row.tokens[-1:] for row in rows], device=self.device),
                position_ids=positions,
                attention_mask=(columns >= padding).long(),
                past_key_values=cache,
            )
            self._count(decoding_requests=len(rows))
            for row, step in zip(rows, logits[:, -1], strict=True):
                row.advance(step)
            positions = positions + 1
            going = [index for index, row in enumerate(rows) if row.finish_reason is None]
            if len(going) < len(rows):
                rows = [rows[index] for index in going]
                positions = positions[going]
                padding = padding[going]
                cache.batch_select_indices(going)
            yield

    def beam_search(self, row: Decoding) -> Completion:
        request = row.request
        tokens = torch.tensor([row.prompt], device=self.device)
        config = transformers.GenerationConfig(
            max_new_tokens=request.max_tokens,
            num_beams=request.beams,
            num_return_sequences=request.beams,
            length_penalty=0.0,
            eos_token_id=list(row.stop_tokens) or None,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_scores=True,
            output_logits=True,
        )
        with (
            self.adapters.applied([request.adapter] * request.beams),
            fast_half_precision(self.model.dtype, self.device),
        ):
            found = self.model.generate(
                tokens, config, attention_mask=torch.ones_like(tokens), past_key_values=self.new_cache()
            )
        outputs = []
        for beam, parents, total in zip(found.sequences, found.beam_indices, found.sequences_scores, strict=True):
            logits = torch.stack([found.logits[step][parent] for step, parent in enumerate(parents) if parent >= 0])
            generated = tuple(beam[len(row.prompt) :][: len(logits)].tolist())
            ended = generated[-1] in row.stop_tokens
            text = decode(self.tokenizer, generated[:-1] if ended else generated)
            finish_reason: Literal["stop", "length"] = "stop" if ended else "length"
            outputs.append(Output(generated, text, finish_reason, score(logits, generated), float(total)))
        return Completion(row.prompt, tuple(outputs))

    def _chunk_length(self, prompt: Tokens) -> int:
        if self.past_rope_limit(prompt):
            # An early chunk would be rotated with the short table, which the rest of this prompt must not use.
            return len(prompt)
        return self.settings.prefill_chunk or len(prompt)

    def _count(self, prefill_tokens: int = 0, decoding_requests: int = 0) -> None:
        self._steps += 1
        self.iterations.append(Iteration(self._steps, prefill_tokens, decoding_requests))


def _length_of(stored: Sequence[KeysAndValues]) -> int:
    """How many positions a cache holds."""
    first_keys, _ = stored[0]
    return first_keys.shape[-2]
