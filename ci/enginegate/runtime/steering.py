"""Logits processors and guided decoding."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from enginegate.contract import Guide, Tokens
from enginegate.gates.verdict import Verdict
from enginegate.harness.engine import EngineHandle
from enginegate.runtime.common import completions_of, conclude, differ, judged, send, short_requests, tokens_of

_SCHEMA = {
    "type": "object",
    "properties": {"size": {"type": "integer", "minimum": 1, "maximum": 99}, "colour": {"enum": ["red", "blue"]}},
    "required": ["size", "colour"],
    "additionalProperties": False,
}
_REGEX = r"[A-Z]{2}-[0-9]{3}"
_GRAMMAR = 'root ::= "(" digit ("+" | "*") digit ")"\ndigit ::= [0-9]'
_CLOSERS = ('"', "}", "]", ":", "0", ",")


@dataclass(frozen=True)
class Dictate:
    """Forces one token at each step."""

    tokens: Tokens

    def __call__(self, generated: Sequence[int], logits: Any) -> None:
        logits[self.tokens[len(generated)]] += 1e4


@dataclass(frozen=True)
class WrapUp:
    """After a few free tokens, prefers those that close a JSON value, which a weak model may never do by itself."""

    closers: Tokens

    def __call__(self, generated: Sequence[int], logits: Any) -> None:
        for place, token in enumerate(reversed(self.closers) if len(generated) >= 6 else ()):
            logits[token] += 1e3 * (place + 1)


def logits_processor(engine: EngineHandle) -> Verdict:
    """A processor decides its own request's tokens, and not its neighbour's."""
    engine = engine.able_to("processors")
    steered, neighbour = short_requests(engine, 2)
    wanted = engine.context.facts.passages[-1][: steered.max_tokens]
    before = engine.generate([steered, neighbour])
    run = send(engine, "logits processor", [replace(steered, processor=Dictate(wanted)), neighbour])
    after = tokens_of(completions_of(run))
    problems = [f"the processor forced {wanted}, but the output is {after[0]}"] * (after[0] != wanted)
    problems += ["the model says the same with no processor, so nothing was shown"] * (tokens_of(before)[0] == wanted)
    problems += ["the processor changed another request's output"] * differ(engine, before[1:], completions_of(run)[1:])
    return conclude(engine, "logits processor", problems, "it steered its own request alone", *judged(engine, run))


def guided_decoding(engine: EngineHandle) -> Verdict:
    """Output obeys JSON, a schema, a regex and a grammar, as plain Python judges it; unguided output obeys none."""
    engine = engine.able_to("guides", "processors")
    guides: dict[Guide, Callable[[str], object]] = {
        Guide("json"): lambda text: _json_object(text) is not None,
        Guide("schema", json.dumps(_SCHEMA)): _fits_schema,
        Guide("regex", _REGEX): lambda text: re.fullmatch(_REGEX, text),
        Guide("grammar", _GRAMMAR): lambda text: re.fullmatch(r"\([0-9][+*][0-9]\)", text),
    }
    # A letter goes first because some tokenizers mark the start of a text.
    closers = tuple(tokens[-1] for tokens in engine.context.encode([f"a{closer}" for closer in _CLOSERS]))
    (plain,) = short_requests(engine, 1, 48, processor=WrapUp(closers))
    run = send(
        engine, "guided decoding", [replace(plain, max_tokens=12), *(replace(plain, guide=guide) for guide in guides)]
    )
    unguided, *texts = (done.outputs[0].text if done.outputs else str(done.error) for done in completions_of(run))
    problems = []
    for (guide, obeys), text in zip(guides.items(), texts, strict=True):
        if not obeys(text):
            problems.append(f"{text!r} does not obey the {guide.kind} guide")
        elif obeys(unguided):
            problems.append(f"unguided output obeys the {guide.kind} guide too, so nothing was shown")
    return conclude(engine, "guided decoding", problems, f"obeyed: {texts}", *judged(engine, run))


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _fits_schema(text: str) -> bool:
    value = _json_object(text) or {}
    return set(value) == {"size", "colour"} and value["size"] in range(1, 100) and value["colour"] in ("red", "blue")
