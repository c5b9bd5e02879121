"""Arithmetic and bookkeeping on tensors that engines and the reference share."""

import contextlib
import gc
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from enginegate.contract import TOP_LOGPROBS, Scores, Tokens

_SCORED_AT_ONCE = 64
"""Scoring a few rows at a time keeps the vocabulary-sized temporaries small."""
_CPU_HAS_KERNELS = {
    torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported,
    torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported,
}
_WORTH_WIDENING = 4
"""Below this many rows, converting the weights costs more than it saves."""
_torch_linear = functional.linear


def score(logits: torch.Tensor, following: Tokens) -> Scores:
    """For each row of logits, the log-probabilities of the token that followed and of the likeliest tokens."""
    ids = [np.empty((0, TOP_LOGPROBS + 1), np.int64)]
    logprobs = [np.empty((0, TOP_LOGPROBS + 1))]
    for start in range(0, len(following), _SCORED_AT_ONCE):
        tokens = torch.tensor(following[start : start + _SCORED_AT_ONCE], device=logits.device)[:, None]
        rows = logits[start : start + len(tokens)].float().log_softmax(dim=-1)
        wanted = torch.cat((tokens, rows.topk(TOP_LOGPROBS).indices), dim=1)
        ids.append(wanted.cpu().numpy())
        logprobs.append(rows.gather(1, wanted).double().cpu().numpy())
    return Scores(np.concatenate(ids), np.concatenate(logprobs))


def tensor_bytes(device: torch.device) -> int:
    """How much memory the tensors that this process still refers to take."""
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    # The process's own size follows the allocator's moods more than what is still referenced.
    storages = [thing.untyped_storage() for thing in gc.get_objects() if type(thing) is torch.Tensor]
    sizes_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(sizes_by_address.values())


@contextlib.contextmanager
def fast_half_precision(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """On a CPU with no kernels for this precision, compute linear layers in float32 while the context lasts."""
    # A TorchFunctionMode would be tidier, but it sends every other operation through Python too.
    before = functional.linear
    if device.type == "cpu" and dtype in _CPU_HAS_KERNELS and not _CPU_HAS_KERNELS[dtype]():
        functional.linear = _widened_linear
    try:
        yield
    finally:
        functional.linear = before


def _widened_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Sums in float32 and rounds once, as tensor cores do. torch's own fallback is about four times slower."""
    if input.numel() < _WORTH_WIDENING * input.shape[-1]:
        return _torch_linear(input, weight, bias)
    wide_bias = None if bias is None else bias.float()
    return _torch_linear(input.float(), weight.float(), wide_bias).to(input.dtype)
