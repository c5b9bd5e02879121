import pytest

from enginegate import checks

test_conversion = checks.standard("conversion", optional=True)


def test_no_slower_than_accepted_runs(speed):
    speed.against_stored().require()


@pytest.mark.cases(where=lambda case: case.settings.ranks == 1)
def test_batching_is_no_slower_than_one_at_a_time(speed):
    speed.against(max_batch_size=1).require()


@pytest.mark.cases(where=lambda case: case.model_name in ("tinyllama", "llama-2-7b"))
def test_trtllm_bench_is_no_slower_than_accepted_runs(speed):
    speed.trtllm_bench().require()
