"""Habits of SGLang 1.0.1 that its plain mock leaves out."""

import contextlib

import pytest

from enginegate.contract import Request
from enginegate.gates import probes

from .mocks import Sglang


class HidesTheLastToken(Sglang):
    def generate(self, body):
        answer = super().generate(body)
        for row in answer["meta_info"]["input_token_logprobs"]:
            if row[1] in self.hidden():
                row[1] = 0
        return answer

    def hidden(self):
        return [len(self.tokenizer) - 1]


class HidesMore(HidesTheLastToken):
    def hidden(self):
        return range(len(self.tokenizer) - 100, len(self.tokenizer))


@pytest.mark.parametrize(("kind", "expected"), [(HidesTheLastToken, "passed"), (HidesMore, "failed")])
def test_only_the_last_token_may_be_listed_as_zero(kind, expected, llama, serve, judged):
    outcome, found = judged(llama, serve(kind, llama), probes.rare_tokens)
    assert outcome == expected, found


def test_a_text_with_the_last_token_is_read_rightly(llama, serve, load):
    mock = serve(HidesTheLastToken, llama)
    last = len(mock.tokenizer) - 1
    with contextlib.closing(load(url=mock.url)) as engine:
        (done,) = engine.generate([Request(mock.tokenizer.decode(last), 1)])
    assert done.prompt_tokens[-1] == last


def profile_with(info, llama, serve, load):
    mock = serve(Sglang, llama)
    mock.get_server_info = lambda _: info
    with contextlib.closing(load(url=mock.url)) as engine:
        return engine.profile()


def test_a_cache_smaller_than_the_context_limits_the_probes(llama, serve, load):
    assert profile_with({"max_total_num_tokens": 200}, llama, serve, load).max_length == 192


@pytest.mark.parametrize(("deterministic", "gaps"), [(False, {"seeds"}), (True, set())])
def test_seeds_under_speculation_are_a_known_gap(deterministic, gaps, llama, serve, load):
    info = {"speculative_algorithm": "NGRAM", "enable_deterministic_inference": deterministic}
    assert set(profile_with(info, llama, serve, load).known_gaps) == gaps
