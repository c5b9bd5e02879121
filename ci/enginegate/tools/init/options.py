"""What `enginegate init` is asked to write."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from enginegate.backends import BackendSpec, choose_backend
from enginegate.errors import InputError
from enginegate.plan.records import parse
from enginegate.plan.server import Server
from enginegate.run.options import flag

_USUAL_BACKENDS = ("torch", "trtllm")
"""Those for which cases are written when none is named. A plain run takes one of the two."""
_PLATFORMS = {"both": ("gitlab", "github"), "gitlab": ("gitlab",), "github": ("github",), "none": ()}


@dataclass(frozen=True, kw_only=True)
class InitOptions:
    """Each field is the argument of that name, and docs/init.md describes them."""

    folder: Path
    model: str
    trust_remote_code: bool = False
    backend: str | None = None
    url: str | None = None
    served_model: str | None = None
    dtype: str | None = None
    machine: str | None = None
    suites: Sequence[str] = ()
    ci: str = "both"

    @property
    def root(self) -> Path:
        return self.folder.expanduser()

    @property
    def platforms(self) -> tuple[str, ...]:
        return _PLATFORMS[self.ci]

    def only_backend(self) -> BackendSpec | None:
        """The one backend that the repository is for, if the user chose one. A URL can mean no other than openai."""
        if self.backend is None and self.url is None:
            return None
        return choose_backend(self.backend or "openai")

    def backends(self) -> list[BackendSpec]:
        """Those for which cases are written."""
        only = self.only_backend()
        return [only] if only else [choose_backend(name) for name in _USUAL_BACKENDS]

    def server(self) -> Server | None:
        """The running server that the suites check, if their backend has one."""
        given = {name: getattr(self, name) for name in ("url", "served_model") if getattr(self, name) is not None}
        backend = self.only_backend()
        if backend is None or not backend.uses_server:
            if given:
                raise InputError(f"{flag(next(iter(given)))} describes a server, so it needs --backend openai.")
            return None
        if self.url is None:
            raise InputError(f"--backend {backend.name} needs the server's --url, such as http://localhost:8000.")
        return parse(Server, given, lambda keys: flag(str(keys[0])) if keys else "--url")
