"""YAML files whose errors name the file, the line and the key."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from enginegate.errors import InputError
from enginegate.plan.records import KeyPath, R, dotted, parse
from enginegate.plan.textfile import read_text

MAX_BYTES = 2**20
MAX_NODES = 100_000
MAX_DEPTH = 20


@dataclass(frozen=True)
class YamlFile:
    path: Path
    data: Any
    lines: dict[KeyPath, int]

    @classmethod
    def read(cls, path: Path) -> "YamlFile":
        # YAML refuses the tabs that editors leave at the ends of lines, and a web page's no-break spaces.
        text = "\n".join(line.rstrip().replace("\xa0", " ") for line in read_text(path, MAX_BYTES).split("\n"))
        lines: dict[KeyPath, int] = {}
        try:
            loader = yaml.SafeLoader(text)
            root = loader.get_single_node()
            if root is None:
                raise InputError(f"{path}: the file is empty.")
            _index(path, root, (), lines)
            return cls(path, loader.construct_document(root), lines)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = " Use spaces, not tabs." if "\\t" in str(error.problem) else ""
            raise InputError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from None
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None

    def where(self, keys: KeyPath) -> str:
        folded = tuple(key.lower() if isinstance(key, str) else key for key in keys)
        line = next(self.lines[folded[:n]] for n in range(len(keys), -1, -1) if folded[:n] in self.lines)
        return f"{self.path}:{line}" + (f": {dotted(keys)}" if keys else "")

    def error(self, keys: KeyPath, message: str) -> InputError:
        return InputError(f"{self.where(keys)}: {message}")

    def parse(self, record: type[R]) -> R:
        return parse(record, self.data, self.where)


def _index(path: Path, node: yaml.Node, keys: KeyPath, lines: dict[KeyPath, int]) -> None:
    """Note each value's line. Walking through aliases also bounds how far they expand."""
    lines.setdefault(keys, node.start_mark.line + 1)
    if len(lines) > MAX_NODES or len(keys) > MAX_DEPTH:
        raise InputError(f"{path}: expands past the limit of {MAX_NODES} values or {MAX_DEPTH} levels.")
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            _index(path, item, (*keys, position), lines)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            child, line = (*keys, str(key.value).lower()), key.start_mark.line + 1
            if child in lines:
                raise InputError(f"{path}:{line}: duplicate key '{key.value}' (first on line {lines[child]}).")
            lines[child] = line
            _index(path, value, child, lines)
