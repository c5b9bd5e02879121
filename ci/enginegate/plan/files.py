"""Reads the text and YAML files that users write. An error names the file, the line and the key."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from enginegate.errors import InputError
from enginegate.plan.records import KeyPath, R, dotted, parse, spelled

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text with `\\n` line ends, from UTF-8 or from any Unicode encoding that has a BOM."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # 0 for a pipe
            raw = file.read(max_bytes + 1) if size <= max_bytes else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if max(size, len(raw)) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB.")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}:{line}: not valid {encoding.removesuffix('-sig').upper()} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise InputError(f"{path}:{line}: holds NUL bytes, as UTF-16 with no BOM does. Save the file as UTF-8.")
    # Files that were joined with `cat` have a BOM at the start of a later line.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").rstrip("\x1a")


if TYPE_CHECKING or yaml.__with_libyaml__:
    from yaml import CSafeLoader as SafeLoader
else:
    from yaml import SafeLoader

MAX_BYTES = 2**20
MAX_NODES = 50_000
MAX_DEPTH = 20
MAX_CHARACTERS = 2**22


class _Loader(SafeLoader):
    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 reads 0123 as octal and 1:30 as 90. As text, they are read as typed or refused."""
        if ":" in node.value or re.fullmatch(r"[-+]?0[\d_]+", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)


@dataclass(frozen=True)
class YamlFile:
    path: Path
    data: Any
    lines: dict[KeyPath, int]

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        # YAML refuses the tabs that editors leave at the ends of lines, and a web page's no-break spaces.
        rows = [line.rstrip().replace("\xa0", " ") for line in read_text(path, MAX_BYTES).split("\n")]
        text = "\n".join(rows)
        lines: dict[KeyPath, int] = {}
        try:
            _bound(path, text)
            loader = _Loader(text)
            root = loader.get_single_node()
            if root is None:
                raise InputError(f"{path}: the file is empty.")
            _index(path, root, (), lines)
            return cls(path, loader.construct_document(root), lines)
        except yaml.MarkedYAMLError as error:
            line = min(error.problem_mark.line + 1, len(rows)) if error.problem_mark else 1
            hint = " Use spaces, not tabs." if "\t" in rows[line - 1] else ""
            hint += f" The limit is {MAX_DEPTH} levels." * ("nesting" in str(error.problem))
            raise InputError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from None
        except yaml.reader.ReaderError as error:
            line = text.partition(chr(error.character))[0].count("\n") + 1
            raise InputError(f"{path}:{line}: holds the control character U+{error.character:04X}.") from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # from tags and dates
            raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None

    def where(self, keys: KeyPath) -> str:
        folded = tuple(spelled(key) if isinstance(key, str) else key for key in keys)
        line = next(self.lines[folded[:n]] for n in range(len(keys), -1, -1) if folded[:n] in self.lines)
        return f"{self.path}:{line}" + (f": {dotted(keys)}" if keys else "")

    def error(self, keys: KeyPath, message: str) -> InputError:
        return InputError(f"{self.where(keys)}: {message}")

    def parse(self, record: type[R]) -> R:
        return parse(record, self.data, self.where)


@dataclass
class _Size:
    anchor: str | None = None
    nodes: int = 1
    characters: int = 0
    depth: int = 0


def _bound(path: Path, text: str) -> None:
    """Measure the document with its aliases expanded, before anything is built from it."""
    total, opened = _Size(), [_Size()]
    anchors: dict[str | None, _Size] = {}
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionEndEvent):
            size = opened.pop()
            size.nodes, size.characters = total.nodes - size.nodes, total.characters - size.characters
            size.depth += 1
            anchors[size.anchor] = size
        elif isinstance(event, yaml.CollectionStartEvent):
            # Until it ends, it holds the totals at its start, and an alias to it is endless.
            opened.append(_Size(event.anchor, total.nodes, total.characters))
            anchors[event.anchor] = _Size(nodes=MAX_NODES)
            total.nodes, size = total.nodes + 1, _Size()
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = _Size(characters=len(event.value))
            size = anchors.get(event.anchor, _Size())
            total.nodes, total.characters = total.nodes + size.nodes, total.characters + size.characters
        else:
            continue
        opened[-1].depth = max(opened[-1].depth, size.depth)
        for found, limit, unit in (
            (total.nodes, MAX_NODES, "keys and values"),
            (total.characters, MAX_CHARACTERS, "characters"),
            (len(opened) - 1 + size.depth, MAX_DEPTH, "levels"),
        ):
            if found > limit:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise InputError(f"{path}:{line}: expands past the limit of {limit:,} {unit}.")


def _index(path: Path, node: yaml.Node, keys: KeyPath, lines: dict[KeyPath, int]) -> None:
    """Note each value's line, and refuse duplicate keys."""
    lines.setdefault(keys, node.start_mark.line + 1)
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            _index(path, item, (*keys, position), lines)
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
            seen[name] = lines[(*keys, spelled(key.value))] = line
            _index(path, value, (*keys, spelled(key.value)), lines)
