import pytest

from enginegate.errors import InputError
from enginegate.plan.files import YamlFile, read_text
from enginegate.plan.suite import Suite, read_catalogue
from enginegate.run.select.runners import CiFile

CLEAN = "smoke:\n  - {model: tiny, dtype: float16}\n"


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ("smoke: []\nmatrixes: []", "suite.yaml:2: matrixes: unknown key 'matrixes'. Did you mean 'matrices'?"),
        ("smoke:\n- model: tinny", "suite.yaml:2: smoke[0].model: unknown model 'tinny'. Did you mean 'tiny'?"),
        ("smoke:\n- model: tiny\n  dtype: float61", "suite.yaml:3: smoke[0].dtype: unknown dtype 'float61'"),
        ("matrices:\n- models: tiny\n  axes: {beam: [1]}", "unknown axis 'beam'. Did you mean 'beams'?"),
        ("smoke: [{model: tiny, tp: 0}]", "smoke[0].tp: expected greater than or equal to 1"),
        ("smoke: [{model: tiny, tp: yes}]", "expected a whole number, got true"),
        ("smoke: [{model: tiny, tp: 3}]", "demo-tiny-float32-tp3 is impossible: TP 3 does not divide 4"),
        ("smoke: [{model: tiny, backends: trtlm}]", "smoke[0].backends: unknown backend 'trtlm'"),
        ("smoke: [{dtype: float16}]", "name a `model`"),
        ("smoke: []\nsmoke: []", "suite.yaml:2: duplicate key 'smoke' (first on line 1)"),
        ("smoke:\n\t- model: tiny", "Use spaces, not tabs"),
        ("version: 2", "reads format version 1, not 2"),
        ("", "the file is empty"),
        ("a: &a [*a]", "suite.yaml:1: expands past the limit"),
        (
            "k0: &k0 [x]\n" + "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(9)),
            "50,000 keys and values",
        ),
        (
            "k0: &k0 [x]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(30)),
            ":20: expands past the limit of 20",
        ),
        ("a: " + "[" * 500_000, "20 levels"),
        (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 9}]", "suite.yaml:2: expands past the limit of 4,194,304 characters"),
        ("#" * 2**20 + "\n", "larger than the limit of 1 MiB"),
        ("smoke:\n- model: tiny\n  kv_cache: fp8\n  KV-cache: none", "suite.yaml:4: duplicate key 'KV-cache'"),
        ("smoke: []\ndescription: {{x}}", "suite.yaml:2: a key must be a plain name"),
        ("smoke: []\ndescription: é\x1b", "suite.yaml:2: holds the control character U+001B"),
        ("timeout: 1:30", "suite.yaml:1: timeout: expected a valid number"),
        ("timeout: .inf", "suite.yaml:1: timeout: expected a finite number"),
        ("timeout:", "suite.yaml:1: timeout: this has no value"),
        ("timeout: !!bool x", "not valid YAML"),
        (f"matrices: [{{models: tiny, axes: {{beams: {[*range(1, 500)]}, lora: {[*range(500)]}}}}}]", "past the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_gets_one_message_with_its_place(cli, suites, suite, message):
    done = cli("plan", "--suites", suites(suite))
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(" ", "\xa0").encode("utf-16"),
        CLEAN.replace("\n", "\t\r\n").encode(),
        CLEAN.replace("float16", "FP16").replace("smoke", "Smoke").replace("tiny", "Tiny").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "spelling"],
)
def test_files_as_people_save_them_give_the_same_plan(cli, suites, saved):
    folder = suites("")
    (folder / "demo" / "suite.yaml").write_bytes(saved)
    assert cli("plan", "--suites", folder).stdout.startswith("demo-tiny-float16 ")


def test_keywords_in_any_case_empty_lists_and_leading_zeros(suites):
    folder = suites(
        "description:\nrules:\nmatrices: [{models: a, tier: Nightly, axes: {beams: 010}}]\n"
        "tasks: [{kind: Summarization, data: CNN-DailyMail}]",
        models="models: {a: {miniature: Llama}, b: {source: org/name, revision: 0123456}}",
    )
    models = read_catalogue(folder)
    suite = Suite(folder / "demo", models)
    assert (models["a"].miniature, models["b"].revision) == ("llama", "0123456")
    assert [cell["beams"] for matrix in suite.matrices("nightly", "torch") for cell, _ in matrix] == [10]
    assert suite.tasks("a", "nightly")[0].data == "cnn_dailymail"
    with pytest.raises(InputError, match=r"models.yaml:1: models.b.revision: .* Put it in quotes"):
        read_catalogue(suites("", models="models: {b: {source: org/name, revision: 1.10}}"))


def test_environment_variables_may_differ_only_in_case(tmp_path):
    (tmp_path / "a.yaml").write_text("env: {no_proxy: a, NO_PROXY: b}")
    assert YamlFile.read(tmp_path / "a.yaml").data == {"env": {"no_proxy": "a", "NO_PROXY": "b"}}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Max_Batch_Size: 8", "options.yaml:2: Max_Batch_Size: the engine takes option names exactly"),
        ("max_batch_size: lots", "options.yaml:2: max_batch_size: expected a valid integer"),
        ("kv_cache_config: fp8", "options.yaml:2: kv_cache_config: kv_cache_config should be a mapping"),
    ],
)
def test_a_mistake_in_engine_options_has_its_line(cli, tmp_path, line, message):
    (tmp_path / "my options.yaml").write_text(f"dtype: FP16\n{line}")
    assert message in cli("check", tmp_path, "--engine-options", "my options.yaml").stderr


def test_unknown_names_on_the_command_line(cli):
    assert "Did you mean 'lora'?" in cli("plan", "lorra").stderr
    assert cli("plan", "--suites", "nowhere").returncode == 2
    assert cli("plan", "--backend", "troch").returncode == 2
    assert cli("run", "--backend", "trtllm").returncode == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_bom_names_the_encoding(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("\ufeff一只猫\r\nCafé".encode(encoding))
    assert read_text(tmp_path / "a.txt", 100) == "一只猫\nCafé"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("One\nCafé".encode("cp1252"), "a.txt:2: not valid UTF-8 text"),
        (b"One\nT\0wo", "a.txt:2: holds NUL bytes"),
        ("Café".encode("utf-16-le"), "a.txt:1: holds NUL bytes, as UTF-16 with no BOM does"),
        # Its first byte is NUL, so a guess would take it for big-endian and read other characters.
        ("一只猫".encode("utf-16-le"), "a.txt:1: holds NUL bytes, as UTF-16 with no BOM does"),
    ],
    ids=["code page", "nul", "utf-16", "misleading utf-16"],
)
def test_no_encoding_is_guessed(tmp_path, saved, message):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "a.txt", 100)


@pytest.mark.parametrize(
    "saved",
    [
        b"One\rTwo\r\xe9",
        b"One\rTwo\r\0",
        "\ufeff\u0a0a\u010a\r\nTwo\n\ud800x".encode("utf-16-le", "surrogatepass"),
    ],
    ids=["cr", "nul", "utf-16"],
)
def test_the_line_of_a_bad_character_is_counted_in_text_and_not_in_bytes(tmp_path, saved):
    (tmp_path / "a.txt").write_bytes(saved)
    with pytest.raises(InputError, match=r"a\.txt:3: "):
        read_text(tmp_path / "a.txt", 100)


def test_no_break_spaces_stay_in_quotes_and_in_blocks_of_text(tmp_path):
    (tmp_path / "a.yaml").write_text("é:~'1~kg'\nb:\n~~- \"~x~\"\nc: |\n~~2~kg\nd:~e".replace("~", "\xa0"), "utf-8")
    assert YamlFile.read(tmp_path / "a.yaml").data == {"é": "1\xa0kg", "b": ["\xa0x\xa0"], "c": "2\xa0kg\n", "d": "e"}


def test_a_variable_with_no_value_is_empty(tmp_path):
    (tmp_path / "ci.yaml").write_text("cpu:\n  env:\n    UV_TORCH_BACKEND:\n")
    assert CiFile.read(tmp_path).cpu.env == {"UV_TORCH_BACKEND": ""}
