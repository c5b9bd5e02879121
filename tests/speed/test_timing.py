import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginegate.backends.timing import Burst, Timing, time_burst
from enginegate.contract import Completion, Output
from enginegate.errors import SetupError
from enginegate.speed import Workload

WORKLOAD = Workload(output_tokens=5, batch=2, clients=3, requests=6)
REQUESTS = WORKLOAD.fresh(6, 5, 1024, 1)


class Gathering:
    """Answers only when exactly `clients` requests are in flight."""

    def __init__(self, clients, answer=lambda request: request.max_tokens):
        self.barrier, self.threads, self.answer = threading.Barrier(clients, timeout=60), ThreadPoolExecutor(9), answer
        self.futures, self.most = [], 0

    def take_retries(self):
        return []

    def generate(self, requests):
        self.barrier.wait()
        return [Completion(outputs=(Output((1,) * self.answer(r), "", "length", None, None),)) for r in requests]

    def submit(self, request):
        self.most = max(self.most, 1 + sum(not future.done() for future in self.futures))
        self.futures.append(self.threads.submit(lambda: self.generate([request])[0]))
        return self.futures[-1]


@pytest.mark.parametrize(("loop", "most"), [("submit", 3), ("threads", 0)])
def test_a_closed_loop_keeps_as_many_in_flight_as_it_has_clients(loop, most):
    timing = time_burst(engine := Gathering(3), Burst(REQUESTS, 3, loop))
    assert (timing.problem, engine.most) == (None, most)
    assert 0 < timing.latency <= timing.seconds


@pytest.mark.parametrize("clients", [0, 1])
def test_a_short_answer_is_a_problem_and_not_a_speed(clients):
    assert time_burst(Gathering(1, lambda _: 2), Burst(REQUESTS, clients)).problem == "a request for 5 tokens got 2"


def test_a_burst_with_a_request_that_was_sent_again_is_not_timed():
    engine = Gathering(1)
    engine.take_retries = iter([["before it"], [], [], ["shed load"]]).__next__
    assert time_burst(engine, Burst(REQUESTS, 0)).problem is None
    with pytest.raises(SetupError, match="sent again: shed load"):
        time_burst(engine, Burst(REQUESTS, 0))


def test_an_error_in_the_background_is_a_problem():
    assert "ZeroDivisionError" in time_burst(Gathering(1, lambda _: 1 / 0), Burst(REQUESTS, 1)).problem


def test_no_prompt_shares_its_start_with_another():
    bursts = [burst for _ in range(3) for burst in WORKLOAD.bursts(50_000, 1, "submit").values()]
    starts = [request.prompt[:4] for burst in bursts for request in burst.requests]
    assert len(set(starts)) == len(starts) == 3 * (1 + 2 * 2 + 2 * 6)
    assert list(WORKLOAD.bursts(1024, 1, None)) == ["wake", "batch first", "batch all"]


def test_figures():
    timings = {"wake": Timing(9, 9, None), "load first": Timing(1, 0.01, None), "load all": Timing(2, 0.09, None)}
    assert list(WORKLOAD.figures(timings).values()) == pytest.approx([10, 20, 15, 30])
