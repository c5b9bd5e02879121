"""Reading text files as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from enginegate.errors import InputError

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
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB.")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(f"{path}:{line}: not valid UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, as UTF-16 with no BOM does. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
