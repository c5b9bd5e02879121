import pytest

from enginegate.backends.trtllm.line import known_gaps, survives_mixed_biases


@pytest.mark.parametrize("version", ["1.1.0", "1.2.1", "1.2.0rc6.post1", "1.3.0rc9", "1.2+local"])
def test_a_release_before_the_fixes_names_each_gap_and_its_fix(version):
    gaps = known_gaps(version)
    assert version in gaps["penalties"]
    assert "#16485" in gaps["penalties"]
    assert "#17172" in gaps["seeds"]


@pytest.mark.parametrize("version", ["1.3.0rc24", "1.3.0", "1.4.0rc1", "", "unknown"])
def test_no_gap_is_claimed_for_a_later_or_unreadable_version(version):
    assert known_gaps(version) == {}


@pytest.mark.parametrize(
    ("version", "survives"), [("1.2.1", False), ("1.3.0rc24", False), ("", False), ("1.3.0", True), ("1.4.0rc1", True)]
)
def test_mixed_biases_are_trusted_only_to_a_release_known_to_survive_them(version, survives):
    assert survives_mixed_biases(version) == survives
