"""Reads the text and YAML files that users write. An error names the file, the line and the key.

nox reads suite files with this too, and has PyYAML but not pydantic.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from enginegate.errors import InputError
from enginegate.plan.keys import KeyPath, dotted, spelled

if TYPE_CHECKING:
    from enginegate.plan.records import R

if TYPE_CHECKING or yaml.__with_libyaml__:
    from yaml import CSafeLoader as SafeLoader
else:
    from yaml import SafeLoader

MAX_BYTES = 2**20
"""The largest YAML file. The other limits apply to its content with the aliases expanded."""
MAX_NODES = 50_000
MAX_DEPTH = 20
MAX_CHARACTERS = 2**22

_BOM = "\ufeff"
_DOS_END_OF_FILE = "\x1a"
_NO_BREAK_SPACE = "\xa0"


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text with `\\n` line ends, from UTF-8 or from any Unicode encoding that has a BOM."""
    text = _decode(path, _read_bytes(path, max_bytes))
    # Files that were joined with `cat` have a BOM at the start of a later line.
    text = text.replace(f"\n{_BOM}", "\n")
    return text.rstrip(_DOS_END_OF_FILE)


def _read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            raw = file.read(max_bytes + 1) if size <= max_bytes else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if max(size, len(raw)) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB.")
    return raw


def _decode(path: Path, raw: bytes) -> str:
    encoding = json.detect_encoding(raw)
    # It names a byte order only when it guesses one from a leading NUL, and outside JSON that guess can be wrong.
    if encoding.endswith(("-le", "-be")):
        raise _holds_nul(path, line=1)
    try:
        text = _with_newlines(raw.decode(encoding))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, errors="replace")
        line = _with_newlines(before).count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise InputError(f"{path}:{line}: not valid {name} text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise _holds_nul(path, _line_of("\0", text))
    return text


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _holds_nul(path: Path, line: int) -> InputError:
    return InputError(f"{path}:{line}: holds NUL bytes, as UTF-16 with no BOM does. Save the file as UTF-8.")


def _line_of(character: str, text: str) -> int:
    """The first line that holds the character, counted from 1."""
    return text.partition(character)[0].count("\n") + 1


@dataclass(frozen=True)
class YamlFile:
    """A YAML file's data with the line of each value, so that an error about a value can say where it is."""

    path: Path
    data: Any
    lines: dict[KeyPath, int]

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        # YAML refuses the tabs that editors leave at the ends of lines, and a web page's no-break spaces.
        rows = [line.rstrip() for line in read_text(path, MAX_BYTES).split("\n")]
        typed = "\n".join(rows)
        text = typed.replace(_NO_BREAK_SPACE, " ")
        lines: dict[KeyPath, int] = {}
        try:
            _require_within_limits(path, text)
            loader = _Loader(_with_quotations_as_typed(text, typed))
            root = loader.get_single_node()
            if root is None:
                raise InputError(f"{path}: the file is empty.")
            _index_lines(path, root, (), lines)
            return cls(path, loader.construct_document(root), lines)
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(path, rows, error) from None
        except yaml.reader.ReaderError as error:
            line = _line_of(chr(error.character), text)
            raise InputError(f"{path}:{line}: holds the control character U+{error.character:04X}.") from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # from tags and dates
            raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None

    def where(self, keys: KeyPath) -> str:
        """A value's place, as `FILE:LINE: KEYS`. One that the file lacks has the line of its nearest parent."""
        present = tuple(spelled(key) if isinstance(key, str) else key for key in keys)
        while present and present not in self.lines:
            present = present[:-1]
        place = f"{self.path}:{self.lines[present]}"
        return f"{place}: {dotted(keys)}" if keys else place

    def error(self, keys: KeyPath, message: str) -> InputError:
        return InputError(f"{self.where(keys)}: {message}")

    def parse(self, record: "type[R]") -> "R":
        from enginegate.plan.records import parse

        return parse(record, self.data, self.where)


class _Loader(SafeLoader):
    """PyYAML's safe loader, without its octal and base-60 numbers.

    A YAML 1.2 loader would not do instead: it reads the revision 0123456 as 123456, and `yes` as text.
    """

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 reads 0123 as octal and 1:30 as 90. As text, they are read as typed or refused."""
        if ":" in node.value or re.fullmatch(r"[-+]?0[\d_]+", node.value):
            return node.value
        if node.tag.endswith("int"):
            return self.construct_yaml_int(node)
        return self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)


def _with_quotations_as_typed(text: str, typed: str) -> str:
    """`text` is `typed` with plain spaces for no-break ones. Put those back that stood in quotes or a block of text."""
    if text == typed:
        return text
    characters = list(text)
    for token in yaml.scan(text, yaml.SafeLoader):  # this scanner counts characters, whatever libyaml does
        if not isinstance(token, yaml.ScalarToken) or token.plain:
            continue
        start = token.start_mark.index
        if token.style in ("|", ">"):
            start += len(text[start : token.end_mark.index].partition("\n")[0])
        # From the first visible character of each line, since what indents it is no part of the text.
        for line in re.compile(r"\S.*").finditer(text, start, token.end_mark.index):
            characters[line.start() : line.end()] = typed[line.start() : line.end()]
    return "".join(characters)


def _syntax_error(path: Path, rows: list[str], error: yaml.MarkedYAMLError) -> InputError:
    line = min(error.problem_mark.line + 1, len(rows)) if error.problem_mark else 1
    message = f"{path}:{line}: not valid YAML: {error.problem}."
    if "\t" in rows[line - 1]:
        message += " Use spaces, not tabs."
    if "nesting" in str(error.problem):
        message += f" The limit is {MAX_DEPTH} levels."
    return InputError(message)


@dataclass
class _Size:
    """How large a value is with its aliases expanded."""

    nodes: int = 1
    characters: int = 0
    depth: int = 0


@dataclass
class _OpenCollection:
    """A list or mapping whose end the parser has not reached, with the document's totals at its start."""

    anchor: str | None = None
    nodes_before: int = 0
    characters_before: int = 0
    deepest_item: int = 0


def _require_within_limits(path: Path, text: str) -> None:
    """Measure the document with its aliases expanded, before anything is built from it."""
    total = _Size()
    opened = [_OpenCollection()]  # the first stands for the document
    anchors: dict[str | None, _Size] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(_OpenCollection(event.anchor, total.nodes, total.characters))
            # Until it ends, an alias to it is endless.
            anchors[event.anchor] = _Size(nodes=MAX_NODES)
            size = _Size()
            total.nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            ended = opened.pop()
            size = _Size(
                nodes=total.nodes - ended.nodes_before,
                characters=total.characters - ended.characters_before,
                depth=ended.deepest_item + 1,
            )
            anchors[ended.anchor] = size
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                size = _Size(characters=len(event.value))
                anchors[event.anchor] = size
            else:
                size = anchors.get(event.anchor, _Size())
            total.nodes += size.nodes
            total.characters += size.characters
        else:
            continue
        opened[-1].deepest_item = max(opened[-1].deepest_item, size.depth)
        for found, limit, unit in (
            (total.nodes, MAX_NODES, "keys and values"),
            (total.characters, MAX_CHARACTERS, "characters"),
            (len(opened) - 1 + size.depth, MAX_DEPTH, "levels"),
        ):
            if found > limit:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise InputError(f"{path}:{line}: expands past the limit of {limit:,} {unit}.")


def _index_lines(path: Path, node: yaml.Node, keys: KeyPath, lines: dict[KeyPath, int]) -> None:
    """Note each value's line, and refuse duplicate keys, including those that differ only in spelling."""
    lines.setdefault(keys, node.start_mark.line + 1)
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            _index_lines(path, item, (*keys, position), lines)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{path}:{line}: a key must be a plain name. Put text with braces in quotes.")
            # Environment variables are the only names in which letter case counts.
            name = key.value if keys[-1:] == ("env",) else spelled(key.value)
            if name in seen:
                raise InputError(f"{path}:{line}: duplicate key '{key.value}' (first on line {seen[name]}).")
            seen[name] = line
            value_keys = (*keys, spelled(key.value))
            lines[value_keys] = line
            _index_lines(path, value, value_keys, lines)
