"""Keeps the environment's credentials out of reports, the terminal and logs."""

import base64
import contextlib
import functools
import itertools
import json
import mmap
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus, unquote

from enginegate.report.fragments import SHORTEST, Fragments

T = TypeVar("T")

MASK = "[redacted]"
MIN_LENGTH = 6
"""A shorter value would match ordinary words and numbers."""
_MIN_PART = 16
"""The least length at which one line of a secret, or the user in a URL, counts as a secret by itself."""
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)_?KEYS?)\d*(_|$)"
    r"|(^|_)(PASS|PAT|JWT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK)(_|$)|_(KEY|PWD)$"
)
_ABOUT_A_SECRET = re.compile(r"_(PATH|FILE|DIR|SOCK|NAME|TYPE|USER|USERNAME|ID|IDS|LIMIT|ENABLED)$")
"""The endings of variables that describe a secret and do not hold one."""
_MAY_BE_A_NAME = re.compile(r"(?i)(?<!api)(?<!access)(?<!private)(?<!secret)_key$")
"""Such as CACHE_KEY, whose words a case's id may share."""
_PATH = re.compile(r"/[a-z]+/[\w./-]*")
_URL_LOGIN = re.compile(r"://([^\s/@\"<>]{1,2000})@")
_URL_PASSWORD = r"://[^\s/@:\"<>]{0,200}:([^\s/@\"<>]{1,2000})@"
_URL_QUERY = re.compile(r"(?i)[?&][\w-]*(?:token|key|secret|password|signature|sig)=([^&\s]+)")


class Secrets:
    """The credentials of one environment, in the spellings that programs print, whole or in part."""

    def __init__(self, environment: frozenset[tuple[str, str]]) -> None:
        spellings: set[str] = set()
        parts: set[str] = set()
        doubtful_parts: set[str] = set()
        for name, value in environment:
            own_parts = doubtful_parts if _MAY_BE_A_NAME.search(name) else parts
            for secret in _secrets_in(name, value):
                if len(secret) >= MIN_LENGTH:
                    spellings |= _spellings(secret)
                    own_parts.update(text for core in _cores(secret) for text in _spellings_of_parts(core))
        self._fragments = Fragments(map(_as_bytes, parts), map(_as_bytes, doubtful_parts))
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._in_json = {json.dumps(text, ensure_ascii=False)[1:-1] for text in self._spellings}

    @staticmethod
    def here() -> "Secrets":
        """Those of this process's environment."""
        return _secrets_of(frozenset(os.environ.items()))

    def hide(self, value: Any) -> Any:
        """A text, or lists and dicts of them, with each secret masked."""
        if isinstance(value, str):
            for spelling in self._spellings:
                value = value.replace(spelling, MASK)
            if "@" in value:
                value = re.sub(_URL_PASSWORD, _without_password, value)
            return self._without_fragments(value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value

    def may_be_in(self, dumped: str) -> bool:
        """Whether a record's JSON may hold a secret. Searching that is far quicker than walking the record."""
        if "@" in dumped or any(spelling in dumped for spelling in self._in_json):
            return True
        return bool(self._fragments and self._fragments.spans(_as_bytes(dumped)))

    def overwrite(self, log: Path) -> None:
        """Mask the secrets in a log with asterisks.

        That is done in place and at the same length, so a log of any size will do, and its writer may go on appending.
        """
        with log.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            patterns = [b"(%s)" % re.escape(os.fsencode(text)) for text in self._spellings]
            for pattern in (*patterns, _URL_PASSWORD.encode()):
                spans = [found.span(1) for found in re.finditer(pattern, data)]
                for start, end in spans:
                    data[start:end] = b"*" * (end - start)
            with memoryview(data) as view:
                spans = self._fragments.spans(view) if self._fragments else []
            for start, end in spans:
                data[start:end] = re.sub(rb"\S", b"*", data[start:end])

    def _without_fragments(self, text: str) -> str:
        if not self._fragments or len(text) < SHORTEST:
            return text
        data = _as_bytes(text)
        spans = self._fragments.spans(data)
        if not spans:
            return text
        edges = [0, *itertools.chain.from_iterable(spans), len(data)]
        kept = [data[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        return MASK.encode().join(kept).decode(errors="replace")


_secrets_of = functools.lru_cache(maxsize=1)(Secrets)


def redact(value: T) -> T:
    """Mask the secrets in a text, or in lists and dicts of them.

    Call it before shortening a text, or a few characters of a secret could remain.
    """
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
    """Redact the logs under `out` when the block ends.

    Workers write their own logs, so enter this before any starts and leave it after the last has ended.
    """
    try:
        yield
    finally:
        redact_logs(out)


def _secrets_in(name: str, value: str) -> Iterator[str]:
    """The secrets that one environment variable may hold."""
    name = re.sub(r"\W", "_", name.upper())
    value = value.strip()
    if _SECRET_NAME.search(name) and not _ABOUT_A_SECRET.search(name):
        yield value
        yield re.sub(r"(?i)^(bearer|basic|token) +", "", value)
        # A key file may be printed in part, and a JSON login one field at a time.
        yield from (line.strip() for line in value.splitlines() if len(line.strip()) >= _MIN_PART)
        yield from re.findall(r'(?i)"\w*(?:auth|token|secret|password|key)"\s*:\s*"([^"]+)"', value)
    for login in _URL_LOGIN.findall(value):
        yield from _secrets_in_login(login)
    if "://" in value:
        yield from _URL_QUERY.findall(value)


def _secrets_in_login(login: str) -> Iterator[str]:
    """`login` is what stands before the @ of a URL."""
    user, colon, password = login.partition(":")
    if colon:
        yield password
        yield unquote(password)
        yield _base64(unquote(login))
    looks_like_a_token = len(user) >= _MIN_PART and not user.isalpha()
    if looks_like_a_token and len(password) < len(user):
        yield user  # a token in the user's place


def _spellings(value: str) -> set[str]:
    """A value as it is, escaped for JSON, Python, a shell or a URL, and in base64."""
    in_json = json.dumps(value)[1:-1]
    in_python = repr(value)[1:-1]
    in_shell = shlex.quote(f" {value}")[2:-1]  # the space makes it quote any value
    raw = os.fsencode(value)
    in_urls = (quote(raw), quote(raw, safe=""), quote_plus(raw))
    return {value, in_json, in_python, in_shell, *in_urls, _base64(value)}


def _cores(secret: str) -> list[str]:
    """What of a secret may not show even in part. A URL, a path or a JSON login also has much that is common text."""
    if "://" not in secret and not secret.startswith(("{", "[", "~/", "./")) and not _PATH.fullmatch(secret):
        return [secret]
    return [piece for piece in re.findall(r"[\w+=-]{12,}", secret) if not re.fullmatch(r"[a-z_-]+|[A-Z_-]+", piece)]


def _spellings_of_parts(value: str) -> set[str]:
    """Inside a longer text in base64, a value has one of three spellings, by where it starts."""
    return {*_spellings(value), _base64(value[1:]), _base64(value[2:])}


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _base64(text: str) -> str:
    return base64.b64encode(os.fsencode(text)).decode()


def _without_password(found: re.Match[str]) -> str:
    before_password = found.string[found.start() : found.start(1)]
    return f"{before_password}{MASK}@"
