"""Reads users' prompts and data sets: text, JSON Lines, CSV and Parquet."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.contract import Chat, Prompt
from enginegate.errors import InputError, SetupError
from enginegate.plan.textfile import read_text

MAX_BYTES = 2**28
PROMPT_COLUMNS = ("prompt", "article", "question", "input", "text")
ANSWER_COLUMNS = ("answer", "highlights", "summary", "target", "output")
_JSON_LINES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class Example:
    prompt: str
    answer: str


@dataclass(frozen=True)
class _Row:
    place: str
    fields: Mapping[str, Any]

    @classmethod
    def of(cls, place: str, fields: Mapping[str, Any]) -> "_Row":
        return cls(place, {str(name).strip().lower(): value for name, value in fields.items()})

    def text(self, names: Sequence[str]) -> str:
        name = next((name for name in names if name in self.fields), None)
        if name is None:
            raise InputError(f"{self.place}: expected one of {', '.join(names)}; found {', '.join(self.fields)}.")
        value = self.fields[name]
        if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
            raise InputError(f"{self.place}: '{name}' should be text, but is {json.dumps(value, default=str)[:40]}.")
        return str(value)


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    """Text, with one prompt on each line; or JSON Lines, each with a `prompt` or with chat `messages`."""
    if path.suffix.lower() in _JSON_LINES:
        prompts = tuple(
            _chat(row) if "messages" in row.fields else row.text(PROMPT_COLUMNS) for row in _json_rows(path)
        )
    else:
        prompts = tuple(line.strip() for line in read_text(path, MAX_BYTES).split("\n") if line.strip())
    if not prompts:
        raise InputError(f"{path}: holds no prompt.")
    return prompts


def read_examples(path: Path) -> list[Example]:
    readers = dict.fromkeys(_JSON_LINES, _json_rows) | {".csv": _csv_rows, ".tsv": _csv_rows, ".parquet": _parquet_rows}
    if path.suffix.lower() not in readers:
        problem = "is not a kind of file that can be read" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}. Give a {', '.join(readers)} file, a folder, 'bundled' or 'cnn_dailymail'.")
    rows = readers[path.suffix.lower()](path)
    examples = [Example(row.text(PROMPT_COLUMNS).strip(), row.text(ANSWER_COLUMNS).strip()) for row in rows]
    if not examples:
        raise InputError(f"{path}: holds no example.")
    return examples


def _chat(row: _Row) -> Chat:
    messages = row.fields["messages"]
    if not messages or not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise InputError(f"{row.place}: 'messages' should be a list of objects with a role and content.")
    turns = [_Row.of(row.place, turn) for turn in messages]
    return Chat(tuple((turn.text(["role"]), turn.text(["content"])) for turn in turns))


def _json_rows(path: Path) -> Iterator[_Row]:
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), start=1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "too deeply nested")
                raise InputError(f"{path}:{number}: not valid JSON ({cause}). Put one object on each line.") from None
            if not isinstance(value, dict | str):
                raise InputError(f"{path}:{number}: expected one JSON object on each line.")
            yield _Row.of(f"{path}:{number}", value if isinstance(value, dict) else {"prompt": value})


def _csv_rows(path: Path) -> Iterator[_Row]:
    text = read_text(path, MAX_BYTES)
    csv.field_size_limit(MAX_BYTES)
    # The header is the first row that names both columns. That settles the delimiter, and skips any title.
    for start, line in enumerate(text.split("\n", 20)[:20]):
        for delimiter in ",;\t|":
            header = [
                name.strip().lower()
                for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if set(header) & set(PROMPT_COLUMNS) and set(header) & set(ANSWER_COLUMNS):
                yield from _csv_body(path, text.split("\n", start + 1)[start + 1 :], start + 1, header, delimiter)
                return
    raise InputError(
        f"{path}: no header row names a prompt ({', '.join(PROMPT_COLUMNS)}) "
        f"and an answer ({', '.join(ANSWER_COLUMNS)})."
    )


def _csv_body(path: Path, body: list[str], offset: int, header: list[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO("".join(body)), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        place = f"{path}:{offset + reader.line_num}"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{place}: more cells than the header has. Quote text that holds {delimiter!r}.")
        if any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != header:
            yield _Row(place, dict(zip(header, cells + [""] * len(header), strict=False)))


def _parquet_rows(path: Path) -> Iterator[_Row]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise SetupError(f"reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as Parquet ({error}).") from None
    return (_Row.of(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
