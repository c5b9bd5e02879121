"""The backends, as the controller knows them. Their engines are imported only in workers."""

import importlib.util
import pkgutil

from enginegate.backends.spec import BackendSpec
from enginegate.errors import InputError, unknown
from enginegate.plan.schema import BACKENDS

__all__ = ["BackendSpec", "choose_backend"]


def choose_backend(name: str | None) -> BackendSpec:
    """A named backend never falls back to another."""
    name = name or ("trtllm" if importlib.util.find_spec("tensorrt_llm") else "torch")
    if name not in BACKENDS:
        raise InputError(unknown("backend", name, BACKENDS))
    spec: BackendSpec = pkgutil.resolve_name(f"enginegate.backends.{name}.spec:{name.capitalize()}Spec")()
    return spec
