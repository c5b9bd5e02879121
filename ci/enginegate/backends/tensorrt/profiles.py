"""Optimization profiles: the sizes that an engine is built for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from enginegate.errors import InputError

Sizes = Sequence[int]
Profile = Mapping[str, tuple[Sizes, Sizes, Sizes]]
"""For each input its minimum, optimal and maximum shape; for a shape tensor, its values."""


@dataclass(frozen=True)
class Plan:
    """A serialized engine, and the profiles that it was built with."""

    data: bytes | memoryview = field(repr=False)
    profiles: Sequence[Profile] = ()


def within(sizes: Sizes, low: Sizes, high: Sizes) -> bool:
    return len(low) == len(sizes) == len(high) and all(a <= b <= c for a, b, c in zip(low, sizes, high, strict=True))


def choose_profile(profiles: Sequence[Profile], sizes: Mapping[str, Sizes]) -> int:
    """The first profile that takes inputs of these sizes."""
    misfits = []
    for index, profile in enumerate(profiles or [{}]):
        outside = [name for name, (low, _, high) in profile.items() if not within(sizes[name], low, high)]
        if not outside:
            return index
        low, _, high = profile[name := outside[0]]
        misfits.append(f"profile {index} takes {name} from {tuple(low)} to {tuple(high)}, not {tuple(sizes[name])}")
    raise InputError(f"the inputs fit no optimization profile: {'; '.join(misfits)}.")
