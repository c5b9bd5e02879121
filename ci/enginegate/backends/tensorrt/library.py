"""Imports TensorRT or TensorRT-RTX, and turns its failures into errors."""

import functools
import importlib
import sys
from typing import Any

import torch

from enginegate.backends.tensorrt.spec import INSTALL, Library, choose_library
from enginegate.errors import CheckFailed, SetupError
from enginegate.plan.clipping import clipped

_QUOTED_CHARACTERS = 2000
"""The most of TensorRT's logged errors that a failure repeats."""


class Tensorrt:
    """The imported TensorRT, with a logger that keeps its errors: a call that fails only returns None or False."""

    def __init__(self, module: Any) -> None:
        self.api = module
        self.name = f"{module.__name__} {module.__version__}"
        self._errors: list[str] = []
        errors = self._errors

        class Logger(module.ILogger):  # type: ignore[misc]
            """Prints warnings and errors, and keeps the errors. A lower severity is a graver one."""

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(module.ILogger.WARNING):
                    print(f"TensorRT: {message}", file=sys.stderr)
                if int(severity) <= int(module.ILogger.ERROR):
                    errors.append(message)

        # TensorRT keeps the first logger that it is given for the life of the process.
        self.logger = Logger()

    @property
    def builds_ahead(self) -> bool:
        """Whether this is TensorRT-RTX, which builds for a list of GPUs and compiles kernels when an engine loads."""
        return hasattr(self.api.IBuilderConfig, "set_compute_capability")

    @property
    def runs_here(self) -> bool:
        """Whether this process has a GPU on which the library can run engines."""
        if not torch.cuda.is_available():
            return False
        major, minor = torch.cuda.get_device_capability()
        return not self.builds_ahead or hasattr(self.api.ComputeCapability, f"SM{major}{minor}")

    def forget_errors(self) -> None:
        self._errors.clear()

    def require(self, result: Any, action: str) -> Any:
        """Return the result of a call to TensorRT, or raise with the errors that it logged if the call failed."""
        if result is None or result is False:
            distinct = dict.fromkeys(self._errors)
            said = clipped(" ".join(distinct), _QUOTED_CHARACTERS) or "It logged no error."
            raise CheckFailed(f"{self.name} could not {action}. {said}")
        return result


def load_tensorrt(on_gpu: bool) -> Tensorrt:
    return _import(choose_library(on_gpu))


@functools.cache
def _import(library: Library) -> Tensorrt:
    try:
        module = importlib.import_module(library)
    except (ImportError, OSError) as error:
        raise SetupError(f"{library} is installed but fails to import: {error}. {INSTALL}") from None
    if not hasattr(module.IExecutionContext, "set_device_memory"):
        raise SetupError(f"{library} {module.__version__} is too old. Install 10.1 or later.")
    return Tensorrt(module)
