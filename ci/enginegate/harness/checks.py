"""The checks with which `enginegate check` qualifies one model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginegate.artifacts.datasets import read_prompts
from enginegate.contract import Adapter
from enginegate.errors import CheckFailed, Unsupported
from enginegate.gates import probes
from enginegate.gates.probing import Probe
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.plan.case import Case

Judge = Callable[[EngineHandle, ReferenceHandle, Sequence[Adapter]], Verdict]


@dataclass(frozen=True)
class Check:
    name: str
    judge: Judge
    applies: Callable[[Case], bool] = lambda case: True


def _probing(probe: Callable[[], Probe]) -> Judge:
    return lambda engine, reference, _: reference.judge(engine.run(probe()))


def _weights_only_twin(engine: EngineHandle, reference: ReferenceHandle, adapters: Sequence[Adapter]) -> Verdict:
    extra = [probes.mixed_adapters(adapters)] if adapters else []
    return reference.judge(engine.weights_only().run(probes.ragged_batch(), probes.long_prompts(), *extra))


def _unquantized_source(engine: EngineHandle, reference: ReferenceHandle, _: Sequence[Adapter]) -> Verdict:
    """The simulation is made from the model under test, so it would share a defect in that model's weights."""
    if not engine.context.artifacts.export(engine.settings):
        raise Unsupported("with no export to simulate, every check was already against the reference's own weights")
    return reference.judge(
        engine.variant(quant=None, kv_cache=None, dtype="float32").run(
            probes.ragged_batch(), probes.text_inputs(), probes.rare_tokens()
        )
    )


def _adapters(engine: EngineHandle, reference: ReferenceHandle, adapters: Sequence[Adapter]) -> Verdict:
    return reference.judge(engine.run(probes.mixed_adapters(adapters), probes.evicted_adapters(adapters)))


def _user_prompts(engine: EngineHandle, reference: ReferenceHandle, _: Sequence[Adapter]) -> Verdict:
    return reference.judge(engine.run(probes.user_prompts(read_prompts(Path(str(engine.context.case.prompts))))))


def _quality(engine: EngineHandle, reference: ReferenceHandle, _: Sequence[Adapter]) -> Verdict:
    return reference.judge_quality(engine.run(probes.ragged_batch()))


def _quantized(case: Case) -> bool:
    return case.settings.quantized


# Cheap and sensitive ones come first. Those that load another engine come last, so the case's own loads once.
CHECKS = (
    Check("exported_scales", lambda _, reference, __: reference.judge_scales(), _quantized),
    Check("ragged_batch", _probing(probes.ragged_batch)),
    Check("quantization_quality", _quality, _quantized),
    Check("adapters", _adapters, lambda case: case.has_adapters),
    Check("beams", _probing(probes.beams), lambda case: case.settings.beams > 1),
    *(Check(probe.__name__, _probing(probe)) for probe in probes.TRIGGERS),
    Check("user_prompts", _user_prompts, lambda case: case.prompts is not None),
    Check(
        "task_accuracy", lambda engine, reference, _: reference.judge_accuracy(engine), lambda case: bool(case.tasks)
    ),
    Check("weights_only_twin", _weights_only_twin, lambda case: case.settings.rounds_activations),
    Check(
        "unquantized_source",
        _unquantized_source,
        lambda case: case.settings.quantized and case.reference is not None and case.engine is None,
    ),
)


def run_checks(context: CaseContext) -> Iterator[tuple[str, Verdict]]:
    """Every check that applies, without pytest. An engine that dies fails the check that it died in."""
    for check in CHECKS:
        if check.applies(context.case):
            try:
                verdict = check.judge(EngineHandle(context), ReferenceHandle(context), context.artifacts.adapters)
            except CheckFailed as error:
                verdict = Verdict([Finding("engine", "failed", str(error))])
            except Unsupported:
                continue
            yield check.name, verdict
