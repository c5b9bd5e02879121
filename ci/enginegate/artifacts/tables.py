"""Reads the rows of a CSV, TSV, JSON, JSON Lines or Parquet file, so that none is lost or altered unnoticed."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.errors import InputError, SetupError
from enginegate.plan.files import read_text

MAX_BYTES = 2**28
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
"""For each suffix of a table, the delimiters to try, in order."""
SUFFIXES = (*_JSON_SUFFIXES, *_DELIMITERS, ".parquet")
_HEADER_WITHIN_LINES = 20
"""How far down a table its header may be, below a title or notes."""
_FEWEST_CELLS = 2
"""A line with so many reads as a row, even of a wider table whose last columns may be empty."""
_HOW_TO_QUOTE = 'Put the whole cell in quotes, and write each quote within it as "".'


@dataclass(frozen=True)
class Row:
    """A row of a table or an object in JSON, with its field names in lower case."""

    place: str
    """Its file and line, for messages."""
    fields: Mapping[str, Any]

    @classmethod
    def of(cls, place: str, fields: Mapping[str, Any]) -> "Row":
        return cls(place, {_folded(name): value for name, value in fields.items()})


@dataclass(frozen=True)
class _Header:
    """The row of a table that names its columns."""

    line: int
    """Counted from 1."""
    names: list[str]
    delimiter: str


class Table:
    """One file of rows. What can be read in two ways is refused, and what is only odd becomes a note."""

    def __init__(self, path: Path, required: Mapping[str, Sequence[str]], matters: Callable[[str], bool]) -> None:
        """`required` has the names that each needed column may go by. A name that `matters` may not repeat."""
        self._path = path
        self._required = required
        self._matters = matters
        self.notes: dict[str, str] = {}
        """The first note of each kind, from the rows that have been read."""

    def rows(self) -> Iterator[Row]:
        suffix = self._path.suffix.lower()
        if suffix in _DELIMITERS:
            return self._delimited_rows(_DELIMITERS[suffix])
        if suffix in _JSON_SUFFIXES:
            return self._json_rows()
        return self._parquet_rows()

    def _require_unique(self, place: str, names: Iterable[str]) -> None:
        folded = [_folded(name) for name in names]
        if len(set(folded)) == len(folded):
            return
        for name, times in Counter(folded).items():
            if times > 1 and self._matters(name):
                raise InputError(f"{place}: '{name}' appears twice. Keep one.")

    def _json_rows(self) -> Iterator[Row]:
        for place, item in self._json_items():
            if isinstance(item, dict):
                yield Row.of(place, item)
            elif type(item) is str:
                yield Row.of(place, {"prompt": item})
            else:
                raise InputError(f"{place}: expected a JSON object.")

    def _json_items(self) -> Iterator[tuple[str, Any]]:
        """The items of one array, or else the value on each line, each with its place."""
        text = read_unfenced(self._path)
        if re.match(r"\s*\[", text):
            for number, item in enumerate(self._parse_json(1, text), start=1):
                yield f"{self._path}, item {number}", item
        else:
            for number, line in enumerate(text.split("\n"), start=1):
                if line.strip():
                    yield f"{self._path}:{number}", self._parse_json(number, line)

    def _parse_json(self, first_line: int, text: str) -> Any:
        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            self._require_unique(f"{self._path}:{first_line}", (name for name, _ in pairs))
            return dict(pairs)

        try:
            return json.loads(text, object_pairs_hook=unique, parse_float=_Decimal)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            cause = getattr(error, "msg", "too deep or too long")
            raise InputError(
                f"{self._path}:{line}: not valid JSON ({cause}). Put one object on each line, or all in one array."
            ) from None

    def _parquet_rows(self) -> Iterator[Row]:
        path = self._path
        try:
            import pyarrow.parquet
        except ImportError:
            raise SetupError(f"reading {path} needs pyarrow. Install it with: pip install pyarrow") from None
        try:
            table = pyarrow.parquet.read_table(path)
            rows = table.to_pylist()
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read as Parquet ({error}).") from None
        self._require_unique(str(path), table.column_names)
        for number, row in enumerate(rows, start=1):
            yield Row.of(f"{path}, row {number}", row)

    def _delimited_rows(self, delimiters: str) -> Iterator[Row]:
        """The rows below the header, apart from empty ones and repeats of the header."""
        text = read_unfenced(self._path)
        csv.field_size_limit(MAX_BYTES)
        header = self._find_header(text, delimiters)
        self._require_unique(f"{self._path}:{header.line}", header.names)
        below_header = "".join(text.split("\n", header.line)[header.line :])
        records = []
        for place, cells in self._records(below_header, header):
            if any(cell.strip() for cell in cells) and not _repeats(header, cells):
                records.append((place, cells))
        same_length = len({len(cells) for _, cells in records}) == 1
        for place, cells in records:
            self._require_in_line(place, cells, header, same_length)
            padded = cells + [""] * (len(header.names) - len(cells))
            yield Row(place, dict(zip(header.names, padded, strict=False)))

    def _find_header(self, text: str, delimiters: str) -> _Header:
        """The header is the first row that names every column. That settles the delimiter, and skips any title.

        csv.Sniffer would be misled by the punctuation in prompts, and finds no delimiter in a table of one column.
        """
        first_lines = text.split("\n", _HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]
        for number, line in enumerate(first_lines, start=1):
            for delimiter in delimiters:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = [_folded(cell) for cell in cells]
                if all(set(names) & set(accepted) for accepted in self._required.values()):
                    if any(above.strip(f"{delimiter} ") for above in first_lines[: number - 1]):
                        self.notes["title"] = f"{self._path}:{number}: the lines above this header are not read"
                    return _Header(number, names, delimiter)
        wanted = [f"{role} ({', '.join(accepted)})" for role, accepted in self._required.items()]
        raise InputError(f"{self._path}: no header row names {' and '.join(wanted)}.")

    def _records(self, body: str, header: _Header) -> Iterator[tuple[str, list[str]]]:
        """The place and the cells of each row."""
        taken: list[str] = []

        def lines() -> Iterator[str]:
            for line in io.StringIO(body):
                taken.append(line)
                yield line

        well_quoted = _well_quoted_row(header.delimiter)
        number = header.line + 1
        for cells in csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=True):
            place = f"{self._path}:{number}"
            typed = "".join(taken).removesuffix("\n")
            # The strict reader would refuse these too, and also a mere space after a closing quote.
            if '"' in typed and not well_quoted.fullmatch(typed):
                if well_quoted.fullmatch(f'{typed}"'):
                    raise InputError(f"{place}: a quote is never closed. {_HOW_TO_QUOTE}")
                raise InputError(f"{place}: a cell opens with a quote, and does not end with it. {_HOW_TO_QUOTE}")
            if len(taken) > 1:
                self._require_one_row(place, taken, header)
            yield place, cells
            number += len(taken)
            taken.clear()

    def _require_one_row(self, place: str, lines: Sequence[str], header: _Header) -> None:
        """Two stray quotes make one cell of all the rows between them.

        In a CSV file quotes always mean that. A TSV file may as well come from a program that never quotes.
        """
        width = len(header.names)
        widths = [line.count(header.delimiter) + 1 for line in lines if line.strip()]
        problem = f"{place}: quotes make one row of {len(lines)} lines, which also read as rows of their own"
        if header.delimiter == "\t" and min(widths[0], widths[-1]) >= min(width, _FEWEST_CELLS):
            raise InputError(f"{problem}. Save the table as CSV or JSON Lines, where quotes have one meaning.")
        if min(widths) >= width:
            self.notes.setdefault("joined", problem)

    def _require_in_line(self, place: str, cells: Sequence[str], header: _Header, same_length: bool) -> None:
        """A delimiter or a line break in unquoted text moves the cells after it to other columns."""
        names = header.names
        named = max(column for column, name in enumerate(names, start=1) if name)
        # The first column may have no name, as pandas writes its index.
        unnamed = [cell for column, cell in enumerate(cells) if column and not (column < named and names[column])]
        # An empty cell too many is a mere ending if every row has it, or if the last column is never empty.
        last_is_needed = any(names[named - 1] in accepted for accepted in self._required.values())
        may_have_moved = len(cells) > len(names) and bool(cells[named - 1].strip()) and not last_is_needed
        if any(cell.strip() for cell in unnamed) or (may_have_moved and not same_length):
            raise InputError(
                f"{place}: more cells than the header has names. "
                f"Name each column, and quote text that holds {header.delimiter!r}."
            )
        if len(cells) < named:
            self.notes.setdefault("short", f"{place}: fewer cells than the header has; is a line break not in quotes?")


def read_unfenced(path: Path) -> str:
    """The text of a file of prompts. One that was copied from a page or a chat may still be in its code fence."""
    text = read_text(path, MAX_BYTES)
    if text.lstrip().startswith("```") and text.rstrip().endswith("\n```"):
        raise InputError(f"{path}: it starts and ends with a Markdown fence (```). Remove those two lines.")
    return text


class _Decimal(str):
    """A JSON number as it was typed. As a float, the answer 1.10 would become 1.1."""


def _folded(name: object) -> str:
    return str(name).strip().lower()


def _repeats(header: _Header, cells: Sequence[str]) -> bool:
    """Whether a row is the header again, as in files that were joined."""
    return len(cells) == len(header.names) and list(map(_folded, cells)) == header.names


def _well_quoted_row(delimiter: str) -> re.Pattern[str]:
    """Matches a row in which each cell that opens with a quote also ends with its closing one."""
    separator = re.escape(delimiter)
    quoted = rf' *"[^"]*(?:""[^"]*)*"[^\S\n{separator}]*'
    plain = rf'(?! *")[^{separator}\n]*'
    cell = f"(?:{quoted}|{plain})"
    return re.compile(f"{cell}(?:{separator}{cell})*")
