"""Reads a config.json as transformers would, without importing it.

A config.json may leave out any value that is its class's default, call a dimension by its family's own name, and
keep the text model's sizes in a part of their own. `config_classes.json` holds what each of transformers' classes
says of these. `enginegate.modeling.config_classes` writes that file.
"""

import contextlib
import functools
import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enginegate.errors import InputError

TABLE = Path(__file__).with_name("config_classes.json")
_DESCRIBE = (sys.executable, "-m", "enginegate.modeling.config_classes")
_DESCRIBE_SECONDS = 120
_TEXT_KEYS = ("text_config", "llm_config", "language_config", "thinker_config")
"""Where the text model lies if its class does not say, as in models with code of their own."""
_MEDIA_PART = re.compile(r"(vision|visual|image|video|audio|speech|vq)\w*_config")
_MEDIA_TOKEN = re.compile(r"(image|video|audio)_token_(id|index)")


@dataclass(frozen=True)
class ConfigClass:
    """What one of transformers' config classes adds to a config.json."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    """The family's own name for each common one."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    images: bool = False
    """Whether it has parts for images, sound or video."""
    text_key: str | None = None
    """The key under which the text model's config lies."""
    text_type: str | None = None
    """The model type of that config, unless it names another."""


def config_class(model_type: object) -> ConfigClass:
    """The class of a model type. One that transformers does not know adds nothing."""
    name = str(model_type)
    return ConfigClass(**(_recorded()["classes"].get(name) or _installed_classes().get(name, {})))


@functools.cache
def _recorded() -> dict[str, Any]:
    return dict(json.loads(TABLE.read_text(encoding="utf-8")))


@functools.cache
def _installed_classes() -> dict[str, Any]:
    """The classes of the installed transformers, unless it is the recorded release. Asking takes a few seconds."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, subprocess.SubprocessError, OSError, ValueError):
        if importlib.metadata.version("transformers") != _recorded()["transformers"]:
            answer = subprocess.run(_DESCRIBE, capture_output=True, check=True, timeout=_DESCRIBE_SECONDS)
            return dict(json.loads(answer.stdout)["classes"])
    return {}


class TextConfig:
    """The values of the model that generates text, under transformers' common names as well as its own."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.images = False
        """Whether the whole model has parts for images, sound or video."""
        known = config_class(config.get("model_type"))
        tied = config.get("tie_word_embeddings", known.defaults.get("tie_word_embeddings"))
        while True:
            self.images |= _has_media(config, known)
            text = _text_part(config, known)
            if text is None:
                break
            config = text
            known = config_class(config.get("model_type"))
        self.model_type = str(config.get("model_type", ""))
        self._aliases = known.aliases
        self._values = self._renamed(known.defaults)
        # DBRX and MPT group some of their dimensions.
        for group in ("attn_config", "ffn_config"):
            if isinstance(config.get(group), Mapping):
                self._values |= config[group]
        self._values |= self._renamed(config)
        if tied:
            self._values["tie_word_embeddings"] = True

    def _renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._aliases.get(name, name): value for name, value in values.items()}

    def get(self, *names: str) -> Any:
        """The value of the first of these names that has one."""
        values = (self._values.get(self._aliases.get(name, name)) for name in names)
        return next((value for value in values if value is not None), None)

    def number(self, *names: str, default: int = 0) -> int:
        """The first of these that is given and not 0. Of a list with a number for each layer, the largest."""
        for name in names:
            value = self.get(name)
            numbers = value if isinstance(value, list) else [value]
            if not all(number is None or (isinstance(number, int) and number >= 0) for number in numbers):
                raise InputError(f"config.json has no whole number '{name}'. Is this a causal language model?")
            if largest := max(filter(None, numbers), default=0):
                return int(largest)
        return default

    def required(self, *names: str) -> int:
        if value := self.number(*names):
            return value
        raise InputError(f"config.json has no whole number '{names[0]}'. Is this a causal language model?")


def _text_part(config: Mapping[str, Any], known: ConfigClass) -> Mapping[str, Any] | None:
    """The config of the text model within this one, if this is not the text model itself."""
    for key in [known.text_key] if known.text_key else _TEXT_KEYS:
        if isinstance(config.get(key), Mapping):
            return {"model_type": known.text_type, **config[key]}
    if known.text_type and known.text_type != config.get("model_type"):
        # Older files, such as Qwen2-VL's, have the text model's sizes at the top.
        return {**config, "model_type": known.text_type}
    return None


def _has_media(config: Mapping[str, Any], known: ConfigClass) -> bool:
    parts = [value for name, value in config.items() if _MEDIA_PART.fullmatch(name)]
    if parts:
        return any(part is not None for part in parts)
    return known.images or any(_MEDIA_TOKEN.fullmatch(name) and config[name] is not None for name in config)
