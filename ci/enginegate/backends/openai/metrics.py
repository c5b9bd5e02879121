"""What a server says of itself in Prometheus' text format."""

from collections.abc import Mapping

from prometheus_client.parser import text_string_to_metric_families

from enginegate.backends.openai.client import Client


class Metrics:
    """One reading of a server's metrics."""

    def __init__(self, text: str) -> None:
        self._families = list(text_string_to_metric_families(text))
        self._samples = [sample for family in self._families for sample in family.samples]

    @classmethod
    def read(cls, client: Client, path: str) -> "Metrics | None":
        """None where they are not served, as behind a gateway that passes on only /v1."""
        response = client.fetch(path)
        if response.status_code != 200:
            return None
        try:
            return cls(response.text)
        except ValueError:
            return None

    def declares(self, name: str) -> bool:
        """Whether the server has such a metric, even with no value yet."""
        return any(name in (family.name, f"{family.name}_total") for family in self._families)

    def total(self, name: str) -> int | None:
        """The sum over all labels, such as those of data-parallel engines."""
        values = [sample.value for sample in self._samples if sample.name == name]
        return round(sum(values)) if values else None

    def labels(self, name: str) -> Mapping[str, str]:
        """Those of a metric whose labels describe the configuration."""
        return next((sample.labels for sample in self._samples if sample.name == name), {})
