import pytest

from enginegate.backends.trtllm.gaps import known_gaps


@pytest.mark.parametrize("version", ["1.1.0", "1.2.1", "1.2.0rc6.post1", "1.3.0rc9", "1.2+local"])
def test_a_release_before_the_fixes_names_each_gap_and_its_fix(version):
    gaps = known_gaps(version)
    assert version in gaps["penalties"]
    assert "#16485" in gaps["penalties"]
    assert "#17172" in gaps["seeds"]


@pytest.mark.parametrize("version", ["1.3.0rc24", "1.3.0", "1.4.0rc1", "", "unknown"])
def test_no_gap_is_claimed_for_a_later_or_unreadable_version(version):
    assert known_gaps(version) == {}
