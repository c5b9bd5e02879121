"""Where a new repository gets enginegate from. Never an index: a package of that name on PyPI would be a stranger's."""

import hashlib
import importlib.metadata
import json
import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from enginegate.errors import InputError

_ASK = "Name its git URL, wheel or folder with --from."
_SCHEMES = re.compile(r"(git\+)?(https?|file)|git\+(ssh|git)")


def installed_origin() -> str:
    """The URL that this install came from, with its commit or hash."""
    try:
        record = importlib.metadata.distribution("enginegate").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        record = None
    if not record:
        raise InputError(f"this install of enginegate does not record where it came from. {_ASK}")
    return recorded_origin(record)


def recorded_origin(direct_url: str) -> str:
    record = json.loads(direct_url)
    url, fragment = _without_credentials(record["url"]), {}
    if source := record.get("vcs_info"):
        url = f"{source['vcs']}+{url}@{source['commit_id']}"
    elif url.startswith("file:"):
        url = _of_path(Path(url2pathname(urlsplit(url).path)))
    elif digest := record.get("archive_info", {}).get("hashes", {}).get("sha256"):
        fragment["sha256"] = digest
    if "subdirectory" in record:
        fragment["subdirectory"] = record["subdirectory"]
    joined = "&".join(f"{name}={value}" for name, value in fragment.items())
    return f"{url}{'&' if '#' in url else '#'}{joined}" if joined else url


def named_origin(given: str) -> str:
    """No message here repeats a URL, which may hold a secret."""
    if ":" not in given or Path(given).exists():
        return _of_path(Path(given).expanduser())
    if not _SCHEMES.fullmatch(given.partition("://")[0]) or not re.fullmatch(r"[^\s\[\]]+", given):
        raise InputError("--from takes a wheel, a folder, or a URL such as git+https://HOST/enginegate.git@COMMIT.")
    if _without_credentials(given) != given.partition("#")[0]:
        raise InputError("--from is committed, so it takes no credentials or query. Leave those to git or .netrc.")
    return given


def is_local(origin: str) -> bool:
    return origin.startswith(("file:", "git+file:"))


def _of_path(path: Path) -> str:
    if path.is_file() and path.name.endswith((".whl", ".tar.gz")):
        return f"{path.resolve().as_uri()}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
    if (path / "ci/enginegate").is_dir():
        return path.resolve().as_uri()
    raise InputError(f"{path} is neither a wheel of enginegate nor a checkout of it. {_ASK}")


def _without_credentials(url: str) -> str:
    """A token may stand as the user or in the query. Only ssh needs its user, and that is no secret."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    user = f"{parts.username}@" if parts.username and parts.scheme.endswith("ssh") else ""
    return f"{parts.scheme}://{user}{host}{parts.path}"
