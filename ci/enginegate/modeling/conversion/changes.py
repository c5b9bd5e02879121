"""Says in a few words how one tensor differs from the reference's, if by more than its precision."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

_VALUES_AT_ONCE = 2**22
"""Tensors are widened to float32 in blocks of this size."""
_FLOAT32_ERROR = 1e-6
"""What a converter's own arithmetic may change, such as adding 1 to a norm's weights."""
_FLOAT16_LEAST = 2.0**-23
"""Twice the step between the smallest values of float16."""
_FIT = 0.01
"""A factor or an offset describes a change if it leaves no more than this share of the values unexplained."""


@dataclass(frozen=True)
class Change:
    """How one tensor differs."""

    words: str
    """What follows the tensor's name in a sentence."""
    size: float
    """The distance from the reference's tensor, as a share of that tensor's size."""


def change_of(own: torch.Tensor, theirs: torch.Tensor) -> Change | None:
    """None if two tensors of one shape hold the same values, or one holds the other's at a lower precision."""
    if own.numel() == 0 or (own.dtype == theirs.dtype and torch.equal(own, theirs)):
        return None
    is_matrix = own.ndim == 2
    own = _as_matrix(own)
    theirs = _as_matrix(theirs)
    rows, columns = _changed_lines(own, theirs)
    if not rows.any():
        return None
    sums = _Sums.of(own, theirs, rows, columns)
    if sums.not_finite:
        return Change(f"is NaN or infinite in {sums.not_finite:,} of its values", math.inf)
    size = math.sqrt(sums.error / sums.whole) if sums.whole else math.inf
    if own.shape == theirs.T.shape and not _changed_lines(own, theirs.T)[0].any():
        return Change("is the reference's transposed", size)
    places = [_place(rows, "row"), _place(columns, "column")] if is_matrix else [_place(rows, "position")]
    where = " and ".join(filter(None, places))
    return Change(f"{_how(sums)} in {where}" if where else _how(sums), size)


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.atleast_1d(tensor)
    return tensor.reshape(len(tensor), -1)


def _blocks(matrix: torch.Tensor) -> Iterator[torch.Tensor]:
    for block in matrix.split(_rows_at_once(matrix)):
        yield block.float()


def _rows_at_once(matrix: torch.Tensor) -> int:
    return max(1, _VALUES_AT_ONCE // matrix.shape[1])


def _rounding(matrix: torch.Tensor) -> float:
    """The largest share by which rounding may have moved these values. They may have been widened again since."""
    for dtype in (torch.bfloat16, torch.float16):
        if matrix.dtype == dtype or all(_fits(block, dtype) for block in _blocks(matrix)):
            return torch.finfo(dtype).eps / 2
    return 0.0


def _fits(block: torch.Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(block, block.to(dtype).float())


def _changed_lines(own: torch.Tensor, theirs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, and for each column, whether a value in it has changed by more than rounding."""
    own_rounding = _rounding(own)
    their_rounding = _rounding(theirs)
    tolerance = _FLOAT32_ERROR
    if own_rounding != their_rounding:
        tolerance += own_rounding + their_rounding
    rows = []
    columns = torch.zeros(own.shape[1], dtype=torch.bool)
    for block, original in zip(_blocks(own), _blocks(theirs), strict=True):
        changed = ~torch.isclose(block, original, rtol=tolerance, atol=_FLOAT16_LEAST, equal_nan=True)
        rows.append(changed.any(dim=1))
        columns |= changed.any(dim=0)
    return torch.cat(rows), columns


@dataclass
class _Sums:
    """Over the rows and columns that have changed."""

    count: int = 0
    not_finite: int = 0
    """How many values are so only in the copy."""
    own: float = 0.0
    theirs: float = 0.0
    error: float = 0.0
    """These three are sums of squares."""
    along: float = 0.0
    """Of the error times the reference's value."""
    offset: float = 0.0
    """Of the error."""
    whole: float = 0.0
    """Of the squares of all the reference's values, changed or not."""

    @classmethod
    def of(cls, own: torch.Tensor, theirs: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> "_Sums":
        sums = cls()
        for block, original, chosen in zip(_blocks(own), _blocks(theirs), rows.split(_rows_at_once(own)), strict=True):
            is_finite = original.isfinite()
            original = original.where(is_finite, 0).double()
            sums.whole += float(original.square().sum())
            original = original[chosen][:, columns]
            values = block.where(is_finite, 0)[chosen][:, columns].double()
            error = values - original
            sums.count += values.numel()
            sums.not_finite += int((~values.isfinite()).sum())
            sums.own += float(values.square().sum())
            sums.theirs += float(original.square().sum())
            sums.error += float(error.square().sum())
            sums.along += float((error * original).sum())
            sums.offset += float(error.sum())
        return sums

    def is_explained(self, explained: float) -> bool:
        """Whether a fit that removes so much of the squared error leaves little more than rounding."""
        left = self.error - explained
        return self.count > 1 and left <= self.error / 4 and left <= _FIT**2 * self.own


def _how(sums: _Sums) -> str:
    if not sums.own:
        return "is zero"
    if not sums.theirs:
        return "differs from the reference's zeros"
    by_factor = sums.along**2 / sums.theirs
    by_offset = sums.offset**2 / sums.count
    if by_factor >= by_offset and sums.is_explained(by_factor):
        return f"is {_factor(1 + sums.along / sums.theirs)} times the reference's"
    if sums.is_explained(by_offset):
        return f"is the reference's {'plus' if sums.offset > 0 else 'minus'} {abs(sums.offset) / sums.count:.3g}"
    percent = 100 * math.sqrt(sums.error / sums.theirs)
    return f"differs by {percent:,.0f}%" if percent >= 10 else f"differs by {percent:.2g}%"


def _factor(factor: float) -> str:
    """With enough digits to tell it from 1."""
    digits = 3 if abs(factor - 1) >= 0.05 else 2 - math.floor(math.log10(abs(factor - 1)))
    return f"{factor:.{digits}g}"


def _place(changed: torch.Tensor, line: str) -> str:
    """Such as "rows 0 to 63". Empty if the change is all over, though some lines may have escaped it."""
    indices = changed.nonzero().flatten()
    first = int(indices[0])
    last = int(indices[-1])
    if len(indices) == len(changed):
        return ""
    if first == last:
        return f"{line} {first}"
    if len(indices) == last - first + 1:
        return f"{line}s {first} to {last}"
    if len(indices) > 0.9 * len(changed):
        return ""
    return f"{len(indices):,} of its {len(changed):,} {line}s"
