"""Each runtime check fails an engine that breaks its rule. The multi_gpu suite shows each passing."""

from dataclasses import replace

import pytest

from enginegate import runtime
from enginegate.backends.torch.spec import TORCH
from enginegate.harness.engine import EngineHandle
from enginegate.harness.remote import engine_worker
from enginegate.harness.session import Session
from enginegate.tools.drill.trial import altered


def failed_gates(verdict):
    return {finding.gate for finding in verdict.findings if finding.outcome == "failed"}


@pytest.mark.parametrize(
    ("check", "misbehaviour", "gate"),
    [
        (runtime.async_and_streaming, "drops_a_piece", "async and streaming"),
        (runtime.logits, "shifts_context_logits", "logits"),
        (runtime.iteration_statistics, "loses_iterations", "iteration statistics"),
        (runtime.logits_processor, "ignores_processors", "logits processor"),
        (runtime.guided_decoding, "ignores_guides", "guided decoding"),
        (runtime.one_adapter, "ignores_adapters", "adapter"),
        (runtime.several_adapters, "ignores_adapters", "adapter"),
        (runtime.prompt_tuning, "ignores_adapters", "adapter"),
        (runtime.more_adapters_than_slots, "never_evicts", "adapter slots"),
        (runtime.no_leaks, "keeps_results", "leaks"),
        (runtime.no_leaks, "keeps_caches", "leaks"),
        (runtime.bad_request, "fails_the_whole_batch", "bad request"),
        (runtime.background_error, "swallows_background_errors", "background error"),
        (runtime.worker_error, "ignores_processors", "worker error"),
        (runtime.outer_launch, "starts_its_own_workers", "outer launch"),
        (runtime.load_paths, "saves_other_weights", "load paths"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_broken_rule_fails(session, open_case, monkeypatch, check, misbehaviour, gate):
    monkeypatch.setattr(session, "backend", altered(TORCH, f"misbehaving:{misbehaviour}"))
    assert gate in failed_gates(check(EngineHandle(open_case("llama"))))


def test_shutdown_fails_an_engine_that_outlives_its_block(open_case, monkeypatch):
    monkeypatch.setattr(EngineHandle, "__exit__", lambda *_: None)
    monkeypatch.setattr("enginegate.runtime.failures._RELEASE_SECONDS", 0)
    assert failed_gates(runtime.shutdown(EngineHandle(open_case("llama")))) == {"shutdown"}


def test_layout_checks_fail_ranks_that_hold_everything(open_case, monkeypatch):
    call = Session.call

    def unsplit(self, case, phase, worker, function, *arguments):
        if function == engine_worker.load:
            arguments = (*arguments[:3], replace(arguments[3], settings=arguments[3].settings.replace(tp=1)))
        return call(self, case, phase, worker, function, *arguments)

    monkeypatch.setattr(Session, "call", unsplit)
    engine = EngineHandle(open_case("llama", tp=2))
    assert failed_gates(runtime.automatic_tp(engine)) == {"automatic TP"}
    assert failed_gates(runtime.embedding_splits(engine)) == {"shards"}


def test_an_error_on_one_rank_reaches_the_caller_and_leaving_ends_both(open_case):
    engine = EngineHandle(open_case("llama", tp=2))
    runtime.worker_error(engine).require()
    runtime.shutdown(engine).require()
