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
            size = path.stat().st_size  # 0 for a pipe
            raw = file.read(max_bytes + 1) if size <= max_bytes else b""
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if max(size, len(raw)) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB.")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}:{line}: not valid {encoding.removesuffix('-sig').upper()} text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise InputError(f"{path}:{line}: holds NUL bytes, as UTF-16 with no BOM does. Save the file as UTF-8.")
    # Files that were joined with `cat` have a BOM at the start of a later line.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").rstrip("\x1a")
