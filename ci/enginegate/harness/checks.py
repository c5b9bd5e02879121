"""The checks with which `enginegate check` qualifies one model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from enginegate.contract import Adapter
from enginegate.errors import CheckFailed
from enginegate.gates import probes
from enginegate.gates.run import Probe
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
    return reference.judge(engine.weights_only().run(probes.ragged_batch(), *extra))


def _unquantized_source(engine: EngineHandle, reference: ReferenceHandle, _: Sequence[Adapter]) -> Verdict:
    """The simulation is made from the model under test, so it would share a defect in that model's weights."""
    return reference.judge(engine.variant(quant=None, kv_cache=None, dtype="float32").run(probes.ragged_batch()))


# Those that load another engine come last, so that the case's own is loaded once.
CHECKS = (
    Check("ragged_batch", _probing(probes.ragged_batch)),
    Check("beams", _probing(probes.beams), lambda case: case.settings.beams > 1),
    Check(
        "adapters",
        lambda engine, reference, adapters: reference.judge(engine.run(probes.mixed_adapters(adapters))),
        lambda case: case.has_adapters,
    ),
    Check(
        "quantization_quality",
        lambda engine, reference, _: reference.judge_quality(engine.run(probes.ragged_batch())),
        lambda case: case.settings.quantized,
    ),
    Check(
        "exported_scales",
        lambda _, reference, __: reference.judge_scales(),
        lambda case: case.settings.quantized,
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
            yield check.name, verdict
