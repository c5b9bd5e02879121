from dataclasses import replace

import numpy as np
import pytest

from enginegate.contract import Completion, Output, Request, Scores
from enginegate.gates.outputs import judge_beams, judge_form, judge_prompts, judge_stopping, texts_needed
from enginegate.gates.probing import Sample

END = 25


def spell(tokens):
    return "".join(chr(ord("a") + token) for token in tokens)


def output(tokens, reason="length", text=None, logprob=-1.0, columns=21):
    scores = Scores(np.repeat(tokens, columns).reshape(-1, columns), np.full((len(tokens), columns), logprob))
    return Output(tokens, spell(tokens) if text is None else text, reason, scores, logprob * len(tokens))


def sample(*outputs, **request):
    return Sample("probe", 1, Request((1, 2), 3, **request), Completion((1, 2), outputs), batch=1)


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (sample(output(())), "empty"),
        (sample(output((1, 2, 3), columns=1)), "only 0 of the 20"),
        (sample(output((1, 2, 3), logprob=np.nan)), "NaN"),
        (sample(replace(output((1, 2, 3)), tokens=(2, 3, 4))), "do not line up"),
        (sample(output((1, 2, 3)), score_prompt=True), "do not line up"),
        (sample(output((1, 2, 3)), beams=2), "1 outputs for 2 beams"),
        (replace(sample(), completion=Completion(error="too long")), "refused it: too long"),
    ],
)
def test_malformed_results_fail(broken, message):
    finding = judge_form([sample(output((1, 2, 3))), broken])
    assert finding.outcome == "failed"
    assert message in finding.summary


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (sample(output((0, 1, 2))), None),
        (sample(output((0, END, 2))), None),
        (sample(output((0, END), "stop", "a"), ignore_eos=False), None),
        (sample(output((0, 1, 2), "stop", "a"), stop=("bc",)), None),
        (sample(output((0, 1))), "cut short at 2 of 3"),
        (sample(output((0, 1, 2, 3))), "4 tokens where at most 3"),
        (sample(output((0, END, 2)), ignore_eos=False), "after the end token"),
        (sample(output((0, 1, 2)), stop=("ab",)), "after the stop string"),
        (sample(output((0, 1, 2), "stop")), "finish reason"),
        (sample(output((0, 1, 2), text="abd")), "its tokens spell 'abc'"),
        (sample(output((0, 1, 2), text="the prompt abc")), "has 'the prompt ' before what its tokens spell"),
    ],
)
def test_endings(result, message):
    finding = judge_stopping([result], (END,), {tokens: spell(tokens) for tokens in texts_needed([result])})
    assert finding.outcome == ("failed" if message else "passed")
    assert (message or "") in finding.summary


def test_a_long_text_is_shown_where_it_differs():
    result = sample(output((0, 1, 2), text="x" * 100 + "wrong"))
    texts = dict.fromkeys(texts_needed([result]), "x" * 100 + "right")
    summary = judge_stopping([result], (END,), texts).summary
    assert "from character 70" in summary and "xwrong'" in summary and "xright'" in summary


def test_a_prompt_read_differently_fails():
    assert "from prompt token 1" in judge_prompts([sample(output((1,)))], [(1, 7)]).summary


def test_beams_must_differ_be_ordered_and_add_up():
    best, second = output((1, 2)), output((1, 3), logprob=-2.0)
    assert judge_beams([sample(best, second)]).outcome == "passed"
    for outputs in ((best, best), (second, best), (best, replace(second, cumulative_logprob=-3.0))):
        assert judge_beams([sample(*outputs)]).outcome == "failed"
