"""Real logits, from enginegate's own model code. So a pass here says nothing of the gates' margins."""

import contextlib
from pathlib import Path
from unittest import mock

import torch

from enginegate.contract import Adapter, ReferenceDevice, Scorer
from enginegate.modeling import export
from enginegate.modeling.reference.model import ReferenceModel
from enginegate.modeling.tensors import fast_half_precision

_PADDING_LOGIT = 60.0
_WEIGHTS = {"FP8": ("fp8", -1), "W8A16": ("int8", 0), "W4A16_AWQ": ("int4", 128)}


class Model:
    def __init__(self, folder, dtype, tp, exported=False, fp8_cache=False):
        export_folder = folder if exported else None
        kv_cache = "fp8" if fp8_cache else None
        self.inner = ReferenceModel(
            Scorer(folder=folder, dtype=dtype, export=export_folder, kv_cache=kv_cache), ReferenceDevice("cpu")
        )
        self._attention = _fp8_attention if fp8_cache else contextlib.nullcontext
        self.vocab, self.padding = self.inner.model.config.vocab_size, 2 * tp
        self.caches, self._cached, self._cache = not exported and not fp8_cache, None, None
        self._prefilled = (None, None)

    def logits(self, tokens, rows, adapter):
        if rows == 1 and self._prefilled[0] == (tuple(tokens), adapter):
            logits = self._prefilled[1]  # as in a real engine, one pass gives the context and the first token
        elif self.caches and rows == 1 and not adapter:
            logits = self._next(tuple(tokens))
        else:
            self.caches &= not adapter  # peft has changed the model in place
            with self._attention():
                logits = self.inner.logits(tuple(tokens), rows, adapter and Adapter("adapter", Path(adapter)))
            self._prefilled = ((tuple(tokens), adapter), logits[-1:])
        return torch.nn.functional.pad(logits.float(), (0, self.padding), value=_PADDING_LOGIT)

    @torch.no_grad()
    def _next(self, tokens):
        """Goes on from the last call where it can, which makes long decodes several times quicker."""
        ids, cache = (tokens[-1:], self._cache) if tokens[:-1] == self._cached else (tokens, None)
        with fast_half_precision(self.inner.model.dtype, self.inner.device):
            output = self.inner.model(torch.tensor([ids]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        self._cached, self._cache = tokens, output.past_key_values
        return output.logits[0]


def _fp8_attention():
    """A kernel that reads an FP8 cache multiplies in FP8, so it rounds the queries too."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def rounding(query, *rest, **options):
        return attend(query.to(torch.float8_e4m3fn).to(query.dtype), *rest, **options)

    return mock.patch("torch.nn.functional.scaled_dot_product_attention", rounding)


def engine_model(config):
    model = Model(Path(config["source"]), config["dtype"], config["mapping"]["tp_size"])
    if algorithm := config["quantization"]["quant_algo"]:
        number_format, group = _WEIGHTS[algorithm]
        for module in model.inner.model.model.layers.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = _rounded(module.weight, number_format, group)
                if algorithm == "FP8":
                    module.register_forward_pre_hook(lambda _, inputs: _rounded(inputs[0], "fp8", -1))
    return model


def _rounded(values, number_format, group):
    """A group of -1 is the whole tensor, and one of 0 a row."""
    groups = values.reshape(1, -1) if group < 0 else values.reshape(-1, group or values.shape[-1])
    scale = export.full_range_scale(groups.abs().amax(dim=1, keepdim=True), number_format)
    return export.rounded(groups, scale, number_format).view(values.shape)
