"""Finds the smallest input that a copy treats otherwise than the reference does, and puts it into words."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from enginegate.contract import Tokens
from enginegate.modeling.conversion import corpus
from enginegate.modeling.conversion.conversations import Conversation
from enginegate.modeling.conversion.reader import Reader, Refusal

T = TypeVar("T", bound=Sized)
Cut = TypeVar("Cut", str, Tokens)
Reading = Callable[[Sequence[T]], Sequence[Any]]
"""Gives a result for each input: tokens, their count, a text or a `Refusal`. None means that it cannot be asked."""

_BATCH = 512
_STARTS = 4
"""So many of the shortest inputs that differ are shrunk, and the smallest outcome is shown."""
_MOST_TRIES = 300
"""For shrinking one input. Each may be a request to a server."""
_TOKENS_SHOWN = 12
_CHARACTERS_SHOWN = 160
_CONVERSATION_SHOWN = 600
_CODE_POINTS_SHOWN = 8


@dataclass(frozen=True)
class Difference(Generic[T]):
    """An input with both of its results, and how many of all the inputs differ."""

    smallest: T
    expected: Any
    found: Any
    count: int
    total: int


def find_difference(
    inputs: Sequence[T], copy: Reading[T], accepted: Sequence[Reading[T]], smaller: Callable[[T], Iterable[T]]
) -> Difference[T] | None:
    """The smallest input for which `copy` gives what none of the `accepted` readings does.

    The first of those is the one that a message shows. `smaller` proposes what to try in place of an input.
    """

    def differing(batch: Sequence[T]) -> list[tuple[T, Any, Any]]:
        rows = [row for row in zip(batch, accepted[0](batch), strict=True) if _is_an_answer(row[1])]
        found = copy([one for one, _ in rows])
        wrong = [(*row, own) for row, own in zip(rows, found, strict=True) if own is not None and own != row[1]]
        for reading in accepted[1:]:
            others = reading([one for one, _, _ in wrong])
            wrong = [row for row, other in zip(wrong, others, strict=True) if row[2] != other]
        return wrong

    def shrunk(row: tuple[T, Any, Any]) -> tuple[T, Any, Any]:
        candidates = iter(smaller(row[0]))
        for _ in range(_MOST_TRIES):
            candidate = next(candidates, None)
            if candidate is None:
                break
            if still := differing([candidate]):
                row = still[0]
                candidates = iter(smaller(candidate))
        return row

    def size(row: tuple[T, Any, Any]) -> int:
        return len(row[0])

    wrong = [row for batch in corpus.in_groups(inputs, _BATCH) for row in differing(batch)]
    if not wrong:
        return None
    smallest, expected, found = min(map(shrunk, sorted(wrong, key=size)[:_STARTS]), key=size)
    return Difference(smallest, expected, found, len(wrong), len(inputs))


def shorter(whole: Cut) -> Iterator[Cut]:
    """A text or some tokens with a part cut out, large parts first. Nothing is left empty."""
    size = len(whole) // 2
    while size:
        for start in range(0, len(whole), size):
            yield whole[:start] + whole[start + size :]
        size //= 2


def _is_an_answer(result: Any) -> bool:
    return result.deliberate if isinstance(result, Refusal) else result is not None


def tell_encoding(difference: Difference[str], who: str, reference: Reader, names: Reader) -> list[str]:
    """The lines of a message. `who` is "the copy" or "the server", whose tokens `names` can name."""
    return [
        f"{who} turns the text {quoted(difference.smallest)} into other tokens than the reference does.",
        *_side_by_side(who, _tokens(difference.expected, reference), _tokens(difference.found, names)),
        _how_many(difference, "texts"),
    ]


def tell_decoding(difference: Difference[Tokens], who: str, reference: Reader, how: str = "") -> list[str]:
    return [
        f"{who} turns these tokens into another text than the reference does{how}: "
        + _tokens(difference.smallest, reference),
        *_side_by_side(who, *_texts(difference.expected, difference.found)),
    ]


def tell_chat(difference: Difference[Conversation], who: str) -> list[str]:
    return [
        f"{who} makes another prompt of this conversation than the reference does: "
        + shortened(str(difference.smallest), _CONVERSATION_SHOWN),
        *_side_by_side(who, *_texts(difference.expected, difference.found)),
        _how_many(difference, "conversations"),
    ]


def quoted(text: str) -> str:
    """A text in quotes. A short one that is not ASCII also gets its code points, since two forms may look alike."""
    shown = repr(shortened(text, _CHARACTERS_SHOWN))
    if text.isascii() or len(text) > _CODE_POINTS_SHOWN:
        return shown
    return f"{shown} ({' '.join(f'U+{ord(character):04X}' for character in text)})"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def from_where_they_part(first: str, second: str, before: int) -> tuple[str, str]:
    """Two texts, with no more than `before` characters of the start that they share."""
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
    if shared <= before:
        return first, second
    return f"...{first[shared - before :]}", f"...{second[shared - before :]}"


def _how_many(difference: Difference[T], things: str) -> str:
    return f"That is the smallest difference, found in {difference.count:,} of {difference.total:,} test {things}."


def _side_by_side(who: str, expected: str, found: str) -> list[str]:
    return [f"  {'the reference:':15}{expected}", f"  {who + ':':15}{found}"]


def _tokens(result: Tokens | int | Refusal, names: Reader) -> str:
    if not isinstance(result, tuple):
        return _other(result)
    shown = ", ".join(map(names.name, result[:_TOKENS_SHOWN])) or "no token"
    return shown if len(result) <= _TOKENS_SHOWN else f"{shown} and {len(result) - _TOKENS_SHOWN} more"


def _texts(expected: str | int | Refusal, found: str | int | Refusal) -> tuple[str, str]:
    if isinstance(expected, str) and isinstance(found, str):
        expected, found = from_where_they_part(expected, found, _CHARACTERS_SHOWN // 2)
    return _other(expected), _other(found)


def _other(result: str | int | Refusal) -> str:
    if isinstance(result, Refusal):
        return f"an error: {shortened(' '.join(result.words.split()), _CHARACTERS_SHOWN)}"
    return quoted(result) if isinstance(result, str) else f"{result} token{'s' * (result != 1)}"
