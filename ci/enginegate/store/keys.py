"""Keys, and what tells two sets of inputs apart."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_HASH = re.compile(r"[0-9a-f]{32}")
_ABSENT = "absent"


def key_of(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One phrase for each input that differs, such as `versions.torch: "2.11" -> "2.13"`."""
    before, after = dict(_leaves(old)), dict(_leaves(new))
    changes = []
    for name in sorted(before.keys() | after.keys()):
        was, now = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if was != now:
            readable = len(was + now) < 100 and not _HASH.search(was + now)
            changes.append(f"{name}: {was} -> {now}" if readable else f"{name} changed")
    return changes


def _leaves(inputs: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in inputs.items():
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, sort_keys=True)
