"""How a model's folder turns texts and conversations into tokens, and tokens back into text."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import jinja2
import tokenizers
from transformers.utils import chat_template_utils

from enginegate.contract import Tokens
from enginegate.errors import InputError
from enginegate.modeling import loading
from enginegate.modeling.conversion import corpus
from enginegate.modeling.conversion.conversations import Conversation

T = TypeVar("T")
Result = TypeVar("Result")

TOKENIZER_FILE = "tokenizer.json"
_PRINTABLE_BYTES = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_OTHER_BYTES = sorted(set(range(0x100)) - set(_PRINTABLE_BYTES))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {chr(0x100 + n): b for n, b in enumerate(_OTHER_BYTES)}
"""A byte-level vocabulary writes each byte as one printable character."""


@dataclass(frozen=True)
class Refusal:
    """What stands for a result when an input was not taken. Any two are equal, whatever their words."""

    words: str = field(compare=False)
    deliberate: bool = field(default=True, compare=False)
    """False for a crash, which says nothing of what the result should be."""


class Reader:
    """A model's tokenizer and chat template, as transformers loads them from its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = loading.load_tokenizer(folder)
        self.config = loading.load_config(folder)

    @functools.cached_property
    def vocabulary(self) -> Mapping[str, int]:
        """The id of each token, in the order of the ids."""
        return dict(sorted(self.tokenizer.get_vocab().items(), key=lambda entry: (entry[1], entry[0])))

    @functools.cached_property
    def added(self) -> list[str]:
        """The tokens that are found in a text before it is split, special ones included."""
        added = self.tokenizer.get_added_vocab()
        return sorted(added, key=added.get)

    @functools.cached_property
    def special(self) -> set[int]:
        """The tokens that are marks for the model, and no text."""
        marked = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        return marked | set(self.tokenizer.all_special_ids)

    @property
    def templates(self) -> list[str]:
        """A model may have several chat templates, such as one for tools."""
        template = self.tokenizer.chat_template
        if isinstance(template, dict):
            return list(template.values())
        return [template] if template else []

    @functools.cached_property
    def steps(self) -> str | None:
        """The vocabulary and every step of the loaded tokenizer, as JSON. None if it is written in Python."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        return str(backend.to_str()) if backend else None

    @functools.cached_property
    def as_written(self) -> "WrittenTokenizer | None":
        return self._read_tokenizer_file()

    def _read_tokenizer_file(self) -> "WrittenTokenizer | None":
        """None if the model has no tokenizer.json that transformers uses."""
        if (self.folder / TOKENIZER_FILE).is_file() and hasattr(self.tokenizer, "backend_tokenizer"):
            return WrittenTokenizer(self.folder / TOKENIZER_FILE, self.tokenizer.backend_tokenizer)
        return None

    def as_a_server_may_read_it(self) -> "WrittenTokenizer | None":
        """The steps of tokenizer.json, with transformers' start and end tokens and no limit on the length."""
        written = self._read_tokenizer_file()
        if not written:
            return None
        written.steps.post_processor = self.tokenizer.backend_tokenizer.post_processor
        written.steps.no_truncation()
        return written

    def pieces(self, names: Sequence[str]) -> Iterator[str]:
        """The text that each of these tokens adds to what came before it."""
        before = self.tokenizer.tokenize("a")[-1:]
        start = self.tokenizer.convert_tokens_to_string(before)
        for name in names:
            text = self.tokenizer.convert_tokens_to_string([*before, name]).removeprefix(start)
            if corpus.BROKEN_CHARACTER in text and set(name) <= _BYTE_OF.keys():
                yield from corpus.completions(bytes(_BYTE_OF[character] for character in name))
            else:
                yield text

    def encode(self, texts: Sequence[str], marked: bool = True) -> list[Tokens | Refusal]:
        """With `marked`, the tokens that the tokenizer puts around any text are included."""

        def encode(batch: Sequence[str]) -> list[Tokens]:
            only_ids = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
            encoded = self.tokenizer(list(batch), add_special_tokens=marked, **only_ids)
            return [tuple(ids) for ids in encoded["input_ids"]]

        return _each_or_refusal(encode, texts)

    def decode(self, sequences: Sequence[Tokens], **options: bool) -> list[str | Refusal]:
        """`options` are those of transformers' `decode`."""
        return _each_or_refusal(lambda batch: [self.tokenizer.decode(list(ids), **options) for ids in batch], sequences)

    def render(self, conversation: Conversation, now: datetime) -> str | Refusal:
        """The prompt that the chat template makes of a conversation, if the clock says `now`."""
        if not self.templates:
            return Refusal("it has no chat template")
        with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: now)):
            try:
                prompt: str = self.tokenizer.apply_chat_template(
                    [dict(message) for message in conversation.messages],
                    tools=list(conversation.tools) or None,
                    add_generation_prompt=conversation.generation_prompt,
                    tokenize=False,
                    **conversation.switches,
                )
            except Exception as error:  # a template is a program, and can fail in any way
                # `raise_exception` raises this very class, and Jinja's own errors are its subclasses.
                return Refusal(str(error), deliberate=type(error) is jinja2.TemplateError)
        return prompt

    def name(self, token: int) -> str:
        """A token's id and its name in the vocabulary, for a message."""
        known = token in range(len(self.tokenizer))
        return f"{token} {self.tokenizer.convert_ids_to_tokens(token)!r}" if known else str(token)


class WrittenTokenizer:
    """A tokenizer that follows the steps in tokenizer.json, as programs other than transformers do.

    For many models transformers takes only the vocabulary from that file, and the steps from a class of its own.
    """

    def __init__(self, file: Path, loaded: Any) -> None:
        try:
            self.steps = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises no narrower class
            raise InputError(f"{file}: not a tokenizer that can be loaded: {error}.") from None
        # tokenizer_config.json has its say on these in every program.
        self.steps.add_tokens([token for _, token in sorted(loaded.get_added_tokens_decoder().items())])
        self.steps.no_padding()

    def overlong_texts(self) -> list[str]:
        """A text that is longer than the file's `truncation` allows, if it has one."""
        limit = self.steps.truncation
        return [" a" * (limit["max_length"] + 1)] if limit else []

    def encode(self, texts: Sequence[str], marked: bool = True) -> list[Tokens | Refusal]:
        def encode(batch: Sequence[str]) -> list[Tokens]:
            return [tuple(one.ids) for one in self.steps.encode_batch_fast(list(batch), add_special_tokens=marked)]

        return _each_or_refusal(encode, texts)

    def decode(self, sequences: Sequence[Tokens]) -> list[str]:
        return [self.steps.decode(list(ids), skip_special_tokens=False) for ids in sequences]


def _each_or_refusal(work: Callable[[Sequence[T]], Sequence[Result]], inputs: Sequence[T]) -> list[Result | Refusal]:
    """Do the work on all inputs at once. If that fails, find the ones at fault."""
    try:
        return list(work(inputs)) if inputs else []
    except Exception as error:  # each kind of tokenizer fails in its own way
        if len(inputs) == 1:
            return [Refusal(str(error), deliberate=False)]
    middle = len(inputs) // 2
    return _each_or_refusal(work, inputs[:middle]) + _each_or_refusal(work, inputs[middle:])
