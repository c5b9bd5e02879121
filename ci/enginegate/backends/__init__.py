"""The backends, as the controller knows them. Their code is imported only in workers."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

from enginegate.backends.torch import support as torch_support
from enginegate.errors import InputError, SetupError, unknown
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape


@dataclass(frozen=True, kw_only=True)
class BackendSpec:
    name: str
    entry: str
    """`module:class` of the Backend."""
    arguments: tuple[object, ...] = ()
    runs_on_cpu: bool
    unsupported: Callable[[Shape, Settings], str | None]
    """Why this backend leaves a case out."""
    packages: Callable[[Settings], tuple[str, ...]]
    """What a build needs installed. Their versions are part of its key in the store."""
    build_inputs: Callable[[Settings], dict[str, object]]
    """The settings that change what is built."""
    build_code: tuple[str, ...]
    """The modules whose source changes what is built."""


TORCH = BackendSpec(
    name="torch",
    entry="enginegate.backends.torch.backend:TorchBackend",
    runs_on_cpu=True,
    unsupported=torch_support.unsupported,
    packages=torch_support.packages,
    build_inputs=torch_support.build_inputs,
    build_code=("enginegate.backends.torch.build", "enginegate.modeling.loading"),
)
BACKENDS = {"torch": TORCH}
_RESERVED = ("trtllm", "tensorrt", "openai")


def choose_backend(name: str | None) -> BackendSpec:
    if name is None:
        # A team that installed TensorRT-LLM would take a pass on another engine for a pass on theirs.
        if importlib.util.find_spec("tensorrt_llm"):
            raise SetupError(
                "TensorRT-LLM is installed, but this release has no trtllm backend to test it with. "
                "Pass --backend torch to run the torch backend instead."
            )
        return TORCH
    if name in _RESERVED:
        raise SetupError(f"this release has no {name} backend. Available: {', '.join(BACKENDS)}.")
    if name not in BACKENDS:
        raise InputError(unknown("backend", name, BACKENDS))
    return BACKENDS[name]
