"""The OpenAI-compatible server that a suite or `check` names."""

from enginegate.plan.records import Record


class Server(Record):
    url: str | None = None
    """A server that is already running."""
    command: tuple[str, ...] = ()
    """Starts one for each case."""
