"""The functions that the controller calls in the reference worker."""

import functools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from enginegate.contract import (
    Adapter,
    Answer,
    Floats,
    Generated,
    LayerAudit,
    ModelFacts,
    Prompt,
    Query,
    Question,
    RangeAudit,
    ReferenceDevice,
    Request,
    Scorer,
    TextComparison,
    Tokens,
)
from enginegate.directions import Change, Kind, Observation, Slopes
from enginegate.modeling import loading
from enginegate.modeling.conversion.folders import compare_folders
from enginegate.modeling.conversion.weights import compare_checkpoints
from enginegate.modeling.direction.batches import BATCH_TOKENS, Runner
from enginegate.modeling.direction.slopes import slopes_of
from enginegate.modeling.direction.trials import errors_under
from enginegate.modeling.reference import audit
from enginegate.modeling.reference import facts as model_facts
from enginegate.modeling.reference.facts import tokenizer_of
from enginegate.modeling.reference.memory import Models, waiting_bytes, weights_folder
from enginegate.modeling.reference.model import ReferenceModel, answer_from
from enginegate.modeling.reference.noise import Draws
from enginegate.modeling.reference.streaming import Task, run_tasks, run_together

_ANSWERS_KEPT = 2000
"""Beyond those of the largest set of questions so far, which may all be asked again one by one."""

_answers: dict[Hashable, Any] = {}
"""What has been computed, oldest first. Cases of one model often generate the same tokens."""
_most_asked = 0
_models = Models()


@dataclass(frozen=True, kw_only=True, eq=False)
class _Job:
    """One sequence's work for one scorer."""

    key: Hashable
    """Under which its result is remembered."""
    scorer: Scorer
    tokens: Tokens
    adapter: Adapter | None
    work: Callable[[ReferenceModel], object]
    leads: bool = False
    """The other jobs of its group need its result."""
    follows: bool = False
    cached: int = 0
    """How many tokens it may come to hold in a KV cache."""


def facts(folder: Path) -> ModelFacts:
    """Read from the model's configuration and tokenizer. It loads no weights."""
    return model_facts.facts(folder)


def encode(folder: Path, prompts: Sequence[Prompt]) -> list[Tokens]:
    return [loading.encode(tokenizer_of(folder), prompt) for prompt in prompts]


def decode(folder: Path, sequences: Sequence[Tokens]) -> list[str]:
    return [loading.decode(tokenizer_of(folder), tokens) for tokens in sequences]


def compare_text(copy: Path, reference: Path) -> TextComparison:
    """Whether a copy reads and ends text as its reference does. It loads no weights."""
    return compare_folders(copy, reference)


def compare_weights(copy: Path, reference: Path, seconds: float) -> list[str]:
    """The config keys and tensors in which a copy differs from its reference, as far as `seconds` allow."""
    return compare_checkpoints(copy, reference, seconds)


def work_out(device: ReferenceDevice, questions: Sequence[Question]) -> float:
    """Compute and remember the answers, reading each checkpoint once. Returns the controls' share of the work."""
    return _do(device, [list(_jobs_of(question)) for question in questions])


def ask(device: ReferenceDevice, questions: Sequence[Question]) -> list[list[Answer]]:
    """For each question, the answer of each of its scorers."""
    groups = [list(_jobs_of(question)) for question in questions]
    _do(device, groups)
    return [[_answers[job.key] for job in group] for group in groups]


def score(device: ReferenceDevice, scorer: Scorer, queries: Sequence[Query]) -> list[Answer]:
    """Answer each query with the model that the scorer describes."""
    return [answer for (answer,) in ask(device, [Question(query, (scorer,)) for query in queries])]


def generate(device: ReferenceDevice, scorer: Scorer, requests: Sequence[Request], ends: Tokens) -> list[Generated]:
    """The model's own greedy output for each request, up to one of the tokens `ends`.

    A streamed model is read once for each step, which all the requests take together.
    """
    tokenizer = tokenizer_of(scorer.folder)

    def job_of(request: Request) -> _Job:
        prompt = loading.encode(tokenizer, request.prompt)
        arguments = (prompt, request.max_tokens, ends, request.adapter)
        return _Job(
            key=(scorer, arguments),
            scorer=scorer,
            tokens=prompt,
            adapter=request.adapter,
            work=lambda model: tuple(model.greedy(*arguments)),
            cached=len(prompt) + request.max_tokens,
        )

    jobs = [job_of(request) for request in requests]
    _do(device, [[job] for job in jobs])
    generated = []
    for job in jobs:
        likeliest = _answers[job.key]
        tokens = tuple(step[0] for step in likeliest)
        spelled = tokens[:-1] if tokens[-1] in ends else tokens
        generated.append(Generated(tokens, loading.decode(tokenizer, spelled), likeliest))
    return generated


def audit_export(
    device: ReferenceDevice, scorer: Scorer, source: Path, sequences: Sequence[Tokens]
) -> tuple[list[LayerAudit], list[RangeAudit]]:
    """Set the export's tensors against the model in `source`, and its scales against the values in `sequences`."""

    def work() -> tuple[list[LayerAudit], list[RangeAudit]]:
        simulation = _models.get(device, [scorer])[scorer]
        layers = audit.audit_weights(scorer, source, simulation.device)
        return layers, audit.audit_ranges(simulation, scorer, sequences)

    return _models.within_memory(device, work)


def slopes(
    device: ReferenceDevice, scorer: Scorer, observations: Sequence[Observation], fine: bool, left_out: Sequence[Kind]
) -> Slopes:
    """How the observed errors lean along each knob. `fine` adds the knobs that serve only to name a suspect."""

    def work() -> Slopes:
        model = _model_for(device, scorer, observations)
        runner = Runner(model, scorer)
        room = _models.waiting_room(device)
        if _models.has_room_for_a_graph(device, model, BATCH_TOKENS):
            try:
                return slopes_of(runner, observations, fine, left_out, keep_graph=True, room=room)
            except torch.OutOfMemoryError:
                pass  # a mixer's graph can be far larger than was expected, which is no reason to stream the model
        mean = sum(len(observation.tokens) for observation in observations) // len(observations)
        at_once = max(1, int(room / waiting_bytes(model, mean, 0)))
        waves = [observations[start : start + at_once] for start in range(0, len(observations), at_once)]
        found = [slopes_of(runner, wave, fine, left_out, keep_graph=False, room=room) for wave in waves]
        return functools.reduce(Slopes.joined, found)

    return _models.within_memory(device, work)


def try_changes(
    device: ReferenceDevice,
    scorer: Scorer,
    observations: Sequence[Observation],
    changes: Sequence[Change | None],
    hold_routes: bool,
) -> list[Floats]:
    """The errors that each change of the reference leaves in the observations."""

    def work() -> list[Floats]:
        runner = Runner(_model_for(device, scorer, observations), scorer)
        tokens = sum(len(observation.tokens) for observation in observations)
        at_once = max(1, int(_models.waiting_room(device) / waiting_bytes(runner.model, tokens, 0)))
        waves = [changes[start : start + at_once] for start in range(0, len(changes), at_once)]
        return [errors for wave in waves for errors in errors_under(runner, observations, wave, hold_routes)]

    return _models.within_memory(device, work)


def _model_for(device: ReferenceDevice, scorer: Scorer, observations: Sequence[Observation]) -> ReferenceModel:
    return _models.get(device, [scorer], [observation.adapter for observation in observations])[scorer]


def stray_keys(device: ReferenceDevice, scorer: Scorer, adapter: Adapter) -> list[str]:
    """The LoRA matrices that only the adapter's file has, or only its configuration."""
    return _models.within_memory(device, lambda: _models.get(device, [scorer], [adapter])[scorer].stray_keys(adapter))


def release() -> None:
    """Drop every model, and give its memory back."""
    _models.release()


def memory() -> tuple[bool, int]:
    """Whether a model is streamed, and the most GPU memory that this worker has held."""
    return _models.any_streamed, torch.cuda.max_memory_reserved()


def _jobs_of(question: Question) -> Iterator[_Job]:
    query = question.query
    asked = (query.tokens, query.ids.shape, query.ids.tobytes(), query.adapter, query.likeliest)
    first_key = (question.scorers[0], asked)

    def answer(scorer: Scorer, follows: bool, model: ReferenceModel) -> Answer:
        logits = model.last_logits(query.tokens, len(query.ids), query.adapter, scorer.default_kv_scales)
        if follows:
            return answer_from(logits, replace(query, ids=_answers[first_key].ids, likeliest=0))
        return answer_from(logits, query, with_likeliest=scorer.control or scorer.round_to_nearest)

    for place, scorer in enumerate(question.scorers):
        follows = place > 0 and query.likeliest > 0
        yield _Job(
            key=(scorer, first_key if follows else asked),
            scorer=scorer,
            tokens=query.tokens,
            adapter=query.adapter,
            work=functools.partial(answer, scorer, follows),
            leads=place == 0 and query.likeliest > 0,
            follows=follows,
        )


def _do(device: ReferenceDevice, groups: Sequence[Sequence[_Job]]) -> float:
    """Do the jobs whose results are not remembered. Returns the share of the time that went to controls."""
    _make_space_for({job.key for group in groups for job in group})
    seconds = {True: 0.0, False: 0.0}

    def work() -> None:
        # Jobs that follow read the same checkpoint as the one that they follow.
        for folder in dict.fromkeys(weights_folder(job.scorer) for group in groups for job in group):
            own = [[job for job in group if weights_folder(job.scorer) == folder] for group in groups]
            for job, spent in _do_on_one_checkpoint(device, _not_yet_done(own)):
                scorer = job.scorer
                seconds[bool(scorer.control or scorer.round_to_nearest or scorer.near_tie)] += spent

    _models.within_memory(device, work)
    return seconds[True] / (sum(seconds.values()) or 1.0)


def _make_space_for(keys: set[Hashable]) -> None:
    global _most_asked
    _most_asked = max(_most_asked, len(keys))
    older = [key for key in _answers if key not in keys]
    excess = len(older) + len(keys) - _ANSWERS_KEPT - _most_asked
    for key in older[: max(0, excess)]:
        del _answers[key]


def _not_yet_done(groups: Sequence[Sequence[_Job]]) -> list[list[_Job]]:
    """Each job that has no result yet, and only once."""
    known = set(_answers)
    left = []
    for group in groups:
        jobs = {job.key: job for job in group if job.key not in known}
        known.update(jobs)
        if jobs:
            left.append(list(jobs.values()))
    return left


def _do_on_one_checkpoint(device: ReferenceDevice, groups: Sequence[Sequence[_Job]]) -> Iterator[tuple[_Job, float]]:
    """Yields each job once it is done, with the seconds that it took."""
    jobs = [job for group in groups for job in group]
    if not jobs:
        return
    models = _models.get(device, [job.scorer for job in jobs], [job.adapter for job in jobs])
    model = models[jobs[0].scorer]
    if not model.streamed:
        for job in _in_order(jobs):
            task = _task_of(job, models[job.scorer])
            run_tasks([task], model.device, streamed=False)
            yield job, task.seconds
        return
    for wave in _waves(groups, model, _models.waiting_room(device)):
        tasks = {job: _task_of(job, models[job.scorer]) for job in _in_order(wave)}
        started = time.monotonic()
        run_together(list(tasks.values()), model.device)
        _log_pass(wave, time.monotonic() - started)
        yield from ((job, task.seconds) for job, task in tasks.items())


def _log_pass(wave: Sequence[_Job], seconds: float) -> None:
    wide = sum(len(job.tokens) for job in wave if job.scorer.dtype == "float32")
    narrow = sum(len(job.tokens) for job in wave) - wide
    print(
        f"streamed {weights_folder(wave[0].scorer)} in {seconds:.2f} s, for {len(wave)} sequences: "
        f"{wide} tokens in float32 and {narrow} in half precision",
        flush=True,
    )


def _in_order(jobs: Sequence[_Job]) -> list[_Job]:
    """Those that lead come first, and so does their model. Those of one adapter go together, as switching is slow."""
    return sorted(jobs, key=lambda job: (not job.leads, str(job.adapter)))


def _waves(groups: Sequence[Sequence[_Job]], model: ReferenceModel, room: float) -> Iterator[list[_Job]]:
    """As few passes over the checkpoint as the room for waiting sequences allows."""
    wave: list[_Job] = []
    taken = 0
    for group in groups:
        more = sum(waiting_bytes(model, len(job.tokens), job.cached) for job in group)
        if wave and taken + more > room:
            yield wave
            wave = []
            taken = 0
        wave += group
        taken += more
    yield wave


def _task_of(job: _Job, model: ReferenceModel) -> Task:
    def work() -> None:
        _answers[job.key] = job.work(model)

    conditions = functools.partial(model.conditions, job.scorer, job.adapter, Draws(job.tokens))
    return Task(units=model.units, work=work, conditions=conditions, kind=(job.scorer, job.adapter))
