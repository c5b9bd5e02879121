import json
import os
import re
from hashlib import sha256

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from enginegate.artifacts.digests import differences, key_of
from enginegate.artifacts.entry import Manifest
from enginegate.artifacts.store import Store
from enginegate.errors import SetupError


def write(text):
    return lambda out: (out / "weights").write_text(text)


def test_an_artifact_is_built_once_for_the_same_inputs(tmp_path):
    first = Store(tmp_path).get("engines", {"a": 1, "b": 2}, write("one"))
    again = Store(tmp_path).get("engines", {"b": 2, "a": 1}, write("two"))
    other = Store(tmp_path).get("engines", {"a": 1, "b": 3}, write("three"))
    assert (first.built, again.built, other.built) == (True, False, True)
    assert (again.path / "weights").read_text() == "one"


def test_a_failed_build_publishes_nothing(tmp_path):
    def fail(out):
        write("half")(out)
        raise RuntimeError("boom")

    with pytest.raises(RuntimeError):
        Store(tmp_path).get("engines", {}, fail)
    assert not list(tmp_path.rglob("weights"))


def test_a_miss_names_what_changed_against_the_nearest_entry(tmp_path):
    said = []
    store = Store(tmp_path, said.append)
    inputs = {"weights": key_of(1), "settings": {"dtype": "float16"}, "versions": {"torch": "2.11"}}
    nearest = store.get("engines", inputs, write("x"), "llama")
    store.get("engines", inputs | {"settings": {"dtype": "float32", "tp": 2}}, write("x"), "llama")
    store.get("engines", inputs | {"weights": key_of(2), "versions": {"torch": "2.13"}}, write("x"), "phi")
    store.get("engines", inputs, write("x"), "llama")
    store.get("engines", inputs | {"versions": {"torch": "2.13"}}, write("x"), "llama")
    assert len(said) == 4
    assert said[0].endswith("for llama: the first of its kind")
    assert "settings.tp: absent -> 2" in said[1]
    assert said[2].endswith("for phi: the first for this model")
    assert said[3].endswith(f'for llama: versions.torch: "2.11" -> "2.13" (against {nearest.key[:8]})')


def test_an_entry_of_the_first_release_is_still_used_but_explains_no_miss(tmp_path):
    said = []
    store = Store(tmp_path, said.append)
    manifest = store.get("engines", {"weights": key_of(1)}, write("x"), "llama").path.parent / "manifest.json"
    fields = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({name: fields[name] for name in ("version", "label", "inputs", "files")}))
    assert not store.get("engines", {"weights": key_of(1)}, write("x"), "llama").built
    store.get("engines", {"weights": key_of(2)}, write("x"), "llama")
    assert said[-1].endswith("is from an earlier release of enginegate")


NAMES = st.text("abc", min_size=1, max_size=2)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from(["", "1", "null", "absent", "é", 1e-5, 1.0]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
INPUTS = st.dictionaries(NAMES, VALUES, max_size=4)


def respelled(value):
    """The same inputs, with mappings in another order and tuples for lists."""
    if isinstance(value, dict):
        return {name: respelled(value[name]) for name in reversed(value)}
    return tuple(map(respelled, value)) if isinstance(value, list) else value


@given(INPUTS)
def test_a_key_ignores_order_and_survives_the_manifest(inputs):
    written = Manifest(version=2, label="", inputs=respelled(inputs), files={}).model_dump_json()
    assert key_of(inputs) == key_of(respelled(inputs)) == key_of(Manifest.model_validate_json(written).inputs)
    assert differences(inputs, respelled(inputs)) == []


@given(INPUTS, NAMES, VALUES, VALUES)
def test_any_changed_input_changes_the_key_and_is_named(inputs, name, old, new):
    assume(repr(old) != repr(new) and not (old == new and isinstance(old, dict | list)))
    before, after = inputs | {name: old}, inputs | {name: new}
    assert key_of(before) != key_of(after)
    assert {re.split("[.: ]", change)[0] for change in differences(before, after)} == {name}


def test_a_key_is_the_same_in_every_process_and_release():
    assert key_of({"b": [1, None], "a": "é"}) == sha256(rb'{"a": "\u00e9", "b": [1, null]}').hexdigest()[:32]


def test_the_digest_follows_content_and_not_place_or_time(tmp_path):
    store, files = Store(tmp_path / "store"), [tmp_path / name / "model.safetensors" for name in "ab"]
    for file in files:
        file.parent.mkdir()
        file.write_bytes(bytes(2**24 + 1))
    before, stat = store.digest(files[:1]), files[0].stat()
    assert before == store.digest(files[1:])
    with files[0].open("r+b") as stream:
        stream.write(b"x")
    os.utime(files[0], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert store.digest(files[:1]) != before


def test_an_unusable_store_names_the_fix(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="ENGINEGATE_CACHE"):
        Store(tmp_path / "file").get("engines", {}, write("x"))
