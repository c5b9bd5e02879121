"""Guards for running a suite's own code, which the controller and the workers both do."""

import contextlib
import inspect
import os
import posix
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from enginegate.errors import GateError, InputError

_WAYS_OUT = ("_exit", "execv", "execve")
"""The other `os.exec*` functions call the last two."""


@contextlib.contextmanager
def exits_refused() -> Iterator[list[str]]:
    """Within the block, this process raises where it would have exited at once or become another program.

    Its forks do as usual. Yields a list that gains a message for each try, since a thread's error reaches nobody.
    """
    owner = os.getpid()
    tries: list[str] = []

    def refusing(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
        def refuse(*arguments: Any, **options: Any) -> Any:
            if os.getpid() != owner:
                return real(*arguments, **options)
            tries.append(f"a suite's code called os.{name}, which would have ended enginegate's process.")
            raise GateError(tries[-1])

        return refuse

    with contextlib.ExitStack() as patches:
        for module in (os, posix):
            for name in _WAYS_OUT:
                patches.enter_context(mock.patch.object(module, name, refusing(name, getattr(module, name))))
        yield tries


def require_ran(returned: object) -> None:
    """Raise if the call only made a coroutine or a generator, or if the test returned its outcome."""
    if inspect.iscoroutine(returned):
        returned.close()  # or Python warns of it as well
    if inspect.isawaitable(returned) or inspect.isasyncgen(returned):
        raise InputError("the test is async, so its body never ran. Write a plain `def` that calls asyncio.run.")
    if inspect.isgenerator(returned):
        raise InputError("the test has a `yield`, so its body never ran. Use pytest.mark.parametrize or a fixture.")
    if returned is False:
        raise InputError("the test returned False, which pytest ignores. Write `assert` in place of `return`.")
