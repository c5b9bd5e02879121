"""What a probe's requests become on an engine that lacks something."""

from dataclasses import replace

import pytest

from enginegate.contract import Completion, ModelFacts, Output, Profile, Request
from enginegate.gates import probes
from enginegate.gates.evidence import judge_reuse
from enginegate.gates.probing import BUDGETS, ProbeContext, Run, Sample
from enginegate.gates.verdict import Finding, with_known_gaps
from enginegate.plan.settings import Settings

FACTS = ModelFacts(
    vocab=500,
    spelled=500,
    max_positions=2048,
    window=None,
    rope_limit=None,
    end_tokens=(2,),
    added_tokens=(),
    has_chat_template=False,
    start=(1,),
    passages=(tuple(range(10, 400)),),
)


def sent(probe, profile, facts=FACTS, **settings):
    """The batches that an engine gets which always writes the same, and the run."""
    batches, run = [], Run(Settings(**settings), profile=profile)

    def generate(requests):
        batches.append(requests)
        return [Completion(r.prompt, (Output((3, 4, 5, 6), "some text", "length", None, None),)) for r in requests]

    probe.script(ProbeContext(probe.name, run, facts, BUDGETS["smoke"], 0, generate, list))
    return batches, run


@pytest.mark.parametrize("lacks", [{}, {"mixed biases": "it would die"}])
def test_biased_requests_go_alone_only_where_they_must(lacks):
    batches, run = sent(probes.stopping(), Profile(lacks=lacks))
    kinds = [{bool(request.logit_bias) for request in batch} for batch in batches]
    assert ({True, False} in kinds) == (not lacks) and any(True in kind for kind in kinds)
    assert ("mixed biases (it would die)" in run.unreached) == bool(lacks)


@pytest.mark.parametrize("probe", [probes.ragged_batch, probes.rare_tokens, probes.long_prompts, probes.large_batch])
def test_no_prompt_ends_in_part_of_a_character_and_none_is_shorter_for_it(probe):
    fragments = frozenset(range(2, 500)) - {10}
    limited = Profile(max_prompt=200)
    before = [request.prompt for batch in sent(probe(), limited)[0] for request in batch]
    after = [r.prompt for batch in sent(probe(), limited, replace(FACTS, fragments=fragments))[0] for r in batch]
    assert any(prompt[-1] in fragments for prompt in before)
    assert not any(prompt[-1] in fragments for prompt in after)
    assert all(len(new) >= len(old) for old, new in zip(before, after, strict=True))


def test_a_gguf_file_also_gets_long_prompts_that_end_as_they_began():
    *usual, recalling = sent(probes.long_prompts(), Profile(max_prompt=160), quant="gguf")[0]
    assert usual == sent(probes.long_prompts(), Profile(max_prompt=160))[0]
    assert len(recalling) == 4
    assert all(len(request.prompt) == 160 and request.prompt[-20:] == request.prompt[1:21] for request in recalling)


def test_prompts_follow_a_large_cache_block():
    (first, _), (again, partly, _) = sent(probes.shared_prefixes(), Profile(block_tokens=528))[0]
    assert first.prompt == again.prompt and len(first.prompt) > 2 * 528
    assert partly.prompt[:528] == first.prompt[:528]
    _, cramped = sent(probes.shared_prefixes(), Profile(block_tokens=528, max_length=1000))
    assert not any(sample.shares_prefix for sample in cramped.samples)
    assert cramped.unreached == ["prefix reuse, which needs a context of 1056 tokens"]


@pytest.mark.parametrize(
    ("reused", "counted", "outcome"),
    [(0, 0, "failed"), (1, 0, "failed"), (0, 5, "failed"), (32, 0, "passed"), (0, 32, "passed")],
)
def test_a_shared_first_token_does_not_prove_a_prefix_cache(reused, counted, outcome):
    prompt = tuple(range(70))
    sample = Sample("shared prefixes", 1, Request(prompt, 1), Completion(prompt, reused_tokens=reused), 3, True)
    assert judge_reuse([sample] * 40, counted).outcome == outcome


def test_a_gap_is_quoted_only_by_a_failure_of_its_own_kind():
    gaps = {"penalties": "About penalties.", "seeds": "About seeds."}
    seeds = Finding("sampling", "failed", "sampling #1 and sampling #3 have the same seed but differ from token 0")
    assert with_known_gaps(seeds, gaps).summary.splitlines()[1:] == ["About seeds."]
    other = Finding("sampling", "failed", "sampling #1: token 3 is outside the top 16")
    assert with_known_gaps(other, gaps) == other
