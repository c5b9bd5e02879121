"""Serving adapters. The reference's verdict on each run includes the evidence that they moved the output."""

from enginegate.gates import probes
from enginegate.gates.verdict import Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.runtime.common import conclude, judged, send, short_requests

_HOST_ADAPTERS = 8


def one_adapter(engine: EngineHandle) -> Verdict:
    adapter = engine.context.artifacts.synthetic_adapters(_HOST_ADAPTERS)[0]
    requests = short_requests(engine, 3, adapter=adapter, score_prompt=True)
    run = send(engine.variant(lora=_HOST_ADAPTERS), "one adapter", requests)
    return engine.context.conclude(judged(engine, run))


def several_adapters(engine: EngineHandle) -> Verdict:
    """In one batch, with the base model."""
    adapters = engine.context.artifacts.synthetic_adapters(_HOST_ADAPTERS)
    run = engine.variant(lora=_HOST_ADAPTERS).run(probes.mixed_adapters(adapters))
    return engine.context.conclude(judged(engine, run))


def more_adapters_than_slots(engine: EngineHandle) -> Verdict:
    """Eight adapters take turns in one slot, and the first is right again when it comes back."""
    adapters = engine.context.artifacts.synthetic_adapters(_HOST_ADAPTERS)
    run = engine.variant(lora=_HOST_ADAPTERS, adapter_slots=1).run(probes.evicted_adapters(adapters))
    if run.profile.evidence is not None:
        summary = "one slot was asked for; this engine does not count its loads"
        return conclude(engine, "adapter slots", [], summary, *judged(engine, run))
    problems = [
        f"rank {rank.rank} holds {rank.adapters_held} adapters after {rank.adapter_loads} loads"
        for rank in run.ranks
        if rank.adapters_held != 1 or rank.adapter_loads <= len(adapters)
    ]
    return conclude(
        engine, "adapter slots", problems, f"{run.ranks[0].adapter_loads} loads into one slot", *judged(engine, run)
    )


def prompt_tuning(engine: EngineHandle) -> Verdict:
    """With block reuse off, as TensorRT-LLM requires, and beside a request that has no adapter."""
    tuned = short_requests(engine, 3, adapter=engine.context.artifacts.prompt_adapter(), score_prompt=True)
    able = engine.variant(block_reuse=False).able_to("prompt tuning")
    run = send(able, "prompt tuning", tuned + short_requests(engine, 1))
    return engine.context.conclude(judged(engine, run))
