"""One run of the drill: an engine, possibly altered, put through the checks of `enginegate check`."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from enginegate.artifacts.sources import shape_of
from enginegate.backends import BackendSpec, choose_backend
from enginegate.errors import GateError, NotApplicable
from enginegate.gates.verdict import Finding
from enginegate.harness.checks import run_checks
from enginegate.harness.context import CaseContext
from enginegate.harness.session import Session
from enginegate.launch.remote import RemoteModule
from enginegate.plan.case import Case
from enginegate.plan.schema import Model, Tier
from enginegate.plan.settings import Settings
from enginegate.tools.drill.rivals import ask_rivals
from enginegate.tools.drill.servers import llama_server, vllm_server

if TYPE_CHECKING:
    from enginegate.tools.drill import checkpoints, gguf_files
else:
    checkpoints = RemoteModule("enginegate.tools.drill.checkpoints")
    gguf_files = RemoteModule("enginegate.tools.drill.gguf_files")

TrialOutcome = Literal["alarm", "quiet", "inconclusive", "broke", "not applicable"]
Block = Literal["attention", "mlp"]


@dataclass(frozen=True)
class Place:
    """One block of one layer, counted from 0."""

    layer: int
    block: Block


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One engine that the drill runs: a model and its settings, and the defect that is planted, if any."""

    name: str
    model_name: str
    model: Model
    settings: Settings
    defect: str | None = None
    """What is wrong, in words; None for a healthy run."""
    feature: str | None = None
    """An edit that the reference gets too."""
    edit: str | None = None
    edited: Literal["model", "export", "adapter"] = "model"
    alteration: str | None = None
    """`module:function` that alters the loaded engine."""
    arguments: tuple[object, ...] = ()
    """What the alteration is given after the patches."""
    place: Place | None = None
    """Where the defect is, if it is in one block."""
    gguf: str | None = None
    """The type of GGUF file from which llama-server serves the model, in place of the session's backend."""
    vllm: bool = False
    """vLLM serves the model, in place of the session's backend."""
    arithmetic: str = "shared"
    seed: int = 0
    tier: Tier = "smoke"

    @property
    def id(self) -> str:
        return "-".join(filter(None, (self.name, self.model_name, self.feature, self.settings.label())))


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """What the gates made of one trial. drill.json holds these."""

    id: str
    name: str
    defect: str | None
    model: str
    settings: str
    arithmetic: str
    device: str = ""
    outcome: TrialOutcome
    check: str = ""
    gate: str = ""
    detail: str = ""
    closest: float = 0.0
    """The largest share of its limit that any fidelity slice reached."""
    rivals: dict[str, bool] = field(default_factory=dict)
    """Whether each other kind of check raised an alarm."""
    seconds: float = 0.0


def run_trial(session: Session, trial: Trial, compare: bool) -> TrialResult:
    """Put a trial's engine through the standard checks. With `compare`, also through other pipelines' checks."""
    started = time.monotonic()
    backend = session.backend
    result = TrialResult(
        id=trial.id,
        name=trial.name,
        defect=trial.defect,
        model=" ".join(filter(None, (trial.model_name, trial.feature))),
        settings=trial.settings.label(),
        arithmetic=trial.arithmetic,
        outcome="quiet",
    )
    try:
        if trial.gguf or trial.vllm:
            session.backend = choose_backend("openai")
        context = CaseContext(session, _case(session, trial))
        if trial.alteration:
            session.backend = altered(backend, trial.alteration, *trial.arguments)
        result = _check(context, result)
        if compare and not context.broken:
            result = replace(result, rivals=ask_rivals(context))
    except NotApplicable as error:
        result = replace(result, outcome="not applicable", detail=str(error))
    except GateError as error:
        result = replace(result, outcome="broke", detail=str(error))
    finally:
        session.backend = backend
    return replace(result, seconds=round(time.monotonic() - started, 1))


def altered(backend: BackendSpec, alteration: str, *arguments: object) -> BackendSpec:
    """The torch backend, with a `module:function` applied to each engine that it loads."""
    entry = "enginegate.tools.drill.wrapper:AlteredBackend"
    return replace(backend, entry=entry, arguments=(alteration, *arguments))


def _check(context: CaseContext, result: TrialResult) -> TrialResult:
    """Stop at the first alarm. An engine that crashes is no catch: these defects are silent in the wild."""
    for check, verdict in run_checks(context):
        shares = [
            f.figures["worst_ratio"] / f.figures["worst_limit"] for f in verdict.findings if "worst_ratio" in f.figures
        ]
        device = context.ranks[0].device if context.ranks else context.placement.device.upper()
        result = replace(result, closest=round(max([result.closest, *shares]), 3), device=device)
        if verdict.outcome != "passed":
            finding: Finding = next(f for f in verdict.findings if f.outcome == verdict.outcome)
            outcome: TrialOutcome = "alarm" if verdict.outcome == "failed" else "inconclusive"
            if context.broken:
                outcome = "broke"
            detail = finding.summary
            if context.check.in_flight:  # the drill writes no report that `repro` could replay
                detail = detail.replace(context.check.in_flight.advice(context.case.id), "").rstrip()
            result = replace(result, outcome=outcome, check=check, gate=finding.gate, detail=detail)
            if outcome != "inconclusive":
                break
    return result


def _case(session: Session, trial: Trial) -> Case:
    """The trial as a case, with its edited files made."""
    case = Case(
        id=trial.id,
        suite="drill",
        model_name=trial.model_name,
        model=trial.model,
        shape=trial.model.shape or shape_of(trial.model),
        settings=trial.settings,
        tier=trial.tier,
        seed=trial.seed,
    )

    def with_model(folder: Path) -> Case:
        model = Model(source=str(folder), lora_targets=trial.model.lora_targets)
        return replace(case, model=model, shape=shape_of(model))

    artifacts = CaseContext(session, case).artifacts
    if trial.feature:
        case = with_model(artifacts.derived(checkpoints.apply, artifacts.source, (trial.feature,)))
        artifacts = CaseContext(session, case).artifacts
    if trial.gguf:
        (file,) = artifacts.derived(gguf_files.write, artifacts.source, trial.gguf).glob("*.gguf")
        return replace(case, server=llama_server(file, trial.gguf, case.settings))
    if trial.vllm:
        case = replace(case, server=vllm_server(case.settings))
    if not trial.edit:
        return case
    if trial.edited == "export":
        return replace(
            case, engine=str(artifacts.derived(checkpoints.apply, artifacts.engine(case.settings), (trial.edit,)))
        )
    if trial.edited == "adapter":
        adapter = artifacts.derived(checkpoints.apply, artifacts.adapters[0].path, (trial.edit,))
        return replace(case, settings=case.settings.replace(lora=0), adapters=(str(adapter),))
    return replace(
        with_model(artifacts.derived(checkpoints.apply, artifacts.source, (trial.edit,))), reference=case.model
    )
