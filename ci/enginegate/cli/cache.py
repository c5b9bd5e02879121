"""`enginegate cache`"""

import re
import time
from argparse import Namespace

from rich.filesize import decimal

from enginegate.artifacts.store import Store
from enginegate.errors import ExitCode, InputError
from enginegate.report.terminal import Terminal
from enginegate.tools.cache import ListedEntry, find_damage, list_entries, prune

_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}
"""Of 1000 or 1024, for each prefix of a unit."""


def main(arguments: Namespace) -> ExitCode:
    store = Store()
    with store.explaining():
        if arguments.action == "prune":
            return _prune(store, _bytes(arguments.max_size))
        if arguments.action == "verify":
            return _verify(store)
        return _list(store)


def _list(store: Store) -> ExitCode:
    entries = list(list_entries(store))
    if entries:
        Terminal().table(("entry", "model", "size", "last used"), [_row(entry) for entry in entries])
    total = sum(entry.size for entry in entries)
    print(f"{_entries(len(entries))}, {decimal(total)}, in {store.root}")
    return ExitCode.PASSED


def _row(entry: ListedEntry) -> tuple[str, ...]:
    label = "(damaged)" if entry.label is None else entry.label
    used = "in use" if entry.last_used is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return entry.name, label, decimal(entry.size), used


def _verify(store: Store) -> ExitCode:
    entries = store.entries()
    damaged = 0
    for entry in entries:
        if damage := find_damage(store, entry):
            print(f"damaged: {entry.name}: {damage}")
            damaged += 1
    outcome = f"{damaged} damaged. A run that needs one builds it again." if damaged else "none damaged."
    print(f"{_entries(len(entries))} read in {store.root}; {outcome}")
    return ExitCode.FAILED if damaged else ExitCode.PASSED


def _prune(store: Store, limit: int) -> ExitCode:
    done = prune(store, limit)
    print(
        f"removed {_entries(done.removed)} and freed {decimal(done.freed)}; {decimal(done.left)} left in {store.root}"
    )
    if done.left > limit:
        print(f"That is more than {decimal(limit)}, because live runs are using it.")
    return ExitCode.PASSED


def _bytes(text: str) -> int:
    if text.strip() == "0":
        return 0
    # A bare number is refused: whoever means 50 GB by `50` would lose the whole store.
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:b|([kmgt])(i?)b?)", text.strip().lower())
    if not found:
        raise InputError(f"--max-size {text}: expected a size with its unit, such as 50GB, 1.5TiB or 0.")
    number, prefix, binary = found.groups()
    base = 1024 if binary else 1000
    return int(float(number) * base ** _POWERS[prefix])


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
