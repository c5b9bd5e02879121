"""A machine that is described and not present, for planning on a laptop."""

import re

from enginegate.errors import InputError, unknown
from enginegate.plan.machine import Gpu, Machine

# Compute capability, and memory in GiB as NVIDIA names it.
_GPUS = {
    "a10": (86, 24),
    "a100": (80, 80),
    "l4": (89, 24),
    "l40s": (89, 48),
    "h20": (90, 96),
    "h100": (90, 80),
    "h200": (90, 141),
    "b200": (100, 180),
    "b300": (103, 288),
}
_FORM = re.compile(r"(?:([1-9]\d{0,2})\s*x?\s*)?([a-z]+\d+[a-z]?)s?(?:\s*[:-]\s*(\d{1,4})\s*gi?b)?")
_RECENT_CUDA = (13, 0)


def described_machine(text: str) -> Machine:
    """Such as `8xH100`, `2xA100:40GB`, `4xsm120:96GB` or `cpu`."""
    if text.strip().lower() == "cpu":
        return Machine(described=True)
    if not (found := _FORM.fullmatch(text.strip().lower())):
        raise InputError(f"--machine {text}: expected a count and a GPU, such as 8xH100 or 2xsm89:48GB, or cpu.")
    count, name, memory = found.groups()
    name = name if name in _GPUS else name.removesuffix("s")
    if re.fullmatch(r"sm\d+", name) and memory:
        sm = int(name[2:])
    elif name in _GPUS:
        sm, memory = _GPUS[name][0], memory or _GPUS[name][1]
    else:
        raise InputError(f"--machine: {unknown('GPU', name, _GPUS)} Give any other as smNN:MEMORY, such as sm120:96GB.")
    gpus = tuple(Gpu(f"GPU-{n}", name.upper(), int(memory) * 2**30 / 1e9, sm) for n in range(int(count or 1)))
    return Machine(gpus, "described", _RECENT_CUDA, described=True)
