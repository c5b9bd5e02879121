"""What ends a model's output, and the settings with which it generates unless a request says otherwise."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from enginegate.artifacts.model_files import read_json
from enginegate.contract import Evidence
from enginegate.modeling import loading
from enginegate.modeling.conversion.files import token_file
from enginegate.modeling.conversion.reader import Reader

END_TOKENS = "end tokens"
GENERATION_SETTINGS = "generation settings"
"""The names of two gates."""
_FILE = "generation_config.json"
_END_KEY = "eos_token_id"
_DEFAULTS: dict[str, Any] = {
    "do_sample": False,
    "early_stopping": False,
    "renormalize_logits": False,
    "remove_invalid_values": False,
    "token_healing": False,
    "top_k": 50,
    "max_length": 20,
    **dict.fromkeys(("temperature", "top_p", "typical_p", "guidance_scale", "length_penalty"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("max_new_tokens", "max_time", "stop_strings", "top_h", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}
"""Each setting that can change an output, with the value that leaving it out stands for."""
_UNORDERED = (
    *("stop_strings", "bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("sequence_bias", "forced_eos_token_id"),
)


def stated_settings(folder: Path) -> dict[str, Any]:
    """The settings that the model's files give a value, each in one spelling."""
    content = read_json(folder / _settings_file(folder))
    stated = {key: content[key] for key in _DEFAULTS if content.get(key) not in (None, [], {})}
    for key in stated.keys() & _UNORDERED:
        stated[key] = sorted(_listed(stated[key]), key=str)
    return stated


def other_than_default(stated: dict[str, Any]) -> list[str]:
    return [key for key, value in stated.items() if value != _DEFAULTS[key]]


def end_tokens(model: Reader) -> set[int]:
    """The tokens at which every engine should stop."""
    return set(loading.end_tokens(model.folder, model.config))


def possible_end_tokens(model: Reader) -> set[int]:
    """Those, and the ones that config.json and the tokenizer name, at which some engines stop too."""
    return end_tokens(model) | _in_config(model) | set(_listed(model.tokenizer.eos_token_id))


def compare_settings(copy: Reader, reference: Reader) -> Evidence:
    own, theirs = stated_settings(copy.folder), stated_settings(reference.folder)
    problems = []
    for key, default in _DEFAULTS.items():
        if own.get(key, default) != theirs.get(key, default):
            values = f"{_setting(theirs, key)} in the reference, {_setting(own, key)} in the copy"
            problems.append(f"{_place(copy, reference)}, key {key}: {values}")
    if problems:
        problems[0] = f"a request that leaves a setting out gets another value from the copy. See {problems[0]}"
    return Evidence(GENERATION_SETTINGS, f"all {len(_DEFAULTS)} are the reference's", tuple(problems))


def compare_end_tokens(copy: Reader, reference: Reader) -> Evidence:
    summary = f"outputs end where the reference's do, at {named(end_tokens(reference), reference)}"
    return Evidence(END_TOKENS, summary, tuple(_end_problems(copy, reference))[:1])


def tell_ends(who: str, gained: set[int], lost: set[int], names: Reader) -> str:
    """`who` stops at `gained` and not at `lost`, unlike the reference."""
    sentences = []
    if gained:
        sentences.append(f"{who} ends an output at {named(gained, names)}, where the reference goes on.")
    if lost:
        sentences.append(f"{who} goes on past {named(lost, names)}, where the reference ends an output.")
    return " Also, ".join(sentences)


def named(tokens: Iterable[int], names: Reader) -> str:
    return " and ".join(f"token {names.name(token)}" for token in _in_order(tokens)) or "no token"


def _end_problems(copy: Reader, reference: Reader) -> Iterator[str]:
    """Engines take end tokens from three files. The one that counts most comes first."""
    own, theirs = end_tokens(copy), end_tokens(reference)
    if own != theirs:
        values = f"{_in_order(theirs)} in the reference, {_in_order(own)} in the copy"
        told = tell_ends("the copy", own - theirs, theirs - own, reference)
        yield f"{told}\nIt differs in {_place(copy, reference)}, key {_END_KEY}: {values}"
    if _hides_its_ends(copy) and not _hides_its_ends(reference):
        yield (
            f"the copy's {_FILE} has no key {_END_KEY}, so transformers goes on past {named(theirs, reference)}. "
            "It reads config.json only if that file is missing."
        )
    own_end, their_end = copy.tokenizer.eos_token, reference.tokenizer.eos_token
    if own_end != their_end:
        yield (
            "the copy's tokenizer names another end token, at which servers end an output.\n"
            f"It differs in {token_file(copy.folder)}, key eos_token: "
            f"{their_end!r} in the reference, {own_end!r} in the copy"
        )
    if gained := _in_config(copy) - possible_end_tokens(reference):
        values = f"{sorted(_in_config(reference))} in the reference, {sorted(_in_config(copy))} in the copy"
        told = tell_ends("on some servers the copy", gained, set(), reference)
        yield f"{told}\nIt differs in config.json, key {_END_KEY}: {values}"


def _hides_its_ends(model: Reader) -> bool:
    """Whether the model has end tokens, and a generation_config.json that names none."""
    file = model.folder / _FILE
    return bool(end_tokens(model)) and file.is_file() and read_json(file).get(_END_KEY) is None


def _in_config(model: Reader) -> set[int]:
    configs = (model.config, model.config.get_text_config())
    return {token for config in configs for token in _listed(getattr(config, _END_KEY, None))}


def _settings_file(folder: Path) -> str:
    return _FILE if (folder / _FILE).is_file() else "config.json"


def _place(copy: Reader, reference: Reader) -> str:
    """The file that holds the settings."""
    own, theirs = _settings_file(copy.folder), _settings_file(reference.folder)
    if own == theirs:
        return own
    return f"{_FILE}, which only {'the copy' if own == _FILE else 'the reference'} has"


def _setting(stated: dict[str, Any], key: str) -> str:
    if key in stated:
        return json.dumps(stated[key], ensure_ascii=False)
    return "not set" if _DEFAULTS[key] is None else f"not set (so {json.dumps(_DEFAULTS[key])})"


def _in_order(tokens: Iterable[int]) -> list[int]:
    """By size, even if a careless file has a text among them."""
    return sorted(tokens, key=lambda token: (len(str(token)), str(token)))


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
