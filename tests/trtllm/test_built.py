"""An engine whose ranks do not hold what was asked for gives no evidence of the feature."""

import json
from pathlib import Path

import pytest

from enginegate.backends.trtllm.built import RANKS_FILE, rank_evidence
from enginegate.backends.trtllm.user_files import settings_in
from enginegate.contract import Job
from enginegate.errors import InputError
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

SHAPE = Shape(family="mixtral", layers=4, heads=4, kv_heads=2, hidden=256, intermediate=256, vocab=1024, experts=4)
WHOLE = {"layers": 4, "bits_per_weight": 16, "experts": 4, "embedding": [1024, 256]}


@pytest.mark.parametrize(
    ("settings", "right"),
    [
        ({"tp": 2}, {"bits_per_weight": 8}),
        ({"pp": 2}, {"layers": 2}),
        ({"quant": "fp8"}, {"bits_per_weight": 8}),
        ({"tp": 2, "ep": 2}, {"bits_per_weight": 8, "experts": 2}),
        ({"tp": 2, "embedding": "hidden"}, {"bits_per_weight": 8, "embedding": [1024, 128]}),
    ],
    ids=str,
)
def test_ranks(tmp_path, settings, right):
    job = Job(source=Path(), name="m", shape=SHAPE, settings=Settings(dtype="float16", **settings), device="cuda")
    for rank in range(job.settings.ranks):
        (tmp_path / f"rank{rank}.engine").touch()

    def problems(held):
        (tmp_path / RANKS_FILE).write_text(json.dumps({"ranks": [held] * job.settings.ranks}))
        return [problem for proof in rank_evidence(tmp_path, job) for problem in proof.problems]

    assert not problems(WHOLE | right)
    assert problems(WHOLE | dict(list(right.items())[:-1]))
    (tmp_path / "rank0.engine").unlink()
    assert problems(WHOLE | right)


def test_options_fix_settings():
    options = {"tensor_parallel_size": 2, "enable_chunked_prefill": True, "kv_cache_config": {"dtype": "fp8"}}
    assert settings_in(options | {"dtype": "auto"}) == {"tp": 2, "prefill_chunk": 8192, "kv_cache": "fp8"}
    with pytest.raises(InputError, match="kv_cache_config should be a mapping"):
        settings_in({"kv_cache_config": 0.9})
