"""How the keys of users' files are spelled and shown."""

KeyPath = tuple[str | int, ...]
"""The keys and list positions that lead from the top of a file to one of its values."""


def spelled(name: object) -> str:
    """The one spelling of a key or keyword, which users may write in any letter case and with `-` for `_`."""
    return str(name).strip().lower().replace("-", "_")


def dotted(path: KeyPath) -> str:
    """A key path as messages show it, such as `smoke[0].model`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
