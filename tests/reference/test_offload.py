"""Offloading on a real GPU is shown by benchmarks/offload.py."""

import torch

from enginegate.contract import ReferenceDevice, Scorer
from enginegate.modeling.reference.model import ReferenceModel


def test_an_offloaded_model_computes_the_same_and_gets_its_weights_back(open_case):
    artifacts = open_case("mixtral", lora=1).artifacts
    resident, streamed = (
        ReferenceModel(Scorer(folder=artifacts.source), ReferenceDevice("cpu"), flag) for flag in (False, True)
    )
    for adapter in (None, artifacts.adapters[0]):
        assert torch.equal(*(model.logits((1, 50, 60, 70), 4, adapter) for model in (resident, streamed)))
    assert all(isinstance(weight, torch.nn.Parameter) for weight in streamed.model.parameters())
    assert streamed.model.lm_head._forward_pre_hooks and not resident.model.lm_head._forward_pre_hooks
