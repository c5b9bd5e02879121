"""The torch backend, altered from outside for as long as one engine lives."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from enginegate.backends.torch.backend import TorchBackend
from enginegate.backends.torch.engine import TorchEngine
from enginegate.contract import Job


class Patches(contextlib.ExitStack):
    """What an alteration is given: the parts of a loaded engine, and ways to change them until it is closed."""

    def __init__(self, engine: TorchEngine, folder: Path) -> None:
        super().__init__()
        self.engine = engine
        self.runner = engine.runner
        self.model = engine.runner.model
        self.folder = folder

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute."""
        self.enter_context(mock.patch.object(owner, name, value))

    def around(self, owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
        """Replace a method with the decorated function, which gets the original as its first argument."""
        original = getattr(owner, name)

        def decorate(function: Callable[..., Any]) -> None:
            @functools.wraps(original)
            def replacement(*arguments: Any, **options: Any) -> Any:
                return function(original, *arguments, **options)

            self.set(owner, name, replacement)

        return decorate

    def modules(self, suffix: str) -> list[Any]:
        """The model's modules whose class name ends so."""
        return [module for module in self.model.modules() if type(module).__name__.endswith(suffix)]


class AlteredBackend(TorchBackend):
    """Hands each engine that it loads to an alteration: a function of `Patches`, named as `module:function`.

    The function gets `arguments` after the patches.
    """

    def __init__(self, alteration: str, *arguments: object) -> None:
        self._alter = pkgutil.resolve_name(alteration)
        self._arguments = arguments

    def load(self, folder: Path, job: Job) -> TorchEngine:
        engine = super().load(folder, job)
        patches = Patches(engine, folder)
        self._alter(patches, *self._arguments)

        @patches.around(engine, "close")
        def _(close: Callable[[], None]) -> None:
            patches.close()
            del patches.runner, patches.model
            close()

        return engine
