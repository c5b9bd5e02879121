"""Bundled text. All of it is model-written for this project."""

from pathlib import Path

FOLDER = Path(__file__).parent


def passages() -> list[str]:
    """What probes are made of."""
    return _paragraphs("passages.txt")


def calibration_text() -> list[str]:
    """What quantizers calibrate on. It shares no passage with the probes."""
    return _paragraphs("calibration.txt")


def _paragraphs(name: str) -> list[str]:
    return (FOLDER / name).read_text(encoding="utf-8").strip().split("\n\n")
