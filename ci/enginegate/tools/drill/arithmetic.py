"""Correct engines whose arithmetic is not the control's. They show whether the margin is fair."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from enginegate.tools.drill.wrapper import Patches

_sessions: dict[Path, Any] = {}
"""The ONNX Runtime session of each engine folder that has been exported."""


def compiled(patches: Patches) -> None:
    """Norms and MLPs through torch.compile, which fuses them, and attention through cuDNN where it can."""
    patches.enter_context(torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True))
    for module in patches.modules("Norm") + patches.modules("MLP"):
        patches.set(module, "forward", torch.compile(module.forward, dynamic=True))

    @patches.around(patches.model, "forward")
    def _(forward: Any, *arguments: Any, **inputs: Any) -> Any:
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
            return forward(*arguments, **inputs)


def onnx_runtime(patches: Patches) -> None:
    """Every decoder layer through ONNX Runtime. The graph has no cache, so the cache holds token ids instead."""
    body = patches.model.base_model
    if patches.folder not in _sessions:
        _sessions[patches.folder] = _export(body)
    session = _sessions[patches.folder]

    def forward(input_ids: torch.Tensor, attention_mask: Any = None, past_key_values: Any = None, **_: Any) -> Any:
        # The ids take the shape of keys: (batch, one head, positions, one channel).
        as_keys = input_ids[:, None, :, None]
        all_keys, _values = past_key_values.update(as_keys, as_keys, 0)
        rows = all_keys[:, 0, :, 0]
        if attention_mask is not None:
            rows = [row[mask.bool()] for row, mask in zip(rows, attention_mask, strict=True)]
        hidden = torch.cat([_last_states(session, row, input_ids.shape[1]) for row in rows])
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden, past_key_values=past_key_values)

    patches.set(body, "forward", forward)


def _last_states(session: Any, tokens: torch.Tensor, count: int) -> torch.Tensor:
    """The hidden states at the last `count` positions of one sequence."""
    # The graph was traced for two tokens or more. One more at the end changes nothing before it.
    padded = torch.cat((tokens, tokens[:1]))
    states = session.run(None, {"tokens": padded[None].numpy()})[0]
    return torch.from_numpy(states[:, -1 - count : -1])


class _Body(torch.nn.Module):
    """A model without its output layer, as a function of token ids alone, for the ONNX exporter."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.body(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).last_hidden_state


def _export(body: Any) -> Any:
    import onnxruntime

    example = (torch.arange(3, 12)[None],)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with tempfile.TemporaryDirectory() as scratch:
        file = f"{scratch}/body.onnx"
        shapes = {"tokens": {1: torch.export.Dim.DYNAMIC}}
        torch.onnx.export(
            _Body(body).eval(), example, file, input_names=["tokens"], dynamic_shapes=shapes, external_data=False
        )
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
