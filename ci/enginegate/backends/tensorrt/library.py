"""The imported TensorRT, with a logger that keeps its errors: a call that fails only returns None or False."""

import functools
import importlib
import sys
from typing import Any

import torch

from enginegate.backends.tensorrt.spec import INSTALL, Library, choose_library
from enginegate.errors import CheckFailed, SetupError


class Tensorrt:
    def __init__(self, module: Any) -> None:
        self.api, self.name = module, f"{module.__name__} {module.__version__}"
        self._errors: list[str] = []
        errors = self._errors

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(module.ILogger.WARNING):
                    print(f"TensorRT: {message}", file=sys.stderr)
                if int(severity) <= int(module.ILogger.ERROR):
                    errors.append(message)

        # TensorRT keeps the first logger that it is given for the life of the process.
        self.logger = Logger()

    @property
    def builds_ahead(self) -> bool:
        """TensorRT-RTX, which builds for a list of GPUs and compiles the kernels when an engine loads."""
        return hasattr(self.api.IBuilderConfig, "set_compute_capability")

    @property
    def runs_here(self) -> bool:
        if not torch.cuda.is_available():
            return False
        major, minor = torch.cuda.get_device_capability()
        return not self.builds_ahead or hasattr(self.api.ComputeCapability, f"SM{major}{minor}")

    def forget_errors(self) -> None:
        self._errors.clear()

    def require(self, result: Any, action: str) -> Any:
        if result is None or result is False:
            said = " ".join(dict.fromkeys(self._errors))[:2000] or "It logged no error."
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
