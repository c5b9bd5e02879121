"""Half-precision matrix products for CPUs that have no instructions for them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_NATIVE = {
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
}
_WORTH_WIDENING = 4
"""Below this many rows, converting the weights costs more than it saves."""


class _Widened(TorchFunctionMode):
    """Sums in float32 and rounds once, as tensor cores do. torch's own fallback is about four times slower."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and not kwargs and args[0].numel() >= _WORTH_WIDENING * args[0].shape[-1]:
            return func(*(None if tensor is None else tensor.float() for tensor in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def fast_half_precision(dtype: torch.dtype, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    slow = device.type == "cpu" and dtype in _NATIVE and not _NATIVE[dtype]()
    return _Widened() if slow else contextlib.nullcontext()
