"""The engine contract over TensorRT-LLM's LLM API, for a built engine and for the PyTorch runtime alike."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from enginegate.backends.base import Engine
from enginegate.backends.trtllm.building import sequence_limit
from enginegate.backends.trtllm.built import RANKS_FILE, Built, quant_name, rank_evidence
from enginegate.backends.trtllm.calls import resolve
from enginegate.backends.trtllm.line import Line, runtime_of
from enginegate.backends.trtllm.loading import llm_call
from enginegate.backends.trtllm.requests import NO_END, generate_call, sampling_call
from enginegate.backends.trtllm.results import Raw, Reader, rank_report
from enginegate.contract import (
    BLOCK_TOKENS,
    Ability,
    Adapter,
    Chat,
    Completion,
    Evidence,
    Iteration,
    Job,
    Piece,
    Profile,
    RankReport,
    Request,
)
from enginegate.errors import InputError
from enginegate.modeling.loading import encode
from enginegate.modeling.memory import tensor_bytes


class LlmEngine(Engine):
    def __init__(self, folder: Path, model: Path, job: Job, line: Line) -> None:
        self._folder, self._job, self._runtime = folder, job, runtime_of(line, job.settings)
        self._reader, built = Reader(model), Built.read(folder)
        self._engine = built if built and built.build else None
        if job.adapters and self._engine and not self._engine.plugins.get("lora_plugin"):
            raise InputError(f"{folder} was built without --lora_plugin, so it cannot serve adapters.")
        self._call, self._overridden = llm_call(folder, model, job, line, built=self._engine is not None)
        print(self._call)
        self.llm = self._call.run()
        self._refusals = (ValueError, InputError, resolve("tensorrt_llm.llmapi:RequestError"))
        self._adapter_ids: dict[Adapter, int] = {}
        self._waiter = ThreadPoolExecutor(1)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        started = [self._start(request) for request in requests]
        return [self._finish(request, *pending) for request, pending in zip(requests, started, strict=True)]

    def submit(self, request: Request) -> Future[Completion]:
        return self._waiter.submit(self._finish, request, *self._start(request))

    def stream(self, request: Request) -> Iterator[Piece]:
        async def gather() -> list[Piece]:
            pending, _ = self._send(request, stream=True)
            outputs = (partial.outputs[0] async for partial in pending)
            return [Piece(tuple(output.token_ids_diff), output.text_diff) async for output in outputs]

        return iter(asyncio.run(gather()))

    def iterations(self) -> list[Iteration]:
        steps = [json.loads(step) if isinstance(step, str) else step for step in self.llm.get_stats(timeout=2)]
        counts = [(step["iter"], step.get("inflightBatchingStats") or {}) for step in steps]
        return [Iteration(n, batch.get("numCtxTokens", 0), batch.get("numGenRequests", 0)) for n, batch in counts]

    def report(self) -> RankReport:
        return rank_report(0, self._job.device)

    def profile(self) -> Profile:
        job, engine, overridden = self._job, self._engine, list(self._overridden)
        lacks: dict[Ability, str] = {}
        if self._runtime == "engine":
            lacks["token checks"] = "an engine looks up any token id, without checking its range"
        if engine and not engine.scores_prompts:
            lacks["prompt scores"] = lacks["logits"] = "the engine was built without --gather_context_logits"
        elif self._runtime == "engine" and not engine:
            lacks["reuse counts"] = "the LLM API built this engine"
            if not self._call.arguments["build_config"].arguments["gather_context_logits"]:
                lacks["prompt scores"] = lacks["logits"] = "the engine was built without context logits"
        if engine and job.settings.block_reuse and not engine.reuses_blocks:
            why = "it gathers context logits" if engine.scores_prompts else "it has no paged context FMHA"
            lacks["reuse counts"] = f"this engine reuses no blocks, because {why}"
        evidence = [self._echo()]
        if engine:
            evidence = [engine.against(job, (self._folder / RANKS_FILE).is_file()), *rank_evidence(self._folder, job)]
        overlaps = self._runtime == "pytorch" and not self._call.arguments.get("disable_overlap_scheduler")
        return Profile(
            max_length=sequence_limit(job),
            max_prompt=engine.longest_prompt(bool(job.settings.prefill_chunk)) if engine else None,
            lacks=lacks,
            overridden=tuple(overridden),
            evidence=tuple(evidence),
            lookahead=int(overlaps),
        )

    def memory_bytes(self) -> int:
        """The driver's alone. A result that it kept would hold its logits."""
        return tensor_bytes(torch.device("cpu"))

    def save(self, out: Path) -> None:
        self.llm.save(str(out))

    def close(self) -> None:
        self._waiter.shutdown(cancel_futures=True)
        self.llm.shutdown()

    def _echo(self) -> Evidence:
        """The ranks' tensors are out of reach, so this is only what the LLM says that it loaded."""
        arguments, settings = self.llm.args, self._job.settings
        formats = getattr(arguments, "quant_config", None)
        said = {
            "tp": arguments.tensor_parallel_size,
            "pp": arguments.pipeline_parallel_size,
            "quant": quant_name(getattr(formats, "quant_algo", None)),
        }
        if settings.ep > 1:
            said["ep"] = arguments.moe_expert_parallel_size
        if settings.kv_cache:
            said["kv_cache"] = (
                quant_name(getattr(formats, "kv_cache_quant_algo", None)) or arguments.kv_cache_config.dtype
            )
        wrong = [
            f"{name} is {v}, not {getattr(settings, name)}" for name, v in said.items() if v != getattr(settings, name)
        ]
        summary = "TensorRT-LLM reports " + ", ".join(f"{name} {value}" for name, value in said.items())
        return Evidence("loaded settings", summary, tuple(wrong))

    def _start(self, request: Request) -> tuple[Any, int]:
        try:
            return self._send(request, stream=False)
        except self._refusals as error:
            return Completion(error=str(error) or repr(error)), NO_END

    def _send(self, request: Request, stream: bool) -> tuple[Any, int]:
        tokens = encode(self._reader.tokenizer, request.prompt)
        if not tokens:
            raise InputError("the prompt is empty")  # 1.2 raises IndexError
        prompt: str | list[int] = request.prompt if isinstance(request.prompt, str) else list(tokens)
        if isinstance(request.prompt, Chat):
            turns = [{"role": role, "content": content} for role, content in request.prompt.turns]
            prompt = self.llm.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        bias = torch.zeros(self._reader.vocab if request.logit_bias else 0)
        for token, amount in request.logit_bias:
            bias[token] += amount
        if request.adapter:
            self._adapter_ids.setdefault(request.adapter, len(self._adapter_ids) + 1)
        sampling = sampling_call(request, self._runtime, self._reader.end_tokens, len(tokens), bias)
        call = generate_call(request, prompt, sampling, self._runtime, self._adapter_ids, stream)
        parameters = sampling.run()
        if request.stop:
            # The LLM tokenizes stop strings only for a request with no `end_id`, and refuses them untokenized.
            parameters._stop_word_ids = [self.llm.tokenizer.encode(s, add_special_tokens=False) for s in request.stop]
        call = replace(call, arguments={**call.arguments, "sampling_params": parameters})
        return call.run(on=self.llm), sampling.arguments.get("end_id", NO_END)

    def _finish(self, request: Request, pending: Any, end: int) -> Completion:
        if isinstance(pending, Completion):
            return pending
        try:
            result = pending.result()
        except self._refusals as error:
            return Completion(error=str(error) or repr(error))
        if odd := [output.finish_reason for output in result.outputs if output.finish_reason not in ("stop", "length")]:
            return Completion(error=getattr(result, "error", None) or f"the request ended as {odd[0]}")
        beams = [
            Raw(tuple(o.token_ids), o.finish_reason == "stop", o.text, o.generation_logits, o.cumulative_logprob)
            for o in result.outputs
        ]
        metrics = result.outputs[0].request_perf_metrics
        reused = metrics.kv_cache_metrics.num_reused_blocks * BLOCK_TOKENS if metrics else 0
        reused = getattr(result, "cached_tokens", 0) or reused
        return self._reader.completion(
            request, tuple(result.prompt_token_ids), beams, result.context_logits, end, reused
        )
