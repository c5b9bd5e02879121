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
from enginegate.plan.clipping import clipped
from enginegate.plan.files import read_text
from enginegate.plan.schema import Task
from enginegate.plan.settings import Settings

MAX_BYTES = 2**28
PROMPT_COLUMNS = ("prompt", "article", "question", "input", "text")
ANSWER_COLUMNS = ("answer", "highlights", "summary", "target", "output")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
"""For each suffix of a table, the delimiters to try, in order."""
_HEADER_WITHIN_LINES = 20
"""How far down a table its header may be, below a title or notes."""
_VALUE_CHARACTERS_SHOWN = 40
_SPLIT_SUFFIXES = (".parquet", ".jsonl", ".csv", ".tsv")
"""The files that count as a split in a data set's folder."""
_CNN_REPOSITORY = "abisee/cnn_dailymail"
_CNN_SAMPLES = 20
"""How many articles of CNN/DailyMail a task takes, unless it gives `samples`."""

_Columns = Sequence[Sequence[str]]
"""For each column that a table must have, the names that it may go by."""


@dataclass(frozen=True)
class Example:
    """A prompt of an accuracy task, and the answer against which an output is scored."""

    prompt: str
    answer: str


def examples_of(task: Task) -> list[Example]:
    """The examples on which a task is scored, after its `shuffle` and `samples`."""
    examples = read_examples(_task_file(task))
    if task.shuffle is not None:
        order = np.random.default_rng(task.shuffle).permutation(len(examples))
        examples = [examples[index] for index in order]
    if task.samples:
        return examples[: task.samples]
    if task.data == "cnn_dailymail":
        return examples[:_CNN_SAMPLES]
    return examples


def calibration_samples(count: int) -> list[str]:
    """The bundled passages if there are enough, else CNN/DailyMail articles that no task is scored on."""
    bundled = calibration_text()
    if count <= len(bundled):
        return bundled[:count]
    articles = [example.prompt for example in read_examples(_cnn_dailymail("validation"))[:count]]
    if len(articles) < count:
        raise InputError(f"calibration_samples is {count}, but CNN/DailyMail's validation split has {len(articles)}.")
    return articles


def data_files(tasks: Sequence[Task], settings: Settings) -> list[Path]:
    """The data sets that a case reads, beyond what is bundled."""
    files = [_task_file(task) for task in tasks if task.data != "bundled"]
    if _calibrates_on_articles(settings):
        files.append(_cnn_dailymail("validation"))
    return files


def uses_cnn_dailymail(tasks: Sequence[Task], settings: Settings) -> bool:
    return _calibrates_on_articles(settings) or any(task.data == "cnn_dailymail" for task in tasks)


def local_cnn_dailymail() -> Path | None:
    """Its folder under LLM_MODELS_ROOT, if it is there."""
    root = os.environ.get("LLM_MODELS_ROOT")
    if root and Path(root, "datasets", "cnn_dailymail").is_dir():
        return Path(root, "datasets", "cnn_dailymail")
    return None


def _calibrates_on_articles(settings: Settings) -> bool:
    return settings.quantized and settings.calibration_samples > len(calibration_text())


def read_prompts(path: Path) -> tuple[Prompt, ...]:
    """Text, with one prompt on each line; or a table or JSON, whose rows have a `prompt` or chat `messages`."""
    rows = _rows(path, [PROMPT_COLUMNS])
    prompts: tuple[Prompt, ...]
    if rows is None:
        lines = read_text(path, MAX_BYTES).split("\n")
        prompts = tuple(line.strip() for line in lines if line.strip())
    else:
        prompts = tuple(_chat(row) if "messages" in row.fields else row.text(PROMPT_COLUMNS) for row in rows)
    if not prompts:
        raise InputError(f"{path}: holds no prompt.")
    return prompts


def read_examples(path: Path) -> list[Example]:
    """Every row of a table or of JSON. Each must have a prompt and an answer."""
    rows = _rows(path, [PROMPT_COLUMNS, ANSWER_COLUMNS])
    if rows is None:
        problem = "is not a kind of file that can be read" if path.exists() else "does not exist"
        kinds = ", ".join((*_JSON_SUFFIXES, *_DELIMITERS, ".parquet"))
        raise InputError(f"{path} {problem}. Give a {kinds} file, a folder, 'bundled' or 'cnn_dailymail'.")
    examples = [Example(row.text(PROMPT_COLUMNS).strip(), row.text(ANSWER_COLUMNS).strip()) for row in rows]
    if not examples:
        raise InputError(f"{path}: holds no example.")
    return examples


def _task_file(task: Task) -> Path:
    if task.data == "bundled":
        return FOLDER / f"{task.kind}.jsonl"
    if task.data == "cnn_dailymail":
        return _cnn_dailymail("test")
    path = Path(task.data)
    return _split_file(path, "test") if path.is_dir() else path


def _cnn_dailymail(split: str) -> Path:
    """The file of a split, from LLM_MODELS_ROOT or else the hub."""
    if local := local_cnn_dailymail():
        return _split_file(local, split)
    import huggingface_hub as hub

    try:
        return Path(hub.hf_hub_download(_CNN_REPOSITORY, f"3.0.0/{split}-00000-of-00001.parquet", repo_type="dataset"))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise SetupError(
            f"CNN/DailyMail could not be fetched from the hub ({type(error).__name__}). Put {_CNN_REPOSITORY} in "
            "LLM_MODELS_ROOT/datasets/cnn_dailymail, name its folder as the task's data, or use 'bundled'."
        ) from None


def _split_file(folder: Path, split: str) -> Path:
    """The first file of a split. CNN/DailyMail keeps each version in a subfolder, and the last is the one in use."""
    found = sorted(file for file in folder.rglob(f"{split}*") if file.suffix.lower() in _SPLIT_SUFFIXES)
    if not found:
        patterns = ", ".join(f"{split}*{suffix}" for suffix in _SPLIT_SUFFIXES)
        raise InputError(f"{folder} holds no {split} split ({patterns}). Name the file itself.")
    last_folder = found[-1].parent
    return next(file for file in found if file.parent == last_folder)


@dataclass(frozen=True)
class _Row:
    """A row of a table or an object in JSON, with its field names in lower case."""

    place: str
    """Its file and line, for messages."""
    fields: Mapping[str, Any]

    @classmethod
    def of(cls, place: str, fields: Mapping[str, Any]) -> "_Row":
        return cls(place, {str(name).strip().lower(): value for name, value in fields.items()})

    def text(self, names: Sequence[str]) -> str:
        """The value of the first of these fields that the row has. A number counts as text."""
        name = next((name for name in names if name in self.fields), None)
        if name is None:
            found = ", ".join(self.fields) or "nothing"
            raise InputError(f"{self.place}: expected one of {', '.join(names)}; found {found}.")
        value = self.fields[name]
        is_text_or_number = isinstance(value, str | int | float) and not isinstance(value, bool)
        if not is_text_or_number or not str(value).strip():
            shown = clipped(json.dumps(value, default=str), _VALUE_CHARACTERS_SHOWN)
            raise InputError(f"{self.place}: '{name}' should be text, but is {shown}.")
        if re.search("[\ud800-\udfff]", str(value)):
            raise InputError(
                f"{self.place}: '{name}' holds half of a surrogate pair, as text cut within an emoji does."
            )
        return str(value)


def _rows(path: Path, columns: _Columns) -> Iterator[_Row] | None:
    """The file's rows, or None if its suffix is not that of a table or of JSON."""
    suffix = path.suffix.lower()
    if suffix in _DELIMITERS:
        return _csv_rows(path, columns, _DELIMITERS[suffix])
    if suffix in _JSON_SUFFIXES:
        return _json_rows(path)
    if suffix == ".parquet":
        return _parquet_rows(path)
    return None


def _chat(row: _Row) -> Chat:
    messages = row.fields["messages"]
    if not messages or not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise InputError(f"{row.place}: 'messages' should be a list of objects with a role and content.")
    turns = []
    for message in messages:
        turn = _Row.of(row.place, message)
        role = turn.text(["role"]).strip().lower()
        turns.append((role, turn.text(["content"])))
    return Chat(tuple(turns))


def _require_unique(place: str, names: list[str]) -> None:
    """Refuse a repeated field name, if it is one that is read."""
    for name in (*PROMPT_COLUMNS, *ANSWER_COLUMNS, "messages", "role", "content"):
        if names.count(name) > 1:
            raise InputError(f"{place}: '{name}' appears twice. Keep one.")


def _json_rows(path: Path) -> Iterator[_Row]:
    for place, item in _json_items(path):
        if isinstance(item, dict):
            yield _Row.of(place, item)
        elif isinstance(item, str):
            yield _Row.of(place, {"prompt": item})
        else:
            raise InputError(f"{place}: expected a JSON object.")


def _json_items(path: Path) -> Iterator[tuple[str, Any]]:
    """The items of one array, or else the value on each line, each with its place."""
    text = read_text(path, MAX_BYTES)
    if re.match(r"\s*\[", text):
        for number, item in enumerate(_parse_json(path, 1, text), start=1):
            yield f"{path}, item {number}", item
    else:
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield f"{path}:{number}", _parse_json(path, number, line)


def _parse_json(path: Path, first_line: int, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _require_unique(f"{path}:{first_line}", [name.strip().lower() for name, _ in pairs])
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        cause = getattr(error, "msg", "too deep or too long")
        raise InputError(
            f"{path}:{line}: not valid JSON ({cause}). Put one object on each line, or all in one array."
        ) from None


@dataclass(frozen=True)
class _Header:
    """The row of a table that names its columns."""

    line: int
    """Counted from 1."""
    names: list[str]
    delimiter: str


def _csv_rows(path: Path, columns: _Columns, delimiters: str) -> Iterator[_Row]:
    text = read_text(path, MAX_BYTES)
    csv.field_size_limit(MAX_BYTES)
    header = _find_header(path, text, columns, delimiters)
    _require_unique(f"{path}:{header.line}", header.names)
    below_header = "".join(text.split("\n", header.line)[header.line :])
    yield from _csv_body(path, below_header, header)


def _find_header(path: Path, text: str, columns: _Columns, delimiters: str) -> _Header:
    """The header is the first row that names every column. That settles the delimiter, and skips any title.

    csv.Sniffer would be misled by the punctuation in prompts, and finds no delimiter in a table of one column.
    """
    first_lines = text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]
    for number, line in enumerate(first_lines, start=1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells]
            if all(set(names) & set(accepted) for accepted in columns):
                return _Header(number, names, delimiter)
    roles = ("a prompt", "an answer")
    wanted = [f"{role} ({', '.join(accepted)})" for role, accepted in zip(roles, columns, strict=False)]
    raise InputError(f"{path}: no header row names {' and '.join(wanted)}.")


def _csv_body(path: Path, body: str, header: _Header) -> Iterator[_Row]:
    """The rows below the header, apart from empty ones and repeats of the header."""
    past_end = False

    def lines() -> Iterator[str]:
        nonlocal past_end
        yield from io.StringIO(body)
        past_end = True

    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True)
    width = len(header.names)
    place = f"{path}:{header.line + 1}"
    for cells in reader:
        if past_end:  # the strict reader would say so too, but it also refuses a space after a closing quote
            raise InputError(f'{place}: a quote is never closed. Write a quote within text as "".')
        if any(cell.strip() for cell in cells[width:]):
            raise InputError(f"{place}: more cells than the header has. Quote text that holds {header.delimiter!r}.")
        folded = [cell.strip().lower() for cell in cells]
        if any(folded) and folded != header.names:
            padded = cells + [""] * (width - len(cells))
            yield _Row(place, dict(zip(header.names, padded, strict=False)))
        place = f"{path}:{header.line + reader.line_num + 1}"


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
