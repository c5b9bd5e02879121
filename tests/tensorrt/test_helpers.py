import json

import pytest
import torch

from enginegate.helpers import case_name


@pytest.mark.parametrize(
    ("value", "name"),
    [
        ((2, 16), "2x16"),
        (torch.float16, "float16"),
        ({"int8": True, "shape": [1, 0]}, "int8_True-shape_1x0"),
        (("a/b c", 0.5, None), "a_b_c-0.5-None"),
        (json.dumps, "dumps"),
        (object(), "object"),
        ((), "empty"),
    ],
)
def test_case_names(value, name):
    assert case_name(value) == name


def test_the_controller_gets_similar_and_is_told_where_to_build(cli, suites, tmp_path):
    tests = """
        def test_similar(case, similar):
            assert similar("the cat sat down", "the cat sat dawn")
            assert not similar("the cat sat down", "the cat sat dawn", threshold=0.95)
            assert not similar("the cat sat down", "a dog ran off")
            assert similar("a " + "one two three " * 30, "b " + "one two three " * 30)

        def test_threshold(case, similar):
            similar("a", "a", threshold=80)

        def test_unmarked(case, build_engine):
            pass
    """
    done = cli("run", "--suites", suites("smoke: [{model: tiny}]", tests))
    summary = (tmp_path / "reports" / "summary.json").read_text()
    assert (done.returncode, json.loads(summary)["counts"]["passed"]) == (2, 1)
    assert "a share from 0 to 1" in summary and "mark this test with @pytest.mark.in_worker" in summary
