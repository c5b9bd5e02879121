import pytest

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
        ("a: &a [*a]", "expands past the limit"),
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


def test_unknown_names_on_the_command_line(cli):
    assert "Did you mean 'lora'?" in cli("plan", "lorra").stderr
    assert cli("plan", "--suites", "nowhere").returncode == 2
    assert cli("plan", "--backend", "troch").returncode == 2
    assert cli("run", "--backend", "trtllm").returncode == 3
