"""The engine contract over a server: a batch is requests sent at once."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from jinja2 import TemplateError

from enginegate.backends.base import Engine
from enginegate.backends.openai.client import NoAnswer, Refused
from enginegate.backends.openai.dialects.base import MALFORMED, Dialect
from enginegate.backends.openai.process import ServerProcess
from enginegate.backends.openai.turn import complete
from enginegate.contract import Completion, Profile, RankReport, Request
from enginegate.errors import InputError


class ServerEngine(Engine):
    thread_safe = True

    def __init__(self, dialect: Dialect, profile: Profile, process: ServerProcess | None, held: ExitStack) -> None:
        self._dialect, self._profile, self._process, self._held = dialect, profile, process, held
        self._hide = dialect.client.key.hide

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        try:
            with ThreadPoolExecutor(max(1, len(requests))) as threads:
                return list(threads.map(self._serve, requests))
        except NoAnswer as error:
            ended = self._process and self._process.ending(patience=1)
            raise NoAnswer(ended or f"{error}. It answered before, so see its log for a crash.") from None

    def profile(self) -> Profile:
        return self._profile

    def report(self) -> RankReport:
        return RankReport(rank=0, device=self._hide(self._dialect.describe()))

    def close(self) -> None:
        self._held.close()

    def _serve(self, request: Request) -> Completion:
        if request.beams > 1 or request.adapter or request.guide or request.processor or request.return_logits:
            return Completion(error="the openai backend sends no beams, adapter, guide, processor or logits request")
        try:
            return self._complete(request)
        except (Refused, InputError, TemplateError) as error:
            return Completion(error=str(error))
        except MALFORMED as error:
            return Completion(error=self._hide(f"its answer is not in the {self._dialect.name} dialect: {error!r}"))

    def _complete(self, request: Request) -> Completion:
        dialect = self._dialect
        prompt = request.prompt if isinstance(request.prompt, tuple) else dialect.tokenize(request.prompt)
        turns = [dialect.generate(prompt, request)]
        # Where a server cannot be told to pass an end token, it is asked to go on from there.
        while request.ignore_eos and turns[-1].at_end_token and turns[-1].tokens and not dialect.passes_ends(request):
            made = tuple(token for turn in turns for token in turn.tokens)
            if len(made) >= request.max_tokens or made[-1] in request.stop_tokens:
                break
            # The same seed would repeat the same draws.
            sampling = replace(request.sampling, seed=(request.sampling.seed + len(made)) % 2**31)
            rest = replace(request, max_tokens=request.max_tokens - len(made), sampling=sampling, score_prompt=False)
            turns.append(dialect.generate(prompt + made, rest))
        done = complete(request, prompt, turns, dialect.vocabulary)
        (output,) = done.outputs
        if not dialect.vocabulary.decode(output.tokens).startswith(output.text):  # then the server made it up
            done = replace(done, outputs=(replace(output, text=self._hide(output.text)),))
        return done
