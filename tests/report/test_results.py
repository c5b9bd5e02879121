from typing import get_args

from enginegate.report.results import RunVerdict, exit_code


def test_each_verdict_has_its_exit_code():
    codes = {verdict: exit_code(verdict) for verdict in get_args(RunVerdict)}
    assert codes == {"passed": 0, "failed": 1, "inconclusive": 3}
