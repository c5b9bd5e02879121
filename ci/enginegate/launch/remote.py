"""Names the functions that the controller calls in a worker, without importing them.

    if TYPE_CHECKING:
        from enginegate.modeling import loading
    else:
        loading = RemoteModule("enginegate.modeling.loading")

    worker.call(loading.try_device, "cuda", timeout=60)

mypy and editors then see the real function, with its arguments and its result, while the controller stays free of
torch. A module that imports nothing large is simply imported.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RemoteModule:
    """Stands in for a module that only workers can import. Each attribute is the `module:function` of that name."""

    module: str

    def __getattr__(self, function: str) -> str:
        if function.startswith("_"):
            raise AttributeError(function)
        return f"{self.module}:{function}"


def name_of(function: Callable[..., Any] | str) -> str:
    """The `module:function` by which a worker finds a function."""
    if isinstance(function, str):
        return function
    return f"{function.__module__}:{function.__qualname__}"
