"""Compares the tokenizer, chat template, end tokens and generation settings of two folders. It loads no weights."""

import functools
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from enginegate.contract import Evidence, TextComparison, Tokens
from enginegate.modeling.conversion import corpus, files, generation
from enginegate.modeling.conversion.conversations import Conversation, conversations
from enginegate.modeling.conversion.differences import find_difference, shorter, tell_chat, tell_decoding, tell_encoding
from enginegate.modeling.conversion.reader import TOKENIZER_FILE, Reader, Refusal

TOKENIZER = "tokenizer"
CHAT_TEMPLATE = "chat template"
"""The names of two gates."""
BROKEN_TEMPLATE = "the chat template, since the reference's fails on every test conversation"
_COPY = "the copy"
_MOMENT = datetime(2025, 3, 14, 15, 9, 26)
"""The time that both templates are told, in case they print it."""


def compare_folders(copy_folder: Path, reference_folder: Path) -> TextComparison:
    copy, reference = Reader(copy_folder), Reader(reference_folder)
    evidence = [_compare_tokenizers(copy, reference)]
    templates = _compare_templates(copy, reference)
    if templates:
        evidence.append(templates)
    evidence += [generation.compare_end_tokens(copy, reference), generation.compare_settings(copy, reference)]
    return TextComparison(tuple(evidence), unreached=() if templates else (BROKEN_TEMPLATE,))


def _compare_tokenizers(copy: Reader, reference: Reader) -> Evidence:
    added = [*reference.added, *copy.added]
    texts = ["", *corpus.everyday_texts(dict.fromkeys(added))]
    sequences = [tokens for tokens in reference.encode(texts, marked=False) if isinstance(tokens, tuple)]
    is_same = (
        copy.steps is not None and copy.steps == reference.steps and type(copy.tokenizer) is type(reference.tokenizer)
    )
    rewritten = files.rewritten(copy.folder, reference.folder)
    file_has_other_steps = TOKENIZER_FILE in rewritten and _file_has_other_steps(copy, reference)
    if is_same and not file_has_other_steps:
        # The few texts are then only for what transformers does before and after those steps.
        summary = f"the copy has the reference's vocabulary and steps, and reads {len(texts):,} texts as it does"
    else:
        only_in_copy = [name for name in copy.vocabulary if name not in reference.vocabulary]
        pieces = [*reference.pieces(list(reference.vocabulary)), *copy.pieces(only_in_copy)]
        texts += corpus.wide_texts(pieces, added)
        # A token that only one side has shows in its text, so only the ids that both have are decoded.
        shared = sorted(set(reference.vocabulary.values()) & set(copy.vocabulary.values()))
        sequences += map(tuple, corpus.in_groups(shared))
        summary = f"{len(texts):,} texts become the reference's tokens, and {len(shared):,} tokens its text"
    if rewritten:
        summary += f", although these files differ: {', '.join(rewritten)}"
    lines = _as_loaded(copy, reference, texts, sequences)
    if file_has_other_steps and not lines:
        lines = _as_written(copy, reference, texts, sequences)
    return _evidence(TOKENIZER, summary, lines or _as_configured(copy, reference))


def _file_has_other_steps(copy: Reader, reference: Reader) -> bool:
    """Whether the copy's tokenizer.json says neither what the reference's does nor what transformers makes of it."""
    if not copy.as_written or not reference.as_written:
        return False
    return copy.as_written.steps.to_str() not in (reference.as_written.steps.to_str(), copy.steps)


def _as_loaded(copy: Reader, reference: Reader, texts: Sequence[str], sequences: Sequence[Tokens]) -> list[str]:
    """The lines that tell the first difference between the two tokenizers in transformers, if there is one."""
    if encoding := find_difference(texts, copy.encode, [reference.encode], shorter):
        places = files.tokenizer_places(copy, reference, files.ENCODING_PARTS)
        return tell_encoding(encoding, _COPY, reference, copy) + _where(places)
    for skip, how in ((False, ""), (True, ", when special tokens are left out")):
        own, theirs = (functools.partial(side.decode, skip_special_tokens=skip) for side in (copy, reference))
        if decoding := find_difference(sequences, own, [theirs], shorter):
            places = files.tokenizer_places(copy, reference, files.DECODING_PARTS)
            return tell_decoding(decoding, _COPY, reference, how) + _where(places)
    return []


def _as_written(copy: Reader, reference: Reader, texts: Sequence[str], sequences: Sequence[Tokens]) -> list[str]:
    """The same for a change in tokenizer.json that transformers passes over, and other programs do not.

    Saving a tokenizer again writes transformers' own steps into that file, so those are accepted too.
    """
    own, theirs = copy.as_written, reference.as_written
    assert own and theirs
    note = f"transformers passes over this change, but a program that follows {TOKENIZER_FILE} does not."
    texts = [*texts, *own.overlong_texts()]
    if encoding := find_difference(texts, own.encode, [theirs.encode, reference.encode], shorter):
        places = files.tokenizer_places(copy, reference, files.ENCODING_PARTS, as_loaded=False)
        return [*tell_encoding(encoding, _COPY, reference, copy), note, *_where(places)]
    untidied = functools.partial(reference.decode, clean_up_tokenization_spaces=False)
    if decoding := find_difference(sequences, own.decode, [theirs.decode, untidied], shorter):
        places = files.tokenizer_places(copy, reference, files.DECODING_PARTS, as_loaded=False)
        return [*tell_decoding(decoding, _COPY, reference), note, *_where(places)]
    return []


def _as_configured(copy: Reader, reference: Reader) -> list[str]:
    """The same for two keys that transformers 5 may pass over, and that transformers 4 and llama.cpp follow."""
    tokens = reference.tokenizer("a")["input_ids"]
    marks = (
        ("add_bos_token", "start", reference.tokenizer.bos_token_id, tokens[0]),
        ("add_eos_token", "end", reference.tokenizer.eos_token_id, tokens[-1]),
    )
    for key, name, mark, found in marks:
        stated = files.changed_setting(copy, reference, key)
        if mark is not None and stated is not None and bool(stated) != (found == mark):
            does = f"adds the {name} token to" if stated else f"leaves the {name} token off"
            told = f"in a program that follows tokenizer_config.json, the copy {does} every text, unlike the reference."
            return [told, *_where([f"tokenizer_config.json, key {key}"])]
    return []


def _compare_templates(copy: Reader, reference: Reader) -> Evidence | None:
    """None if the reference's template gives nothing to compare with."""
    if not reference.templates and not copy.templates:
        return Evidence(CHAT_TEMPLATE, "neither the copy nor the reference has one")

    def prompts(model: Reader, batch: Sequence[Conversation]) -> list[str | Refusal]:
        return [model.render(conversation, _MOMENT) for conversation in batch]

    chats = conversations([*reference.templates, *copy.templates], lambda chat: reference.render(chat, _MOMENT))
    own, theirs = (functools.partial(prompts, side) for side in (copy, reference))
    if difference := find_difference(chats, own, [theirs], Conversation.simpler):
        lines = tell_chat(difference, _COPY) + _where(files.template_places(copy, reference))
        return _evidence(CHAT_TEMPLATE, "", lines)
    rendered = sum(isinstance(prompt, str) for prompt in theirs(chats))
    return Evidence(CHAT_TEMPLATE, f"{rendered} conversations become the reference's prompts") if rendered else None


def _where(places: Sequence[str]) -> list[str]:
    return [f"It differs in {place}" for place in places]


def _evidence(gate: str, summary: str, lines: Sequence[str]) -> Evidence:
    return Evidence(gate, summary, ("\n".join(lines),) if lines else ())
