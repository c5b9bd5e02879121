"""Reads users' prompts and data sets: text, JSON, JSON Lines, CSV and Parquet."""

import csv
import io
import json
import re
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
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = {".csv": ",;\t|", ".tsv": "\t,;|"}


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
            raise InputError(
                f"{self.place}: expected one of {', '.join(names)}; found {', '.join(self.fields) or 'nothing'}."
            )
        value = self.fields[name]
        if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
            raise InputError(f"{self.place}: '{name}' should be text, but is {json.dumps(value, default=str)[:40]}.")
        if re.search("[\ud800-\udfff]", str(value)):
            raise InputError(
                f"{self.place}: '{name}' holds half of a surrogate pair, as text cut within an emoji does."
            )
        return str(value)


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    """Text, with one prompt on each line; or a table or JSON, whose rows have a `prompt` or chat `messages`."""
    if (rows := _rows(path, [PROMPT_COLUMNS])) is not None:
        prompts = tuple(_chat(row) if "messages" in row.fields else row.text(PROMPT_COLUMNS) for row in rows)
    else:
        prompts = tuple(line.strip() for line in read_text(path, MAX_BYTES).split("\n") if line.strip())
    if not prompts:
        raise InputError(f"{path}: holds no prompt.")
    return prompts


def read_examples(path: Path) -> list[Example]:
    if (rows := _rows(path, [PROMPT_COLUMNS, ANSWER_COLUMNS])) is None:
        problem = "is not a kind of file that can be read" if path.exists() else "does not exist"
        kinds = ", ".join((*_JSON, *_TABLES, ".parquet"))
        raise InputError(f"{path} {problem}. Give a {kinds} file, a folder, 'bundled' or 'cnn_dailymail'.")
    examples = [Example(row.text(PROMPT_COLUMNS).strip(), row.text(ANSWER_COLUMNS).strip()) for row in rows]
    if not examples:
        raise InputError(f"{path}: holds no example.")
    return examples


def _rows(path: Path, columns: Sequence[Sequence[str]]) -> Iterator[_Row] | None:
    suffix = path.suffix.lower()
    if suffix in _TABLES:
        return _csv_rows(path, columns, _TABLES[suffix])
    if suffix in _JSON:
        return _json_rows(path)
    return _parquet_rows(path) if suffix == ".parquet" else None


def _chat(row: _Row) -> Chat:
    messages = row.fields["messages"]
    if not messages or not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise InputError(f"{row.place}: 'messages' should be a list of objects with a role and content.")
    turns = [_Row.of(row.place, turn) for turn in messages]
    return Chat(tuple((turn.text(["role"]).strip().lower(), turn.text(["content"])) for turn in turns))


def _json_rows(path: Path) -> Iterator[_Row]:
    text = read_text(path, MAX_BYTES)
    if re.match(r"\s*\[", text):
        items = ((f"{path}, item {number}", item) for number, item in enumerate(_json(path, 1, text), start=1))
    else:
        lines = enumerate(text.split("\n"), start=1)
        items = ((f"{path}:{number}", _json(path, number, line)) for number, line in lines if line.strip())
    for place, item in items:
        if not isinstance(item, dict | str):
            raise InputError(f"{place}: expected a JSON object.")
        yield _Row.of(place, item if isinstance(item, dict) else {"prompt": item})


def _json(path: Path, first_line: int, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_unique(f"{path}:{first_line}", [name.strip().lower() for name, _ in pairs])
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        line, cause = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "too deep or too long")
        raise InputError(
            f"{path}:{line}: not valid JSON ({cause}). Put one object on each line, or all in one array."
        ) from None


def _require_unique(place: str, names: list[str]) -> None:
    for name in (*PROMPT_COLUMNS, *ANSWER_COLUMNS, "messages", "role", "content"):
        if names.count(name) > 1:
            raise InputError(f"{place}: '{name}' appears twice. Keep one.")


def _csv_rows(path: Path, columns: Sequence[Sequence[str]], delimiters: str) -> Iterator[_Row]:
    text = read_text(path, MAX_BYTES)
    csv.field_size_limit(MAX_BYTES)
    # The header is the first row that names every column. That settles the delimiter, and skips any title.
    for start, line in enumerate(text.split("\n", 20)[:20], start=1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [name.strip().lower() for name in cells]
            if all(set(header) & set(names) for names in columns):
                _require_unique(f"{path}:{start}", header)
                yield from _csv_body(path, "".join(text.split("\n", start)[start:]), start, header, delimiter)
                return
    wanted = (f"{what} ({', '.join(names)})" for what, names in zip(("a prompt", "an answer"), columns, strict=False))
    raise InputError(f"{path}: no header row names {' and '.join(wanted)}.")


def _csv_body(path: Path, body: str, offset: int, header: list[str], delimiter: str) -> Iterator[_Row]:
    past_end = False

    def lines() -> Iterator[str]:
        nonlocal past_end
        yield from io.StringIO(body)
        past_end = True

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    place = f"{path}:{offset + 1}"
    for cells in reader:
        if past_end:  # the strict reader would say so too, but it also refuses a space after a closing quote
            raise InputError(f'{place}: a quote is never closed. Write a quote within text as "".')
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{place}: more cells than the header has. Quote text that holds {delimiter!r}.")
        if any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != header:
            yield _Row(place, dict(zip(header, cells + [""] * len(header), strict=False)))
        place = f"{path}:{offset + reader.line_num + 1}"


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
