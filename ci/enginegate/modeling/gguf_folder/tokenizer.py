"""The tokenizer and the generation settings that a GGUF file describes, as llama.cpp understands them."""

from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from enginegate.errors import InputError, SetupError
from enginegate.modeling.gguf_folder.header import Header

_SPACE = "\u2581"
"""How SentencePiece spells one."""
_AS_GPT2 = ("gpt-2", "phi-2", "mpt", "olmo", "exaone4")
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
"""These split off each digit, and then go on as GPT-2 does."""
_AS_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "pixtral", "tekken")
"""These take a word whole if the vocabulary has it, and begin with BOS unless the file says otherwise."""
_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def make_tokenizer(header: Header) -> Any:
    model = header.get("tokenizer.ggml.model")
    tokens = header.get("tokenizer.ggml.tokens")
    kinds = header.get("tokenizer.ggml.token_type", [TokenType.NORMAL] * len(tokens))
    # A converter pads the list to the embedding's size, with tokens that spell nothing.
    while len(tokens) > 1 and kinds[len(tokens) - 1] == TokenType.UNUSED:
        tokens.pop()
    if model == "gpt2":
        tokenizer = _byte_level(header, tokens)
    elif model == "llama":
        tokenizer = _sentencepiece(header, tokens)
    else:
        raise header.refusal(f"the tokenizer {model}")
    tokenizer.add_tokens(_whole_tokens(header, tokens, kinds))

    named = {}
    for role, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
        token = token_id(header, key)
        # To transformers, a token with a role is also a special one.
        if token is not None and token < len(tokens) and kinds[token] != TokenType.NORMAL:
            named[f"{role}_token"] = tokens[token]
    tokenizer.post_processor = _marks(header, tokens)
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, clean_up_tokenization_spaces=False, **named)
    made.chat_template = _chat_templates(header, made)
    return made


def token_id(header: Header, role: str) -> int | None:
    """The token with a role such as `bos`, if there is one."""
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if header.get("tokenizer.ggml.model") == "llama" else {}
    token: int | None = header.get(f"tokenizer.ggml.{role}_token_id", defaults.get(role))
    if token is not None and not 0 <= token < header.tensors["token_embd.weight"].shape[0]:
        return defaults.get(role)  # as llama.cpp does
    return token


def generation_config(header: Header) -> dict[str, Any]:
    ends = dict.fromkeys(token_id(header, role) for role in ("eos", "eot", "eom"))
    config = {"bos_token_id": token_id(header, "bos"), "eos_token_id": [end for end in ends if end is not None] or None}
    settings: dict[str, Any] = {}
    for key, name in _SAMPLING_KEYS.items():
        if (value := header.get(f"general.sampling.{key}", None)) is not None:
            settings |= {"do_sample": True, name: value}
    if penalty := header.get("general.sampling.penalty_repeat", None):
        settings["repetition_penalty"] = penalty
    return config | settings


def _byte_level(header: Header, tokens: list[str]) -> Any:
    name = header.get("tokenizer.ggml.pre", "default")
    splits = _transformers_tables().GGUF_PRE_TOKENIZER_SPLITS
    steps: list[Any] = []
    if name in _SINGLE_DIGITS:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif name in splits:
        steps.append(pre_tokenizers.Split(Regex(splits[name]), behavior="isolated"))
    elif name not in _AS_GPT2:
        raise header.refusal(f"the pre-tokenizer {name}")
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in splits))
    merges = [tuple(merge.split(" ", 1)) for merge in header.get("tokenizer.ggml.merges")]
    tokenizer = _merging(header, tokens, merges, ignore_merges=name in _AS_LLAMA3)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(header: Header, tokens: list[str]) -> Any:
    """llama.cpp puts the first space before each run of plain text, and so after each special token too."""
    scores = header.get("tokenizer.ggml.scores", [0.0] * len(tokens))
    merges = _transformers_tables().get_merges({"tokens": tokens, "scores": scores})
    tokenizer = _merging(header, tokens, merges, byte_fallback=True)
    reading: list[Any] = [normalizers.Replace(" ", _SPACE)]
    spelling: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if header.get("tokenizer.ggml.add_space_prefix", True):
        reading.insert(0, normalizers.Prepend(_SPACE))
        spelling.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(reading)
    tokenizer.decoder = decoders.Sequence(spelling)
    return tokenizer


def _merging(header: Header, tokens: list[str], merges: list[Any], **options: bool) -> Any:
    try:
        return Tokenizer(models.BPE({text: token for token, text in enumerate(tokens)}, merges, **options))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{header.file}: its merges do not fit its tokens ({error}). Convert it again.") from None


def _whole_tokens(header: Header, tokens: list[str], kinds: list[int]) -> list[Any]:
    """The tokens that are looked for in a text before it is split."""
    # llama.cpp knows Phi-3 by its name, and lets that model's tokens swallow the spaces after them.
    strips = "phi3" in header.get("general.name", "").lower().replace("phi-3", "phi3")
    return [
        AddedToken(
            text,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, kind in zip(tokens, kinds, strict=False)
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    ]


def _marks(header: Header, tokens: list[str]) -> Any:
    """What is put before and after every text."""
    begins = header.get("tokenizer.ggml.model") == "llama" or header.get("tokenizer.ggml.pre", "") in _AS_LLAMA3
    template = ["$A"]
    marks = []
    for role, default, place in (("bos", begins, 0), ("eos", False, 2)):
        if not header.get(f"tokenizer.ggml.add_{role}_token", default):
            continue
        token = token_id(header, role)
        if token is None:
            raise header.refusal(f"add_{role}_token and no {role}_token_id")
        template.insert(place, tokens[token])
        marks.append((tokens[token], token))
    return processors.TemplateProcessing(single=template, special_tokens=marks)


def _chat_templates(header: Header, tokenizer: Any) -> str | dict[str, str] | None:
    default = header.get("tokenizer.chat_template", None)
    if not default:
        return None
    if for_tools := header.get("tokenizer.chat_template.tool_use", None):
        return {"default": _with_bos(default, tokenizer), "tool_use": _with_bos(for_tools, tokenizer)}
    return _with_bos(default, tokenizer)


def _with_bos(template: str, tokenizer: Any) -> str:
    """If texts begin with BOS, llama.cpp begins chats with it too. transformers leaves that to the template."""
    if tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        return template
    chat = [{"role": "user", "content": "Hello"}]
    try:
        prompt = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    except Exception:  # a template may raise anything, and the checks that use it will say so
        return template
    return template if prompt.startswith(tokenizer.bos_token) else "{{ bos_token }}" + template


def _transformers_tables() -> Any:
    try:
        from transformers.integrations.gguf import gguf_tokenizer_mapping
    except ImportError:
        raise SetupError(
            f"transformers {transformers.__version__} is too old to read a GGUF file's tokenizer. "
            "Install enginegate with its `gguf` extra."
        ) from None
    return gguf_tokenizer_mapping
