"""Reads users' prompts and the examples of accuracy tasks: text, JSON, JSON Lines, CSV and Parquet."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from enginegate.artifacts.bundled import FOLDER, calibration_text
from enginegate.contract import Chat, Prompt
from enginegate.errors import InputError, SetupError
from enginegate.plan.files import read_text
from enginegate.plan.schema import Task
from enginegate.plan.settings import Settings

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


_CNN_REPOSITORY = "abisee/cnn_dailymail"
_SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv")


def examples_of(task: Task) -> list[Example]:
    examples = read_examples(_file(task))
    if task.shuffle is not None:
        examples = [examples[index] for index in np.random.default_rng(task.shuffle).permutation(len(examples))]
    return examples[: task.samples or (20 if task.data == "cnn_dailymail" else None)]


def calibration_samples(count: int) -> list[str]:
    """The bundled passages if there are enough, else CNN/DailyMail articles that no task is scored on."""
    if count <= len(bundled := calibration_text()):
        return bundled[:count]
    articles = [example.prompt for example in read_examples(_cnn_dailymail("validation"))[:count]]
    if len(articles) < count:
        raise InputError(f"calibration_samples is {count}, but CNN/DailyMail's validation split has {len(articles)}.")
    return articles


def data_files(tasks: Sequence[Task], settings: Settings) -> list[Path]:
    """Those that a case reads, beyond what is bundled."""
    many = settings.quantized and settings.calibration_samples > len(calibration_text())
    return [_file(task) for task in tasks if task.data != "bundled"] + ([_cnn_dailymail("validation")] if many else [])


def _file(task: Task) -> Path:
    if task.data == "bundled":
        return FOLDER / f"{task.kind}.jsonl"
    if task.data != "cnn_dailymail":
        return _split(path, "test") if (path := Path(task.data)).is_dir() else path
    return _cnn_dailymail("test")


def _cnn_dailymail(split: str) -> Path:
    if (root := os.environ.get("LLM_MODELS_ROOT")) and (local := Path(root, "datasets", "cnn_dailymail")).is_dir():
        return _split(local, split)
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(_CNN_REPOSITORY, f"3.0.0/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise SetupError(
            f"CNN/DailyMail could not be fetched from the hub ({type(error).__name__}). Put {_CNN_REPOSITORY} in "
            "LLM_MODELS_ROOT/datasets/cnn_dailymail, name its folder as the task's data, or use 'bundled'."
        ) from None


def _split(folder: Path, split: str) -> Path:
    """CNN/DailyMail keeps each version in a subfolder, and the last is the one in use."""
    found = sorted(file for file in folder.rglob(f"{split}*") if file.suffix.lower() in _SUFFIXES)
    if not found:
        raise InputError(
            f"{folder} holds no {split} split ({split}*{f', {split}*'.join(_SUFFIXES)}). Name the file itself."
        )
    return next(file for file in found if file.parent == found[-1].parent)
