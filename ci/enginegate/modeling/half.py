"""Half-precision matrix products for CPUs that have no instructions for them."""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn import functional

_NATIVE = {
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
}
_WORTH_WIDENING = 4
"""Below this many rows, converting the weights costs more than it saves."""
_linear = functional.linear


def _widened(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Sums in float32 and rounds once, as tensor cores do. torch's own fallback is about four times slower."""
    if input.numel() < _WORTH_WIDENING * input.shape[-1]:
        return _linear(input, weight, bias)
    return _linear(input.float(), weight.float(), None if bias is None else bias.float()).to(input.dtype)


@contextlib.contextmanager
def fast_half_precision(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    # A TorchFunctionMode would be tidier, but it sends every other operation through Python too.
    before = functional.linear
    if device.type == "cpu" and dtype in _NATIVE and not _NATIVE[dtype]():
        functional.linear = _widened
    try:
        yield
    finally:
        functional.linear = before
