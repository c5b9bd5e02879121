"""`enginegate cache`: lists, checks and shrinks the store while runs may be using it."""

from collections.abc import Iterator
from dataclasses import dataclass

from enginegate.artifacts.entry import Entry
from enginegate.artifacts.store import Store


@dataclass(frozen=True)
class ListedEntry:
    """What a listing shows of one entry of the store."""

    name: str
    label: str | None
    """None if its manifest is damaged."""
    size: int
    last_used: float | None
    """In seconds since the epoch. None while a run is using it."""


@dataclass(frozen=True)
class Pruned:
    """What `prune` did: how many entries it removed, and the bytes that it freed and left."""

    removed: int
    freed: int
    left: int


def list_entries(store: Store) -> Iterator[ListedEntry]:
    """The most recently used first."""
    for entry in reversed(store.entries()):
        manifest = entry.manifest()
        size = entry.size()
        with store.claim(entry, unused=True) as idle:
            last_used = entry.last_used() if idle else None
        yield ListedEntry(entry.name, manifest.label if manifest else None, size, last_used)


def find_damage(store: Store, entry: Entry) -> str | None:
    """Read every file of an entry again, and say what is wrong with it, if anything."""
    # No lock, so that hours of reading hold up no run. An entry that went meanwhile is not damaged.
    damage = entry.damage(store.digests, reread=True)
    if damage and entry.folder.exists():
        return damage
    return None


def prune(store: Store, limit: int) -> Pruned:
    """Remove the least recently used entries that no live run holds, until at most `limit` bytes are left."""
    freed = store.sweep()
    store.digests.forget_old()
    store.verdicts.forget_old(everything=limit == 0)
    sizes = {entry: entry.size() for entry in store.entries()}
    left = sum(sizes.values())
    removed = 0
    for entry, size in sizes.items():
        if left <= limit:
            break
        with store.claim(entry, unused=True) as idle:
            if not idle:
                continue
            if entry.folder.exists():  # or another prune was here first
                entry.remove()
                freed += size
                removed += 1
            left -= size
    return Pruned(removed, freed, left)
