"""A backend as a user of release 3931daf wrote it. Its engine repeats the prompt's first token."""

import time
from dataclasses import dataclass

from enginegate.backends import Backend, BackendSpec, Engine, Stage
from enginegate.contract import Completion, Output, RankReport


@dataclass(frozen=True, kw_only=True)
class EchoSpec(BackendSpec):
    name: str = "echo"
    entry: str = "echo:EchoBackend"
    runs_on_cpu: bool = True

    def unsupported(self, shape, settings):
        return "an echo has one voice" if settings.beams > 1 else None

    def packages(self, settings):
        return ("echo",)

    def stages(self, job):
        return [Stage(kind="words", inputs={"dtype": job.settings.dtype}, code=("echo",))]

    def commands(self, job):
        return ["learn a word"]


class EchoBackend(Backend):
    def build(self, stage, folder, job, out):
        (out / "word").write_text("hello")

    def load(self, folder, job):
        return Echo((folder / "word").read_text())


@dataclass
class Echo(Engine):
    word: str

    def generate(self, requests):
        time.sleep(0.001)
        outputs = [Output(asked.prompt[:1] * asked.max_tokens, self.word, "length", None, None) for asked in requests]
        return [Completion(outputs=(output,)) for output in outputs]

    def report(self):
        return RankReport(rank=0, device="CPU")

    def close(self):
        pass
