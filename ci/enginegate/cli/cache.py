"""`enginegate cache`"""

import re
import time
from argparse import Namespace

from rich.filesize import decimal

from enginegate.artifacts.store import Store
from enginegate.errors import ExitCode, InputError
from enginegate.report.terminal import Terminal


def main(arguments: Namespace) -> ExitCode:
    store = Store()
    with store.explaining():
        if arguments.action == "prune":
            return _prune(store, _bytes(arguments.max_size))
        return _verify(store) if arguments.action == "verify" else _list(store)


def _list(store: Store) -> ExitCode:
    rows, total = [], 0
    for entry in reversed(store.entries()):
        manifest, size = entry.manifest(), entry.size()
        with store.claim(entry, unused=True) as idle:
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used())) if idle else "in use"
        rows.append((entry.name, manifest.label if manifest else "(damaged)", decimal(size), used))
        total += size
    if rows:
        Terminal().table(("entry", "model", "size", "last used"), rows)
    print(f"{_entries(len(rows))}, {decimal(total)}, in {store.root}")
    return ExitCode.PASSED


def _verify(store: Store) -> ExitCode:
    entries, damaged = store.entries(), 0
    for entry in entries:
        # No lock, so that hours of reading hold up no run. An entry that went meanwhile is not damaged.
        if (damage := entry.damage(store.digests, reread=True)) and entry.folder.exists():
            print(f"damaged: {entry.name}: {damage}")
            damaged += 1
    outcome = f"{damaged} damaged. A run that needs one builds it again." if damaged else "none damaged."
    print(f"{_entries(len(entries))} read in {store.root}; {outcome}")
    return ExitCode.FAILED if damaged else ExitCode.PASSED


def _prune(store: Store, limit: int) -> ExitCode:
    freed, removed = store.sweep(), 0
    store.digests.forget_old()
    store.verdicts.forget_old(everything=limit == 0)
    sizes = {entry: entry.size() for entry in store.entries()}
    total = sum(sizes.values())
    for entry, size in sizes.items():
        if total <= limit:
            break
        with store.claim(entry, unused=True) as idle:
            if idle:
                if entry.folder.exists():  # or another prune was here first
                    entry.remove()
                    freed, removed = freed + size, removed + 1
                total -= size
    print(f"removed {_entries(removed)} and freed {decimal(freed)}; {decimal(total)} left in {store.root}")
    if total > limit:
        print(f"That is more than {decimal(limit)}, because live runs are using it.")
    return ExitCode.PASSED


def _bytes(text: str) -> int:
    if text.strip() == "0":
        return 0
    # A bare number is refused: whoever means 50 GB by `50` would lose the whole store.
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:b|([kmgt])(i?)b?)", text.strip().lower())
    if not found:
        raise InputError(f"--max-size {text}: expected a size with its unit, such as 50GB, 1.5TiB or 0.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"
