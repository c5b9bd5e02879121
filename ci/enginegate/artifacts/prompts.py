"""Makes prompts and examples of a user's file, and refuses one in which a part of a prompt would be lost."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.artifacts.tables import SUFFIXES, Row, Table, read_unfenced
from enginegate.contract import Chat
from enginegate.errors import InputError
from enginegate.plan.clipping import clipped

PROMPT_COLUMNS = ("prompt", "article", "question", "input", "text")
ANSWER_COLUMNS = ("answer", "highlights", "summary", "target", "output")
_PROMPT_PARTS = re.compile(
    r"(?:system|user|human|input|source|task)?[ _-]?"
    r"(?:prompt|article|question|input|text|message|instruction|context|passage|document|paragraph|story|query"
    r"|background|premise|hypothesis|sentence|choice|option|ending|history|dialog|dialogue|conversation|system"
    r"|prefix|suffix|tool|function|image)s?[ _-]?(?:\d*|[a-e]|text)|[a-e]"
)
"""The names under which data sets keep a part of what a model is asked."""
_BOOKKEEPING = re.compile(r"|unnamed: \d+|(?:.*[ _-])?(?:id|idx|index|uuid|url|note|notes|comment|comments)_*")
"""The names of columns that nobody expects a model to see."""
_READ = frozenset((*PROMPT_COLUMNS, *ANSWER_COLUMNS, "messages", "role", "content"))
_STARTS_LIKE_JSON = re.compile(rf'\[\s*"[^"]*"\s*,\s*"|[\[\s]*\{{[^{{}}]*"({"|".join(PROMPT_COLUMNS)}|messages)"\s*:')
"""A list of texts, or an object that has a prompt."""
_JSON_WITHIN_LINES = 8
_TURN_PARTS = (
    *("tool_calls", "tool_call", "function_call", "tool_call_id", "name"),
    *("image", "images", "audio", "reasoning", "reasoning_content", "thinking"),
)
"""What a chat template may render of a message, beside its role and content."""
_SHORT_TEXT = 10
_VALUE_CHARACTERS_SHOWN = 40


@dataclass(frozen=True)
class Example:
    """A prompt of an accuracy task, and the answer against which an output is scored."""

    prompt: str
    answer: str


def read_prompts(path: Path, notes: list[str] | None = None) -> tuple[str | Chat, ...]:
    """Text, with one prompt on each line; or a table or JSON, whose rows have a `prompt` or chat `messages`.

    `notes` gains what the user should know of how the file was read.
    """
    prompts: tuple[str | Chat, ...]
    if path.suffix.lower() in SUFFIXES:
        rows = _rows(path, {"a prompt": PROMPT_COLUMNS}, notes)
        prompts = tuple(_chat(row) if _is_chat(row) else _prompt(row) for row in rows)
    else:
        prompts = _lines(path)
    if not prompts:
        raise InputError(f"{path}: holds no prompt.")
    return prompts


def read_examples(path: Path, notes: list[str] | None = None) -> list[Example]:
    """Every row of a table or of JSON. Each must have a prompt and an answer."""
    if path.suffix.lower() not in SUFFIXES:
        problem = "is not a kind of file that can be read" if path.exists() else "does not exist"
        kinds = ", ".join(SUFFIXES)
        raise InputError(f"{path} {problem}. Give a {kinds} file, a folder, 'bundled' or 'cnn_dailymail'.")
    rows = _rows(path, {"a prompt": PROMPT_COLUMNS, "an answer": ANSWER_COLUMNS}, notes)
    examples = [Example(_prompt(row).strip(), _answer(row)) for row in rows]
    if not examples:
        raise InputError(f"{path}: holds no example.")
    return examples


def _lines(path: Path) -> tuple[str, ...]:
    """The prompts of a text file. A table under another suffix would be sent with its braces and its header."""
    lines = tuple(line.strip() for line in read_unfenced(path).split("\n") if line.strip())
    first = lines[0].lower() if lines else ""
    names = [name.strip(' "') for name in re.split("[,;\t|]", first)]
    are_known = all(name and not _is_unknown(name) for name in names)
    is_header = len(names) > 1 and (are_known or re.fullmatch(r"\w+([,;\t|]\w+)+", first))
    is_table = is_header and set(names) & set(PROMPT_COLUMNS)
    is_json = _STARTS_LIKE_JSON.match(" ".join(lines[:_JSON_WITHIN_LINES]))
    if is_table or is_json or path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(
            f"{path}: this is not plain text, but under this name each of its lines would be sent as a prompt. "
            f"Save it as one of {', '.join(SUFFIXES)}."
        )
    return lines


def _rows(path: Path, required: dict[str, Sequence[str]], notes: list[str] | None) -> Iterator[Row]:
    table = Table(path, required, _matters)
    columns: dict[str, None] = {}
    for row in table.rows():
        columns |= dict.fromkeys(row.fields)
        yield row
    if notes is None:
        return
    notes += table.notes.values()
    if unread := ", ".join(f"'{name}'" for name in columns if _is_unknown(name)):
        notes.append(f"{path}: not read, and so no part of a prompt: {unread}")


def _matters(column: str) -> bool:
    return column in _READ or bool(_PROMPT_PARTS.fullmatch(column))


def _is_unknown(column: str) -> bool:
    return not (_PROMPT_PARTS.fullmatch(column) or column in ANSWER_COLUMNS or _BOOKKEEPING.fullmatch(column))


def _prompt(row: Row) -> str:
    name = _column(row, PROMPT_COLUMNS)
    _require_whole(row, name, str(row.fields[name]))
    return _text(row, name)


def _answer(row: Row) -> str:
    name = _column(row, ANSWER_COLUMNS)
    answer = _text(row, name).strip()
    for other in ANSWER_COLUMNS:
        if any(text != answer for text in _texts_in(row.fields.get(other))):
            raise InputError(f"{row.place}: both '{name}' and '{other}' may be the answer. Rename the one that is not.")
    return answer


def _is_chat(row: Row) -> bool:
    """In a file that has both kinds, a row with a plain prompt may have an empty `messages`."""
    has_prompt = any(name in row.fields for name in PROMPT_COLUMNS)
    return "messages" in row.fields and bool(row.fields["messages"] or not has_prompt)


def _chat(row: Row) -> Chat:
    messages = row.fields["messages"]
    if not messages or not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise InputError(f"{row.place}: 'messages' should be a list of objects with a role and content.")
    turns = []
    for message in messages:
        turn = Row.of(row.place, message)
        for name in _TURN_PARTS:
            if turn.fields.get(name):
                raise InputError(f"{row.place}: a message has '{name}', but only its role and content would be sent.")
        role = _text(turn, _column(turn, ["role"])).strip().lower()
        turns.append((role, _text(turn, _column(turn, ["content"]))))
    _require_whole(row, "messages", "\n".join(f"{role}\n{content}" for role, content in turns))
    return Chat(tuple(turns))


def _require_whole(row: Row, sent: str, prompt: str) -> None:
    """Refuse a row in which another column may hold a part of the prompt, unless the prompt has that text too."""
    for name, value in row.fields.items():
        if (
            name != sent
            and _PROMPT_PARTS.fullmatch(name)
            and not all(_holds(prompt, text) for text in _texts_in(value))
        ):
            raise InputError(
                f"{row.place}: '{name}' may hold a part of the prompt, but only '{sent}' would be sent. "
                f"Put the whole prompt in one column named 'prompt', or rename '{name}' if it is no part of it."
            )


def _holds(prompt: str, text: str) -> bool:
    """A short text, such as the choice `2`, must stand as a word of its own, and not within `12`."""
    if len(text) > _SHORT_TEXT:
        return text in prompt
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])", prompt))


def _texts_in(value: Any) -> Iterator[str]:
    """What a cell holds, at any depth, apart from what is empty."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif value is None or value is False or (isinstance(value, float) and math.isnan(value)):
        return
    elif str(value).strip():
        yield str(value).strip()


def _column(row: Row, names: Sequence[str]) -> str:
    """The first of these names that the row has."""
    for name in names:
        if name in row.fields:
            return name
    found = ", ".join(row.fields) or "nothing"
    raise InputError(f"{row.place}: expected one of {', '.join(names)}; found {found}.")


def _text(row: Row, name: str) -> str:
    """A field's value. A number counts as text, but not the NaN that pandas writes for an empty cell."""
    value = row.fields[name]
    is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
    if not (is_number or isinstance(value, str)) or not str(value).strip():
        shown = clipped(json.dumps(value, default=str), _VALUE_CHARACTERS_SHOWN)
        raise InputError(f"{row.place}: '{name}' should be text, but is {shown}.")
    if re.search("[\ud800-\udfff]", str(value)):
        raise InputError(f"{row.place}: '{name}' holds half of a surrogate pair, as text cut within an emoji does.")
    return str(value)
