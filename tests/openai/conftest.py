import pytest

from enginegate.backends import choose_backend
from enginegate.backends.openai.backend import OpenaiBackend
from enginegate.contract import Job
from enginegate.harness.engine import EngineHandle
from enginegate.harness.reference import ReferenceHandle
from enginegate.models.sources import shape_of
from enginegate.plan.schema import Model
from enginegate.plan.server import Server
from enginegate.plan.settings import Settings


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def serve():
    """Starts a mock, and stops it after the test."""
    mocks = []

    def serve(kind, *arguments, **options):
        mocks.append(kind(*arguments, **options))
        return mocks[-1]

    yield serve
    for mock in mocks:
        mock.shutdown()
        mock.server_close()


@pytest.fixture
def load(llama):
    """Loads an engine in this process, given fields of Server."""

    def load(**server):
        shape = shape_of(Model(miniature="llama"))
        job = Job(source=llama, name="tiny", shape=shape, settings=Settings(), device="cpu", server=Server(**server))
        return OpenaiBackend().load(llama, job)

    return load


@pytest.fixture
def judged(session, open_case, monkeypatch):
    """Sends probes to a mock through the real workers, and gives the findings by gate."""
    monkeypatch.setattr(session, "backend", choose_backend("openai"))

    def judged(model, mock, *probes, **settings):
        context = open_case(model, server=Server(url=mock.url), **settings)
        verdict = ReferenceHandle(context).judge(EngineHandle(context).run(*(probe() for probe in probes)))
        return verdict.outcome, {finding.gate: finding for finding in verdict.findings}

    return judged
