"""The conversion check: does the model under test, or its server, read and end text as the reference does?"""

from collections.abc import Iterator
from pathlib import Path

from enginegate.artifacts.sources import locate
from enginegate.contract import TextComparison
from enginegate.errors import Unsupported
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness import claims
from enginegate.harness.engine import EngineHandle
from enginegate.harness.remote import engine_worker, reference_worker
from enginegate.plan.case import Case


def has_own_text(case: Case) -> bool:
    """Whether anything but the reference's own files turns the case's texts into tokens."""
    return bool(case.reference or case.server or _engine_with_tokenizer(case))


def judge_conversion(engine: EngineHandle) -> Verdict:
    """Compare each folder with the reference's, which loads no engine, and then the server if there is one.

    The first that differs ends the comparison, since the later ones are made from it.
    """
    engine.context.check.judged |= {claims.REFERENCE, claims.SERVERS_TEXT}
    findings = []
    unreached: list[str] = []
    for comparison in _comparisons(engine):
        findings += [Finding.of(proof.gate, proof.problems, proof.summary) for proof in comparison.evidence]
        unreached += comparison.unreached
        if any(proof.problems for proof in comparison.evidence):
            break
    if not findings:
        raise Unsupported(f"nothing could be compared: {'; '.join(unreached) or 'this backend uses no server'}")
    if unreached:
        findings.append(Finding.not_reached(unreached))
    return engine.context.conclude(findings)


def _comparisons(engine: EngineHandle) -> Iterator[TextComparison]:
    context = engine.context
    case = context.case
    source, reference = context.artifacts.resolve_models()
    # A GGUF file's folder is only our reading of it. Its server is compared with the reference below.
    is_served_file = case.shape.quant == "gguf" and context.session.backend.uses_server
    copies = (source if case.reference and not is_served_file else None, _engine_with_tokenizer(case))
    for folder in dict.fromkeys(filter(None, copies)):
        yield context.ask_reference(reference_worker.compare_text, folder, reference)
    if context.session.backend.uses_server:
        comparison, retries = engine.call(engine_worker.compare_text, reference)[0]
        context.session.pool.incidents.retried += retries
        yield comparison


def _engine_with_tokenizer(case: Case) -> Path | None:
    """A prebuilt engine's folder, if it is a checkpoint that brings a tokenizer. A compiled one takes the model's."""
    if case.engine is None:
        return None
    folder = Path(case.engine)
    if not case.has_original and folder == locate(case.model, weights=False):
        return None  # it is the reference too
    is_checkpoint = any(folder.glob("model*.safetensors"))
    return folder if is_checkpoint and (folder / "tokenizer_config.json").is_file() else None
