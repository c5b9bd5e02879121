import pytest

from enginegate.artifacts.sources import shape_of
from enginegate.backends.trtllm import bench
from enginegate.contract import Job
from enginegate.errors import CheckFailed, SetupError
from enginegate.plan.schema import Model
from enginegate.plan.settings import Settings
from enginegate.speed import Workload

REQUESTS = Workload().fresh(4, 8, 1024, 1)


@pytest.fixture
def run(install, tmp_path, monkeypatch):
    """The model names code of its own, which trtllm-bench would run."""

    def run(line, **settings):
        install(line)
        monkeypatch.setattr(bench, "installed_line", lambda: line)
        monkeypatch.setenv("ENGINEGATE_SCRATCH", str(tmp_path))
        (tmp_path / "my model").mkdir()
        (tmp_path / "my model" / "config.json").write_text('{"auto_map": {}, "build_config": {}}')
        shape, chosen = shape_of(Model(miniature="mixtral")), Settings(dtype="float16", **settings)
        job = Job(source=tmp_path / "my model", name="tiny", shape=shape, settings=chosen, device="cuda")
        return bench.run(job.source, job, REQUESTS, 2)[0]

    return run


@pytest.mark.parametrize(
    ("line", "settings"),
    [("1.2", {"context_fmha": "fp32_acc"}), ("1.2", {"runtime": "pytorch"}), ("1.3", {"tp": 2, "ep": 2})],
)
def test_each_line_takes_our_command(run, line, settings):
    figures = {"load time to first token": 6, "load time per output token": 2, "load throughput": 1000}
    assert run(line, **settings) == figures


def test_the_pytorch_runtime_is_timed_in_the_cases_dtype(run, capsys):
    run("1.3")
    assert "dtype: float16" in capsys.readouterr().out


def test_short_answers_are_not_timed(run, monkeypatch):
    monkeypatch.setenv("STANDIN_ENDS_EARLY", "3")
    with pytest.raises(CheckFailed, match="with a mean of 5"):
        run("1.3")


def test_a_report_of_another_form_gives_no_verdict(tmp_path):
    (tmp_path / "report.json").write_text('{"performance": {}}')
    with pytest.raises(SetupError, match="streaming_metrics"):
        bench.read_report(tmp_path / "report.json", REQUESTS)
