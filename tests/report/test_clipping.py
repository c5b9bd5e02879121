from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from enginegate.report.results import Result, headline, skip_reasons
from enginegate.report.text import shortened

WORD = "unabbreviated"


def test_no_view_cuts_a_word():
    result = Result(suite="s", name="n", outcome="failed", message=f"{WORD} " * 99)
    for text in (headline(result), *skip_reasons([replace(result, outcome="skipped")])):
        assert text.endswith(f" {WORD}...")
    assert set(shortened(result.message, 200).split()) == {WORD, "[...]"}


@given(st.text("ab \n", max_size=40) | st.text("a", min_size=90, max_size=200), st.integers(4, 100))
def test_a_clipped_text_fits_and_keeps_its_start_or_its_end(text, limit):
    from enginegate.plan.clipping import clipped, clipped_to_end

    start, end = clipped(text, limit), clipped_to_end(text, limit)
    assert max(len(start), len(end)) <= limit
    assert (start == text) == (end == text) == (len(text) <= limit)
    kept_start, kept_end = start.removesuffix("..."), end.removeprefix("...")
    assert text.startswith(kept_start) and text.endswith(kept_end)
    assert bool(kept_start) == bool(kept_end) == bool(text)
