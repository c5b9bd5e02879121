"""Careless and harmless copies of a model's tokenizer, chat template and generation files."""

import json
import shutil

import pytest
import transformers

from enginegate.modeling.conversion import corpus
from enginegate.modeling.conversion.folders import compare_folders

REST = r"| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
PATTERN = r" ?\p{Lu}*[\p{Ll}\p{Lo}\p{M}]+| ?\p{Lu}+|\p{N}{1,3}" + REST
TEMPLATE = """{{ bos_token }}Today is {{ strftime_now('%d %b %Y, %H:%M:%S.%f') }}.
{% if tools %}{% for tool in tools %}{{ tool | tojson }}{% endfor %}{% endif %}
{% for m in messages %}
{% if m.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
[{{ m.role }}]{{ m.content }}
{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{% endfor %}
{% set effort = effort | default('low') %}{% if effort == 'high' %}Think hard.{% endif %}
{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}[plainly]{% endif %}{% endif %}"""


def change(name, edit):
    def apply(folder):
        content = json.loads((folder / name).read_text())
        edit(content)
        (folder / name).write_text(json.dumps(content))

    return apply


def update(name, **values):
    return change(name, lambda content: content.update(values))


def steps(**values):
    return update("tokenizer.json", **values)


def settings(**values):
    return update("generation_config.json", **values)


def split_by(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return steps(pre_tokenizer={"type": "Sequence", "pretokenizers": [split, to_bytes]})


def template(*replacements):
    def apply(folder):
        text = TEMPLATE
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        (folder / "chat_template.jinja").write_text(text)

    return apply


def without(name):
    return lambda folder: (folder / name).unlink()


def added(**values):
    return change("tokenizer.json", lambda content: content["added_tokens"][-1].update(values))


def swap_ids(content):
    vocab = content["model"]["vocab"]
    first, second = list(vocab)[-2:]
    vocab[first], vocab[second] = vocab[second], vocab[first]


def add_camel_merge(content):
    vocab = content["model"]["vocab"]
    vocab["aB"] = len(vocab)
    content["model"]["merges"].append(["a", "B"])


def move_template(folder):
    update("tokenizer_config.json", chat_template=(folder / "chat_template.jinja").read_text())(folder)
    (folder / "chat_template.jinja").unlink()


def save_again(folder):
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    transformers.GenerationConfig.from_pretrained(folder).save_pretrained(folder)


def reorder_keys(folder):
    for file in folder.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True, indent=3))


def copied(folder, to, *edits):
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("*.safetensors"))
    for edit in edits:
        edit(to)
    return to


def failures(copy, reference):
    return {one.gate: "\n".join(one.problems) for one in compare_folders(copy, reference).evidence if one.problems}


@pytest.fixture(scope="module", autouse=True)
def fewer_characters():
    """These tests' tokenizers need only the first blocks of Unicode. test_checking.py runs the whole corpus."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "_LAST_CODE_POINT", 0x3FF)
        yield


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    sampling = settings(do_sample=True, temperature=0.6, suppress_tokens=[7, 8])
    edits = (change("tokenizer.json", add_camel_merge), steps(normalizer={"type": "NFC"}), split_by(PATTERN))
    return copied(llama, tmp_path_factory.mktemp("conversion") / "original", *edits, template(), sampling)


CARELESS = {
    "tokenizer": {
        "dropped normalizer": (steps(normalizer=None), "tokenizer.json, key normalizer"),
        "other normalizer": (steps(normalizer={"type": "NFKC"}), '{"type": "NFC"} in the reference'),
        "digits one by one": (split_by(PATTERN.replace("{1,3}", "")), "the text '00' into"),
        "case not split": (split_by(r" ?[\p{L}\p{M}]+|\p{N}{1,3}" + REST), "pretokenizers[0].pattern.Regex"),
        "missing merge": (change("tokenizer.json", lambda c: c["model"]["merges"].pop(-2)), "key model.merges"),
        "swapped ids": (change("tokenizer.json", swap_ids), "key model.vocab"),
        "no start token": (steps(post_processor=None), "key post_processor"),
        "lost added token": (change("tokenizer.json", lambda c: c["added_tokens"].pop()), "only the reference has"),
        "token eats spaces": (added(lstrip=True), ".lstrip: false in the reference"),
        "token not special": (added(special=False), "when special tokens are left out"),
        "gained added token": (update("tokenizer_config.json", pad_token="<fill>"), "the text '<fill>' into"),
        "specials split": (update("tokenizer_config.json", split_special_tokens=True), "key split_special_tokens"),
        "other decoder": (steps(decoder={"type": "Fuse"}), "tokenizer.json, key decoder"),
    },
    "chat template": {
        "lost": (without("chat_template.jinja"), "chat_template.jinja: only the reference has it"),
        "broken": (template("{% endfor %}\n{% set", "{% set"), "an error: "),
        "no system turn": (template("in messages", "in messages if m.role != 'system'"), '"role": "system"'),
        "no tools": (template("{% if tools %}", "{% if false %}"), "with the tools "),
        "no tool results": (template("in messages", "in messages if m.role != 'tool'"), '[{"role": "tool"'),
        "one call only": (template("m.tool_calls or []", "(m.tool_calls or [])[:1]"), "get_tide"),
        "escaped arguments": (template("arguments | tojson", "arguments | tojson(ensure_ascii=true)"), "Rhône"),
        "always prompts": (template("if add_generation_prompt", "if true"), "add_generation_prompt=false"),
        "switch ignored": (template("enable_thinking is false", "false"), "enable_thinking=false"),
        "level ignored": (template("effort == 'high'", "false"), 'effort="high"'),
        "trims": (template("m.content", "m.content | trim"), "It differs in chat_template.jinja"),
        "takes anything": (template("not loop.first", "false"), "system comes first"),
        "other start": (update("tokenizer_config.json", bos_token="<|pad|>"), "tokenizer_config.json, key bos_token"),
    },
    "end tokens": {
        "gained": (settings(eos_token_id=[2, 5, 300]), "ends an output at token 300"),
        "lost": (settings(eos_token_id=2), "goes on past token 5 '<|turn|>'"),
        "the tokenizer's": (update("tokenizer_config.json", eos_token="<|turn|>"), "key eos_token: '<|end|>' in"),
        "gained in config.json": (update("config.json", eos_token_id=300), "config.json, key eos_token_id"),
    },
    "generation settings": {
        "temperature": (settings(temperature=0.7), "key temperature: 0.6 in the reference, 0.7 in the copy"),
        "greedy": (settings(do_sample=None, temperature=None), "key do_sample: true in the reference, not set"),
        "penalty": (settings(repetition_penalty=1.1), "generation_config.json, key repetition_penalty"),
        "stop string": (settings(stop_strings="\n"), "key stop_strings"),
    },
}
HARMLESS = {
    "saved again": save_again,
    "keys reordered": reorder_keys,
    "template moved": move_template,
    "template reformatted": template("{{ m.content }}", "{# text #}{{- '' ~ m['content'] }}", "tool in", "tool  in"),
    "pattern rewritten": split_by(PATTERN.replace(r"\p{N}{1,3}", r"\p{N}\p{N}?\p{N}?")),
    "lists reordered": settings(eos_token_id=[5, 2, 2], suppress_tokens=[8, 7]),
    "defaults written out": settings(top_p=1.0, top_k=50, min_p=0.0, bad_words_ids=None, transformers_version="4.40"),
    "other padding": update("tokenizer_config.json", pad_token="<|end|>", padding_side="left", model_max_length=512),
}


@pytest.mark.parametrize(("gate", "name"), [(gate, name) for gate, edits in CARELESS.items() for name in edits])
def test_a_careless_copy_fails_and_the_difference_is_named(original, tmp_path, gate, name):
    edit, words = CARELESS[gate][name]
    found = failures(copied(original, tmp_path / "copy", edit), original)
    assert list(found) == [gate] and words in found[gate], found


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_rewrite_passes(original, tmp_path, name):
    assert failures(copied(original, tmp_path / "copy", HARMLESS[name]), original) == {}


def test_one_end_token_may_be_a_number_or_a_list_but_must_be_there(original, tmp_path):
    reference = copied(original, tmp_path / "reference", settings(eos_token_id=2))
    assert failures(copied(reference, tmp_path / "list", settings(eos_token_id=[2])), reference) == {}
    unnamed = copied(reference, tmp_path / "none", settings(eos_token_id=None))
    assert "has no key eos_token_id" in failures(unnamed, reference)["end tokens"]


def test_a_template_that_knows_no_tools_need_not_fail_on_them_in_the_same_way(original, tmp_path):
    def saying(turn):
        return template(TEMPLATE, "{% for m in messages %}" + turn + "{% endfor %}")

    reference = copied(original, tmp_path / "reference", saying("[{{ m.role }}]{{ m.content }}"))
    copy = copied(original, tmp_path / "copy", saying("{{ '[' + m['role'] + ']' + m['content'] }}"))
    assert failures(copy, reference) == {}


def test_a_merge_is_missed_even_where_whole_words_are_looked_up_first(original, tmp_path):
    whole_words = change("tokenizer.json", lambda content: content["model"].update(ignore_merges=True))
    reference = copied(original, tmp_path / "reference", whole_words)
    copy = copied(reference, tmp_path / "copy", change("tokenizer.json", lambda c: c["model"]["merges"].pop(-2)))
    assert "key model.merges: only the reference has" in failures(copy, reference)["tokenizer"]


def test_a_step_that_transformers_replaces_with_its_own_still_counts(original, tmp_path):
    reference = copied(original, tmp_path / "ref", update("tokenizer_config.json", tokenizer_class="GPT2Tokenizer"))
    found = failures(copied(reference, tmp_path / "copy", steps(normalizer={"type": "Lowercase"})), reference)
    assert "tokenizer.json, key normalizer" in found["tokenizer"]
    assert failures(copied(reference, tmp_path / "saved", save_again), reference) == {}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (steps(post_processor=None), "tokenizer.json, key post_processor"),
        (steps(truncation={"max_length": 4000, "strategy": "LongestFirst", "stride": 0}), "key truncation"),
        (update("tokenizer_config.json", add_eos_token=True), "key add_eos_token"),
    ],
)
def test_so_do_the_marks_around_a_text_and_a_limit_on_its_length(original, tmp_path, edit, words):
    reference = copied(original, tmp_path / "ref", update("tokenizer_config.json", tokenizer_class="GPTNeoXTokenizer"))
    assert words in failures(copied(reference, tmp_path / "copy", edit), reference)["tokenizer"]
    assert failures(copied(reference, tmp_path / "saved", save_again), reference) == {}


@pytest.mark.parametrize(
    ("plain", "knowing", "words"),
    [
        ("[{{ m.role }}]", "[{{ 'tool' if m['role'] in ['ipython'] else m.role }}]", "ipython"),
        (
            "call.function.arguments | tojson",
            "call.function.arguments if call.function.arguments is string else call.function.arguments | tojson",
            "get_tide",
        ),
        ("tool | tojson", "tool | tojson | replace('array', 'list')", "book_trip"),
    ],
)
def test_a_form_that_only_some_templates_know_is_tried_on_those(original, tmp_path, plain, knowing, words):
    reference = copied(original, tmp_path / "reference", template(plain, knowing))
    assert words in failures(original, reference)["chat template"]


def test_a_reference_whose_template_never_works_is_listed_as_not_reached(original, tmp_path):
    broken = copied(original, tmp_path / "broken", template("{% endfor %}\n{% set", "{% set"))
    comparison = compare_folders(original, broken)
    assert "chat template" not in [one.gate for one in comparison.evidence]
    assert "fails on every test conversation" in comparison.unreached[0]


@pytest.mark.parametrize("piece", [b"\xe4\xb8", b" \xf0\x9f", b"\xad\xe6", b"\x98\x80", b"\x9f\x98\x80a", b"\xe0"])
def test_a_token_that_is_part_of_a_character_gets_texts_that_hold_it(piece):
    texts = list(corpus.completions(piece))
    assert texts and all(piece in text.encode() for text in texts)
