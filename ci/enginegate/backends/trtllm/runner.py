"""The engine contract over ModelRunner, for engines that the LLM API refuses. Every rank runs this."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from enginegate.backends.base import Engine
from enginegate.backends.trtllm.built import RANKS_FILE, Built, rank_evidence
from enginegate.backends.trtllm.loading import runner_call
from enginegate.backends.trtllm.requests import runner_generate_call, stop_tokens
from enginegate.backends.trtllm.results import RawBeam, Reader, rank_report
from enginegate.contract import Ability, Completion, Job, Profile, RankReport, Request, Tokens
from enginegate.errors import InputError
from enginegate.modeling.loading import encode


class RunnerEngine(Engine):
    """Drives one rank's ModelRunner. That takes only whole batches of like requests, so this forms them."""

    def __init__(self, folder: Path, job: Job) -> None:
        from mpi4py import MPI

        built = Built.read(folder)
        if built is None or built.build is None:
            raise InputError(f"{folder} is not a built engine, and ModelRunner loads nothing else.")
        self._folder = folder
        self._job = job
        self._built = built
        self._reader = Reader(job.source)
        self._rank = MPI.COMM_WORLD.Get_rank()
        self._limits = built.settings()
        self._runner = runner_call(folder, job, self._rank).run()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        done: dict[int, Completion] = {}
        prompts = [encode(self._reader.tokenizer, request.prompt) for request in requests]
        batches: list[list[int]] = []
        for index, request in enumerate(requests):
            if refusal := self._refusal([request], [prompts[index]]):
                done[index] = Completion(error=refusal)
                continue
            if batches:
                joined = [*batches[-1], index]
                if self._can_share([requests[n] for n in joined], [prompts[n] for n in joined]):
                    batches[-1] = joined
                    continue
            batches.append([index])
        for batch in batches:
            completions = self._run([requests[n] for n in batch], [prompts[n] for n in batch])
            done |= zip(batch, completions, strict=True)
        return [done[index] for index in range(len(requests))]

    def report(self) -> RankReport:
        return rank_report(self._rank, self._job.device)

    def profile(self) -> Profile:
        lacks: dict[Ability, str] = {}
        if not self._built.scores_prompts:
            lacks["prompt scores"] = lacks["logits"] = "the engine was built without --gather_context_logits"
        ours = (self._folder / RANKS_FILE).is_file()
        return Profile(
            max_length=self._limits["max_seq_len"],
            max_prompt=self._built.longest_prompt(chunked=False),
            lacks=lacks,
            evidence=(self._built.against(self._job, ours), *rank_evidence(self._folder, self._job)),
        )

    def close(self) -> None:
        del self._runner

    def _refusal(self, requests: Sequence[Request], prompts: Sequence[Tokens]) -> str | None:
        """Why these cannot run as one batch. The runner checks little, and one bad request would fail them all."""
        if any(not prompt or min(prompt) < 0 or max(prompt) >= self._reader.vocab for prompt in prompts):
            return "the prompt is empty, or has a token outside the vocabulary"
        length = max(map(len, prompts)) + max(request.max_tokens for request in requests)
        if length > self._limits["max_seq_len"]:
            return f"{length} tokens is past the limit of {self._limits['max_seq_len']}"
        if any(request.adapter for request in requests):
            return "ModelRunner engines serve no adapters here"
        return None

    def _can_share(self, requests: Sequence[Request], prompts: Sequence[Tokens]) -> bool:
        """Whether these can be one batch: alike, greedy with no beams, and within the engine's limits together."""
        kinds = {(request.sampling, request.beams, request.ignore_eos, request.stop_tokens) for request in requests}
        first = requests[0]
        if len(kinds) != 1 or first.beams != 1 or first.sampling.temperature:
            return False
        return len(requests) <= self._limits["max_batch_size"] and not self._refusal(requests, prompts)

    def _run(self, requests: Sequence[Request], prompts: Sequence[Tokens]) -> list[Completion]:
        tensors = [torch.tensor(prompt, dtype=torch.int32) for prompt in prompts]
        call = runner_generate_call(requests, tensors, self._reader.end_tokens)
        with torch.no_grad():
            outputs = call.run(on=self._runner)
        if self._rank:
            return [Completion()] * len(requests)
        end = call.arguments["end_id"]
        contexts = outputs.get("context_logits")
        completions = []
        for row, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
            beams = [self._beam(request, len(prompt), outputs, row, beam) for beam in range(request.beams)]
            context = None if contexts is None else contexts[row]
            completions.append(self._reader.completion(request, prompt, beams, context, end))
        return completions

    def _beam(self, request: Request, prompt_length: int, outputs: Any, row: int, beam: int) -> RawBeam:
        length = min(int(outputs["sequence_lengths"][row][beam]), prompt_length + request.max_tokens)
        tokens = tuple(outputs["output_ids"][row][beam][prompt_length:length].tolist())
        stops = stop_tokens(request, self._reader.end_tokens)
        stopped = bool(stops) and (len(tokens) < request.max_tokens or tokens[-1] in stops)
        if request.beams > 1:
            totals = outputs.get("cum_log_probs")
            total = None if totals is None else float(totals[row][beam])
            return RawBeam(tokens, stopped, text=None, logits=None, total=total)
        batch_logits = outputs.get("generation_logits")
        logits = None if batch_logits is None else batch_logits[row][0]
        return RawBeam(tokens, stopped, text=None, logits=logits, total=None)
