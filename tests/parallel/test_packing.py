"""The packing alone, on described machines."""

import functools

from hypothesis import given
from hypothesis import strategies as st

from enginegate.artifacts.sources import shape_of
from enginegate.plan.case import Case
from enginegate.plan.machine import NO_NEEDS, Gpu, Machine, Needs
from enginegate.plan.placement import place
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.run.parallel.packing import WHOLE_GPU, Demand, Packing, lanes_worth_starting

MODEL = Model(miniature="llama")


def demand(name, gb=10, gpus=1, model="a", host_gb=1, needs=NO_NEEDS, ranks=1):
    settings = Settings(pp=gpus or ranks)
    case = Case(
        id=name, suite="s", model_name=model, model=MODEL, shape=shape_of(MODEL), settings=settings, needs=needs
    )
    return Demand(case, gpus, gb, host_gb)


def packing(demands, *sizes, occupied=None, cores=64):
    machine = Machine(tuple(Gpu(f"G{n}", "H100", size, 90) for n, size in enumerate(sizes)))
    placer = functools.partial(place, runs_on_cpu=True)
    return Packing(demands, machine, placer, cores=cores, host_gb=100, occupied_gb=occupied or {})


def booked(packing, *lanes):
    bookings = [packing.book(lane) for lane in lanes]
    return [one and " ".join([one.demand.case.id, *(gpu.uuid for gpu in one.placement.gpus)]) for one in bookings]


def test_cases_spread_over_the_gpus_and_then_share_them_by_memory():
    full = packing([demand(name, 30) for name in "abcde"], 80, 80)
    assert booked(full, 1, 2, 3, 4, 5) == ["a G0", "b G1", "c G0", "d G1", None]
    assert booked(full, 2) == ["e G1"]  # on the GPU where its workers are


def test_memory_that_others_hold_is_not_given_out():
    assert booked(packing([demand("a", 30), demand("b", 30)], 80, occupied={"G0": 20}), 1, 2) == ["a G0", None]


def test_a_case_of_several_gpus_waits_for_all_of_them():
    four = packing([demand("a"), demand("b", WHOLE_GPU, 2), demand("c", WHOLE_GPU, 2)], 80, 80, 80, 80)
    assert booked(four, 1, 2, 3) == ["a G0", "b G1 G2", None]
    four.vacate(1)
    assert booked(four, 3) == ["c G0 G3"]


def test_a_case_waits_for_a_gpu_that_meets_its_needs_and_lets_others_pass():
    big = Needs(gpu_memory_gb=70)
    mixed = packing([demand("a", 70, needs=big), demand("b", 70, needs=big), demand("c")], 40, 80)
    assert booked(mixed, 1, 2, 3) == ["a G1", "c G0", None]


def test_memory_is_not_given_out_again_while_a_lanes_last_models_may_be_there():
    shared = packing([demand("a", 60), demand("b", 5), demand("c", 60, model="other"), demand("d", 5)], 80)
    assert booked(shared, 1, 1, 2, 2) == ["a G0", "b G0", "d G0", None]
    pair = packing([demand("a", WHOLE_GPU, 2), demand("b", WHOLE_GPU), demand("c", WHOLE_GPU)], 80, 80)
    assert booked(pair, 1, 1, 2) == ["a G0 G1", None, None]
    pair.vacate(1)
    assert booked(pair, 1, 2) == ["b G0", "c G1"]


def test_a_lane_keeps_to_its_model_and_leaves_the_others_theirs():
    models = packing([demand(name, gpus=0, model=name[0]) for name in ("a1", "a2", "b1", "b2", "b3")])
    assert booked(models, 1, 2, 2, 1, 1) == ["a1", "b1", "b2", "a2", "b3"]


def test_the_hosts_memory_and_cores_are_limits_too():
    assert booked(packing([demand(name, gpus=0, host_gb=200) for name in "ab"]), 1, 2) == ["a", None]
    assert booked(packing([demand(name, gpus=0, ranks=2) for name in "ab"], cores=2), 1, 2) == ["a", None]


@given(
    st.lists(st.tuples(st.sampled_from([5, 30, 60, 200, WHOLE_GPU]), st.integers(1, 3)), min_size=1, max_size=12),
    st.randoms(),
)
def test_every_case_runs_once_and_no_gpu_is_overfilled(wants, chance):
    packed = packing([demand(str(n), gb, gpus) for n, (gb, gpus) in enumerate(wants)], 80, 80, 80)
    running, ran = {}, []
    for _ in range(2000):
        lane = chance.randrange(4)
        running.pop(lane, None)
        if booking := packed.book(lane):
            running[lane] = booking
            ran.append(booking.demand.case.id)
        else:
            packed.vacate(lane)
        for uuid in ("G0", "G1", "G2"):
            loads = [one.demand.gpu_gb for one in running.values() if uuid in [gpu.uuid for gpu in one.placement.gpus]]
            assert len(loads) < 2 or sum(loads) <= 80
        if not packed.waiting:
            break
    assert sorted(ran, key=int) == list(map(str, range(len(wants))))


def test_lanes_start_only_where_they_pay():
    assert lanes_worth_starting(cases=5, gpus=0, cores=2) == 1
    assert lanes_worth_starting(cases=50, gpus=0, cores=2) == 2
    assert lanes_worth_starting(cases=50, gpus=1, cores=64) == 4
    assert lanes_worth_starting(cases=9, gpus=8, cores=16) == 8
    assert lanes_worth_starting(cases=1, gpus=8, cores=64) == 1
