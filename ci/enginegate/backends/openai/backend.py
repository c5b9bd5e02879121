"""Reaches a running server, or starts one."""

import contextlib
from pathlib import Path

from enginegate.backends.base import Backend
from enginegate.backends.openai.client import Client, NoAnswer
from enginegate.backends.openai.engine import ServerEngine
from enginegate.backends.openai.key import ApiKey
from enginegate.backends.openai.port import reserved_port
from enginegate.backends.openai.process import ServerProcess
from enginegate.backends.openai.spec import HOST, NO_SERVER
from enginegate.backends.openai.survey import identify, require_cache_known, require_model, survey
from enginegate.backends.openai.vocabulary import Vocabulary
from enginegate.contract import Job
from enginegate.errors import InputError, SetupError


class OpenaiBackend(Backend):
    def build(self, stage: str, folder: Path, job: Job, out: Path) -> None:
        raise ValueError(f"the openai backend has no build stage, so none named {stage}")

    def load(self, folder: Path, job: Job) -> ServerEngine:
        if (server := job.server) is None:
            raise InputError(NO_SERVER)
        key, vocabulary, process = ApiKey(server.key_variable), Vocabulary(job.source), None
        with contextlib.ExitStack() as held:
            port = held.enter_context(reserved_port()) if server.command else None
            client = Client(server.url or f"http://{HOST}:{port}", key, server.concurrency)
            held.callback(client.close)
            if server.command:
                command = server.arguments(job.settings, host=HOST, port=port, model=folder, name=job.name)
                process = ServerProcess(command, key)
                held.callback(process.stop)
                process.wait_until_healthy(client, server.health, server.start_timeout)
            try:
                dialect = identify(client, server, job.name, vocabulary)
                if process is None:
                    dialect.spare()
                require_model(dialect, job)
                require_cache_known(dialect, job)
                profile = survey(dialect, job, started_here=process is not None)
            except NoAnswer as error:
                ended = process and process.ending(patience=1)
                raise SetupError(ended or f"{error}. Start the server, or check the URL's host and port.") from None
            return ServerEngine(dialect, profile, process, held.pop_all(), server.health)
