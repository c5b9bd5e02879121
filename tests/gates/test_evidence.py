from dataclasses import replace

import pytest

from enginegate.contract import RankReport
from enginegate.gates.evidence import judge_ranks
from enginegate.gates.verdict import Verdict
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

SHAPE = Shape(family="mixtral", layers=4, heads=4, kv_heads=2, hidden=256, intermediate=512, vocab=1024, experts=4)
WHOLE = RankReport(
    rank=0,
    device="H100",
    layers=(0, 1, 2, 3),
    layer_bytes=4000,
    quantized_bytes=0,
    embedding_shape=(1024, 256),
    experts=4,
    kv_cache_dtype="float32",
    kernels={},
    emulated=(),
    adapter_loads=0,
    adapters_held=0,
)
HALF = replace(WHOLE, layer_bytes=2000)
FP8 = replace(WHOLE, layer_bytes=1000, quantized_bytes=1000, kernels={"fp8": 9})


@pytest.mark.parametrize(
    ("settings", "right", "wrong"),
    [
        ({"tp": 2}, [HALF, HALF], [WHOLE, WHOLE]),
        ({"tp": 2}, [HALF, HALF], [HALF]),
        ({"pp": 2}, [replace(HALF, layers=(0, 1)), replace(HALF, layers=(2, 3))], [replace(HALF, layers=(0, 1))] * 2),
        (
            {"pp": 2},
            [replace(WHOLE, layers=(0, 1), layer_bytes=1000), replace(WHOLE, layers=(2, 3), layer_bytes=3000)],
            [replace(WHOLE, layers=(0, 1)), replace(WHOLE, layers=(2, 3))],
        ),
        (
            {"tp": 2, "pp": 2},
            [replace(WHOLE, layers=stage, layer_bytes=size) for stage in ((0, 1), (2, 3)) for size in (1000, 1000)],
            [replace(WHOLE, layers=stage, layer_bytes=size) for stage in ((0, 1), (2, 3)) for size in (1800, 200)],
        ),
        ({"tp": 2, "ep": 2}, [replace(HALF, experts=2)] * 2, [HALF, HALF]),
        ({"tp": 2, "embedding": "hidden"}, [replace(HALF, embedding_shape=(1024, 128))] * 2, [HALF, HALF]),
        ({"quant": "fp8"}, [FP8], [replace(WHOLE, kernels={"fp8": 9})]),
        ({"quant": "fp8"}, [FP8], [replace(FP8, kernels={"emulated fp8": 9})]),
        ({"quant": "int4_awq"}, [replace(FP8, layer_bytes=500, quantized_bytes=500)], [FP8]),
        ({"kv_cache": "fp8"}, [replace(WHOLE, kv_cache_dtype="fp8")], [WHOLE]),
    ],
)
def test_a_feature_that_was_off_fails(settings, right, wrong):
    outcomes = [
        Verdict(judge_ranks(ranks, Settings(**settings), SHAPE, 1000, False)).outcome for ranks in (right, wrong)
    ]
    assert outcomes == ["passed", "failed"]
