from dataclasses import replace

import pytest

from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine, Needs
from enginegate.plan.placement import place, smallest_tp
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.plan.shape import Shape

LLAMA_70B = Shape(family="llama", layers=80, heads=64, kv_heads=8, hidden=8192, intermediate=28672, vocab=128256)
SMALL = LLAMA_70B.model_copy(update={"size": 10**9})


def machine(count, sm=90, memory=85):
    return Machine(tuple(Gpu(f"GPU-{index}", "test", memory, sm) for index in range(count)), cuda=(12, 4))


def case(needs=None, **settings):
    fields = {"id": "case", "suite": "suite", "model_name": "model", "model": Model(source="org/model")}
    return Case(**fields, shape=SMALL, settings=Settings(**settings), needs=needs or Needs())


def test_fp8_on_ada_needs_cuda_12_4():
    old = Machine(machine(1, sm=89).gpus, cuda=(12, 3))
    assert "CUDA 12.4" in place(case(quant="fp8"), old, runs_on_cpu=False).skip
    assert not place(case(), old, runs_on_cpu=False).skip


def test_each_rank_gets_its_own_gpu():
    assert [gpu.uuid for gpu in place(case(tp=2), machine(4), runs_on_cpu=True).gpus] == ["GPU-0", "GPU-1"]


def test_too_few_gpus_mean_the_cpu_unless_they_may_be_shared():
    placement = place(case(tp=2), machine(1), runs_on_cpu=True)
    assert (placement.device, placement.skip, placement.no_gpu) == ("cpu", None, "needs 2 GPUs; this machine has 1")
    assert len(place(case(tp=2), machine(1), runs_on_cpu=True, share_gpu=True).gpus) == 2
    assert place(case(tp=2), machine(1), runs_on_cpu=False).skip


def test_a_real_machine_doubts_a_size_that_was_counted_from_the_config_alone():
    config = {"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    counted = Shape.from_config(config)
    known = LLAMA_70B.model_copy(update={"size": counted.size})
    for shape, memory, skipped in ((counted, 85, False), (known, 85, True), (counted, 24, True)):
        large = replace(case(dtype="bfloat16"), shape=shape)
        assert bool(place(large, machine(1, memory=memory), runs_on_cpu=False).skip) == skipped


def test_fp8_needs_sm_89():
    assert place(case(quant="fp8"), machine(1, sm=80), runs_on_cpu=True).device == "cpu"
    assert place(case(quant="fp8"), machine(1, sm=89), runs_on_cpu=True).device == "cuda"


@pytest.mark.parametrize("needs", [Needs(gpu_memory_gb=95), Needs(max_sm=89), Needs(packages=("no-such-package",))])
def test_written_needs_never_fall_back_to_the_cpu(needs):
    assert place(case(needs), machine(1), runs_on_cpu=True).skip


def test_automatic_tp_is_the_smallest_legal_split_that_fits():
    assert smallest_tp(LLAMA_70B, Settings(dtype="bfloat16"), machine(8)) == 4  # 3 would fit, but 64 heads do not split
    assert smallest_tp(LLAMA_70B, Settings(quant="int4_awq"), machine(8)) == 1
    assert smallest_tp(LLAMA_70B, Settings(), machine(8, memory=1)) is None


def test_ranks_are_never_spread_over_mig_slices():
    slices = tuple(Gpu(f"MIG-{index}", "H100 MIG 2g.20gb", 20, 90) for index in range(3))
    whole = machine(2).gpus

    def placed(gpus, share_gpu=False, **settings):
        return place(case(**settings), Machine(gpus), runs_on_cpu=False, share_gpu=share_gpu)

    assert placed(slices).gpus == slices[:1]
    assert "NCCL cannot join MIG slices" in placed(slices, tp=2).skip
    assert "of which 1 fits" in placed(slices + whole[:1], pp=2).skip
    assert placed(slices + whole, tp=2).gpus == whole
    assert placed(slices, share_gpu=True, tp=2).gpus == slices[:1] * 2
    assert placed(slices + whole[:1], share_gpu=True, tp=2).gpus == whole[:1] * 2


def test_gpus_that_do_not_fit_are_not_called_none():
    said = Needs(gpu_memory_gb=95).unmet(machine(2))
    assert said == "needs 1 GPU of 95 GB; this machine has 2 x test (85.0 GB, SM 90), of which none fits"
    assert Needs(gpu_memory_gb=95).unmet(machine(0)).endswith("this machine has none")
