"""Keeps the environment's credentials out of reports, the terminal and logs."""

import base64
import contextlib
import functools
import json
import mmap
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

T = TypeVar("T")

MASK = "[redacted]"
MIN_LENGTH = 6
"""A shorter value would match ordinary words and numbers."""
_MIN_LINE = 16
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)_?KEYS?)\d*(_|$)"
    r"|(^|_)(PASS|PAT|JWT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK)(_|$)|_(KEY|PWD)$"
)
_ABOUT_A_SECRET = re.compile(r"_(PATH|FILE|DIR|SOCK|NAME|TYPE|USER|USERNAME|ID|IDS|LIMIT|ENABLED)$")
_URL_LOGIN = re.compile(r"://([^\s/@\"<>]{1,2000})@")
_URL_PASSWORD = r"://[^\s/@:\"<>]{0,200}:([^\s/@\"<>]{1,2000})@"
_URL_QUERY = re.compile(r"(?i)[?&][\w-]*(?:token|key|secret|password|signature|sig)=([^&\s]+)")


class Secrets:
    """The credentials of one environment, in the spellings that programs print."""

    def __init__(self, environment: frozenset[tuple[str, str]]) -> None:
        values = {value for pair in environment for value in _values(*pair) if len(value) >= MIN_LENGTH}
        self._spellings = sorted({text for value in values for text in _spellings(value)}, key=len, reverse=True)
        self._in_json = {json.dumps(text, ensure_ascii=False)[1:-1] for text in self._spellings}

    @staticmethod
    def here() -> "Secrets":
        return _secrets_of(frozenset(os.environ.items()))

    def hide(self, value: Any) -> Any:
        if isinstance(value, str):
            for spelling in self._spellings:
                value = value.replace(spelling, MASK)
            return re.sub(_URL_PASSWORD, _without_password, value) if "@" in value else value
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def may_be_in(self, dumped: str) -> bool:
        """Searching a record's JSON is far quicker than walking the record."""
        return "@" in dumped or any(spelling in dumped for spelling in self._in_json)

    def overwrite(self, log: Path) -> None:
        """In place and at the same length, so a log of any size will do, and its writer may go on appending."""
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            patterns = [b"(%s)" % re.escape(os.fsencode(text)) for text in self._spellings]
            for pattern in (*patterns, _URL_PASSWORD.encode()):
                for start, end in [found.span(1) for found in re.finditer(pattern, data)]:
                    data[start:end] = b"*" * (end - start)


_secrets_of = functools.lru_cache(maxsize=1)(Secrets)


def redact(value: T) -> T:
    """Take a text, or lists and dicts of them. Call it before shortening a text, or half a secret could remain."""
    hidden: T = Secrets.here().hide(value)
    return hidden


def redact_logs(out: Path) -> None:
    secrets = Secrets.here()
    for log in (out / "logs").rglob("*"):
        if log.is_file() and not log.is_symlink():
            with contextlib.suppress(OSError, ValueError):  # mmap refuses an empty file
                secrets.overwrite(log)


@contextlib.contextmanager
def redacting_logs(out: Path) -> Iterator[None]:
    """Workers write their own logs, so enter this before any starts and leave it after the last has ended."""
    try:
        yield
    finally:
        redact_logs(out)


def _values(name: str, value: str) -> Iterator[str]:
    name, value = re.sub(r"\W", "_", name.upper()), value.strip()
    if _SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name):
        yield value
        yield re.sub(r"(?i)^(bearer|basic|token) +", "", value)
        # A key file may be printed in part, and a JSON login one field at a time.
        yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= _MIN_LINE)
        yield from re.findall(r'(?i)"\w*(?:auth|token|secret|password|key)"\s*:\s*"([^"]+)"', value)
    for login in _URL_LOGIN.findall(value):
        user, colon, password = login.partition(":")
        if colon:
            yield from (password, unquote(password), _base64(unquote(login)))
        if len(user) >= _MIN_LINE and (not colon or len(password) < len(user)) and not user.isalpha():
            yield user  # a token in the user's place
    if "://" in value:
        yield from _URL_QUERY.findall(value)


def _spellings(value: str) -> set[str]:
    raw = os.fsencode(value)
    escaped = {json.dumps(value)[1:-1], repr(value)[1:-1], shlex.quote(f" {value}")[2:-1]}
    return {value, *escaped, quote(raw), quote(raw, safe=""), quote_plus(raw), _base64(value)}


def _base64(text: str) -> str:
    return base64.b64encode(os.fsencode(text)).decode()


def _without_password(found: re.Match[str]) -> str:
    return f"{found[0][: found.start(1) - found.start()]}{MASK}@"
