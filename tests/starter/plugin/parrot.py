"""A backend in a package of its own. Its engine repeats the prompt, and then a word that its build wrote."""

from dataclasses import dataclass

from enginegate.backends import Backend, BackendSpec, Engine, Stage
from enginegate.contract import Completion, Output, RankReport


@dataclass(frozen=True, kw_only=True)
class ParrotSpec(BackendSpec):
    name: str = "parrot"
    entry: str = "parrot:ParrotBackend"
    runs_on_cpu: bool = True

    def unsupported(self, shape, settings):
        return "a parrot has one voice" if settings.beams > 1 else None

    def packages(self, settings):
        return ("parrot",)

    def stages(self, job):
        return [Stage(kind="words", code=("parrot",))]

    def commands(self, job):
        return ["learn a word"]


class ParrotBackend(Backend):
    def build(self, stage, folder, job, out):
        (out / "word").write_text("hello")

    def load(self, folder, job):
        return Parrot((folder / "word").read_text())


@dataclass
class Parrot(Engine):
    word: str

    def generate(self, requests):
        return [Completion(outputs=(Output(asked.prompt, self.word, "stop", None, None),)) for asked in requests]

    def report(self):
        return RankReport(rank=0, device="CPU")

    def close(self):
        pass
