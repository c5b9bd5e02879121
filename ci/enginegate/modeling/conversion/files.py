"""Names the files and keys behind a difference in behaviour. Nothing here decides whether a copy passes."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import MORE_TEMPLATES, read_json
from enginegate.modeling.conversion.differences import from_where_they_part, shortened
from enginegate.modeling.conversion.reader import TOKENIZER_FILE, Reader

ENCODING_PARTS = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor", "truncation")
DECODING_PARTS = ("added_tokens", "model", "decoder")
"""The parts of tokenizer.json that each direction uses."""
_CONFIG = "tokenizer_config.json"
_TOKEN_MAP = "special_tokens_map.json"
_TEMPLATE = "chat_template.jinja"
_VOCABULARY_FILES = ("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken", "token*.py")
_NO_BEARING_ON_TOKENS = ("chat_template", "model_max_length", "padding_side", "backend", "is_local", "local_files_only")
_PLACES_SHOWN = 4
_VALUE_SHOWN = 90


def tokenizer_places(copy: Reader, reference: Reader, parts: Sequence[str], as_loaded: bool = True) -> list[str]:
    """Where two tokenizers' files differ. With `as_loaded`, what transformers reads alike is left out."""
    if copy.as_written and reference.as_written:
        written = [json.loads(side.steps.to_str()) for side in (copy.as_written, reference.as_written)]
        files = [_tokenizer_file(side.folder) for side in (copy, reference)]
        parts = [part for part in parts if files[0].get(part) != files[1].get(part)]
        if as_loaded:
            loaded = [json.loads(str(side.steps)) for side in (copy, reference)]
            parts = [part for part in parts if loaded[0][part] != loaded[1][part]]
        # The library's own spelling leaves out what a file merely writes otherwise.
        own, theirs = ({part: side[part] for part in parts} for side in written)
        if places := [f"{TOKENIZER_FILE}, {place}" for place in _differing(own, theirs)]:
            return _first_few(places)
    places = []
    for name in (_CONFIG, _TOKEN_MAP):
        places += _json_places(copy.folder, reference.folder, name, skipped=_NO_BEARING_ON_TOKENS)
    return _first_few([*places, *_file_places(copy.folder, reference.folder, (TOKENIZER_FILE, *_VOCABULARY_FILES))])


def template_places(copy: Reader, reference: Reader) -> list[str]:
    """Where two chat templates differ, or else the special tokens that they print."""
    if copy.tokenizer.chat_template == reference.tokenizer.chat_template:
        tokens = _differing(copy.tokenizer.special_tokens_map, reference.tokenizer.special_tokens_map)
        return _first_few([f"{token_file(copy.folder)}, {place}" for place in tokens])
    if not copy.templates:
        return [f"{_template_file(reference.folder)}: only the reference has it"]
    if not reference.templates:
        return [f"{_template_file(copy.folder)}: only the copy has it"]
    own, theirs = _template_file(copy.folder), _template_file(reference.folder)
    return [own if own == theirs else f"{own} (the reference's template is in {theirs})"]


def changed_setting(copy: Reader, reference: Reader, key: str) -> Any:
    """The value of a key in the copy's tokenizer_config.json, unless the reference's has the same."""
    own, theirs = (_read_if_there(side.folder / _CONFIG).get(key) for side in (copy, reference))
    return own if own != theirs else None


def token_file(folder: Path) -> str:
    """The file or files that name a tokenizer's special tokens."""
    return f"{_CONFIG} or {_TOKEN_MAP}" if (folder / _TOKEN_MAP).is_file() else _CONFIG


def rewritten(copy: Path, reference: Path) -> list[str]:
    """The tokenizer's files that are not the same, byte for byte, in both folders."""
    return _differing_files(copy, reference, (TOKENIZER_FILE, _CONFIG, _TOKEN_MAP, *_VOCABULARY_FILES))


def _tokenizer_file(folder: Path) -> dict[str, Any]:
    """It may be larger than `read_json` allows, and has been loaded already."""
    return dict(json.loads((folder / TOKENIZER_FILE).read_bytes()))


def _template_file(folder: Path) -> str:
    if not (folder / _TEMPLATE).is_file():
        return f"{_CONFIG}, key chat_template"
    return f"{_TEMPLATE} or {MORE_TEMPLATES}/" if (folder / MORE_TEMPLATES).is_dir() else _TEMPLATE


def _read_if_there(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _json_places(copy: Path, reference: Path, name: str, skipped: Sequence[str]) -> list[str]:
    sides = []
    for folder in (copy, reference):
        content = _read_if_there(folder / name)
        sides.append({key: value for key, value in content.items() if key not in skipped})
    own, theirs = sides
    return [f"{name}, {place}" for place in _differing(own, theirs)]


def _file_places(copy: Path, reference: Path, patterns: Iterable[str]) -> Iterator[str]:
    for name in _differing_files(copy, reference, patterns):
        if not (copy / name).is_file():
            yield f"{name}: only the reference has it"
        elif not (reference / name).is_file():
            yield f"{name}: only the copy has it"
        else:
            yield name


def _differing_files(copy: Path, reference: Path, patterns: Iterable[str]) -> list[str]:
    def content(file: Path) -> bytes | None:
        return file.read_bytes() if file.is_file() else None

    names = [file.name for pattern in patterns for folder in (copy, reference) for file in sorted(folder.glob(pattern))]
    return [name for name in dict.fromkeys(names) if content(copy / name) != content(reference / name)]


def _differing(own: Any, theirs: Any, path: str = "") -> Iterator[str]:
    """Each innermost key at which the copy's JSON differs from the reference's, with both values."""
    if own == theirs:
        return
    if isinstance(own, Mapping) and isinstance(theirs, Mapping) and _same_type(own, theirs, path):
        for key in {**theirs, **own}:
            if own.get(key) != theirs.get(key):
                step = f".{key}" if key.isidentifier() else f"[{key!r}]"
                yield from _differing(own.get(key), theirs.get(key), path + step)
    elif isinstance(own, list) and isinstance(theirs, list):
        yield from _differing_items(own, theirs, path)
    else:
        if isinstance(own, str) and isinstance(theirs, str):
            own, theirs = from_where_they_part(own, theirs, _VALUE_SHOWN // 2)
        yield f"key {path.lstrip('.')}: {_value(theirs)} in the reference, {_value(own)} in the copy"


def _same_type(own: Mapping[str, Any], theirs: Mapping[str, Any], path: str) -> bool:
    """Two steps of different types have no keys in common. In a vocabulary, "type" is just a token."""
    return path.endswith("vocab") or own.get("type") == theirs.get("type")


def _differing_items(own: list[Any], theirs: list[Any], path: str) -> Iterator[str]:
    if len(own) == len(theirs):
        for index, (own_item, their_item) in enumerate(zip(own, theirs, strict=True)):
            yield from _differing(own_item, their_item, f"{path}[{index}]")
        return
    for owner, items, others in (("the reference", theirs, own), ("the copy", own, theirs)):
        shared = set(map(repr, others))
        if alone := [item for item in items if repr(item) not in shared]:
            more = f" and {len(alone) - 1:,} more" if len(alone) > 1 else ""
            yield f"key {path.lstrip('.')}: only {owner} has {_value(alone[0])}{more}"


def _value(value: Any) -> str:
    return "not set" if value is None else shortened(json.dumps(value, ensure_ascii=False), _VALUE_SHOWN)


def _first_few(places: list[str]) -> list[str]:
    if len(places) <= _PLACES_SHOWN:
        return places
    return [*places[:_PLACES_SHOWN], f"{len(places) - _PLACES_SHOWN:,} more places"]
