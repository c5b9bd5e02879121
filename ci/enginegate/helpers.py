"""Helpers for suites that test TensorRT networks of their own. See docs/tensorrt.md."""

import difflib
import enum
import functools
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import pytest

from enginegate.errors import InputError

__all__ = ["case_name"]


def case_name(value: object) -> str:
    """For the `ids` of `pytest.mark.parametrize`: `2x16` for a shape, `float16` for a dtype, `int8_True` for a key."""
    if isinstance(value, Mapping):
        return "-".join(f"{case_name(key)}_{case_name(item)}" for key, item in value.items()) or "empty"
    if isinstance(value, list | tuple):
        joint = "x" if all(type(item) is int for item in value) else "-"
        return joint.join(map(case_name, value)) or "empty"
    text = value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", None) or str(value)
    # An address would give the case another name in every run.
    text = type(value).__name__ if " at 0x" in text else text.removeprefix("torch.")
    return re.sub(r"[^\w.+-]+", "_", text).strip("_") or "empty"


def _similar(first: str, second: str, threshold: float = 0.8) -> bool:
    if not 0 <= threshold <= 1:
        raise InputError(f"the threshold is {threshold}. Give a share from 0 to 1.")
    # autojunk would ignore every common letter of a text of 200 characters or more.
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio() >= threshold


def _call(name: str, /, *arguments: Any, **options: Any) -> Any:
    return pkgutil.resolve_name(f"enginegate.backends.tensorrt.networks:{name}")(*arguments, **options)


def _for_worker(request: pytest.FixtureRequest, name: str) -> Callable[..., Any]:
    if not request.node.get_closest_marker("in_worker"):
        raise InputError(f"{name} needs torch and TensorRT, so mark this test with @pytest.mark.in_worker.")
    return functools.partial(_call, name)


class HelperFixtures:
    """The pytest plugin that supplies `build_engine`, `run_engine` and `similar`."""

    @pytest.fixture
    def build_engine(self, request: pytest.FixtureRequest) -> Callable[..., Any]:
        """Builds an ONNX file, or the network that a function defines, into a TensorRT engine."""
        return _for_worker(request, "build_engine")

    @pytest.fixture
    def run_engine(self, request: pytest.FixtureRequest) -> Callable[..., Any]:
        """Runs what `build_engine` returned on torch tensors. With no GPU that can, the test is skipped there."""
        return _for_worker(request, "run_engine")

    @pytest.fixture
    def similar(self) -> Callable[..., bool]:
        """Whether two texts have at least `threshold` of their characters in common, in order."""
        return _similar
