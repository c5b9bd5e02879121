"""What `plan` and `run` find before any engine is built."""

import json

import pytest

from enginegate.artifacts.miniatures import miniature_config

ONE_CASE = "smoke: [{model: tiny}]\n"
SHAPE = "{family: llama, layers: 2, heads: 4, kv_heads: 2, hidden: 64, intermediate: 128, vocab: 256}"
LEAVES_A_MARK = "import pathlib\ndef test_it(case): pathlib.Path('ran').touch()"


@pytest.mark.parametrize("command", ["plan", "run"])
@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("prompts: a.jsonl", '{"prompt": "a"}\n{', "a.jsonl:2: not valid JSON"),
        ("prompts: a.jsonl", None, "a.jsonl: larger than the limit of 256 MiB"),
        ("tasks: [{kind: exact_match, data: a.jsonl}]", '{"prompt": "a"}', "a.jsonl:1: expected one of answer"),
        ("tasks: [{kind: exact_match, max_tokens: 1024}]", "", "no room for a prompt"),
    ],
)
def test_bad_data_stops_the_command_before_any_test(cli, suites, tmp_path, command, key, text, message):
    folder = suites(ONE_CASE + key, LEAVES_A_MARK)
    with (folder / "demo/a.jsonl").open("w") as file:
        file.truncate(2**28 + 1) if text is None else file.write(text)
    done = cli(command, "--suites", folder)
    assert (done.returncode, message in done.stderr, (tmp_path / "ran").exists()) == (2, True, False)


def test_what_is_not_read_or_will_be_cut_is_said(cli, suites):
    folder = suites(ONE_CASE + "prompts: a.csv")
    (folder / "demo/a.csv").write_text(f"My title\nid,prompt,Persona\n1,a,b\n2,{'word ' * 2000},c\n3,d")
    said = cli("plan", "--suites", folder).stdout
    assert "a.csv:2: the lines above this header are not read" in said
    assert "a.csv: not read, and so no part of a prompt: 'persona'" in said
    assert "a.csv:5: fewer cells than the header" in said
    assert "the end of prompt 2 will be cut off, since demo-tiny-float32 takes at most 1024 tokens" in said


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("miniature: lama", "models.yaml:3: models.tiny.miniature: unknown miniature 'lama'"),
        (f"miniature: lama\n    shape: {SHAPE}", "models.yaml:3: models.tiny.miniature: unknown miniature 'lama'"),
        ("source: ./gone", "models.yaml:3: models.tiny.source: "),
        ("miniature: llama\n    adapters: [{source: ./gone}]", "models.yaml:4: models.tiny.adapters: "),
        ("miniature: llama\n    adapters: [{source: demo}]", "has no adapter_config.json"),
    ],
)
def test_a_mistake_about_a_model_has_its_line(cli, suites, model, message):
    done = cli("plan", "--suites", suites(ONE_CASE, models=f"models:\n  tiny:\n    {model}"))
    assert done.returncode == 2 and message in done.stderr


def test_a_model_that_cannot_run_here_may_be_planned_but_stops_a_run(cli, suites, tmp_path):
    folder = suites(ONE_CASE, LEAVES_A_MARK, models="models: {tiny: {source: ./cut}}")
    (folder / "cut").mkdir()
    (folder / "cut/config.json").write_text(json.dumps(miniature_config("llama")))
    (folder / "cut/model.safetensors").write_text("a pointer to the weights")
    planned = cli("plan", "--suites", folder)
    assert planned.returncode == 0 and "tiny cannot run on this machine" in planned.stdout
    ran = cli("run", "--suites", folder)
    assert (ran.returncode, "is damaged" in ran.stderr, (tmp_path / "ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("tasks: [{kind: exact_match, models: moe}]", "suite.yaml:2: tasks[0].models: no case of this suite has moe"),
        (
            "tasks: [{kind: exact_match, models: moe}]\nmatrices: [{models: [tiny, moe], exclude: [{model: moe}]}]",
            "no case of this suite has moe",
        ),
    ],
)
def test_a_task_that_applies_to_nothing_is_refused(cli, suites, more, message):
    done = cli("plan", "--suites", suites(ONE_CASE + more))
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("rules: [{when: {tp: 2}, needs: {gpus: 2}}]", "rules[0].when: no case of this suite matches"),
        ("matrices: [{models: moe, axes: {tp: [1, 2]}, exclude: [{tp: 4}]}]", "exclude[0]: no case of the matrix"),
        ("matrices: [{models: moe, axes: {tp: [1, 2]}, exclude: [{pp: 1}]}]", "excludes every case"),
        ("matrices: [{models: moe, backends: openai}]", "matrices[0].backends: this is only for the openai backend"),
    ],
)
def test_another_part_that_applies_to_nothing_is_noted_and_the_file_still_opens(cli, suites, more, message):
    done = cli("plan", "--suites", suites(ONE_CASE + more))
    assert done.returncode == 0 and message in done.stdout


def test_one_that_applies_in_another_tier_or_through_a_rule_or_an_anchor_is_not(cli, suites):
    suite = """
        smoke: [{model: tiny}]
        tasks: [{kind: exact_match, models: moe}]
        matrices:
          - {models: moe, axes: {tp: [1, 2]}, exclude: &wide [{tp: 2, beams: 1}], tier: nightly, backends: trtllm}
          - {models: tiny, exclude: *wide}
        rules: [{when: {model: moe}, set: {beams: 4}}, {when: {beams: 4}, needs: {gpus: 1}}]
    """
    done = cli("plan", "--suites", suites(suite))
    assert done.returncode == 0 and "suite.yaml" not in done.stdout


def test_a_suite_with_no_server_is_left_out_on_the_openai_backend(cli, suites):
    said = cli("plan", "--suites", suites(ONE_CASE), "--backend", "openai").stdout
    assert said.startswith("left out: demo-tiny-float32: the openai backend needs a server")


@pytest.mark.parametrize("name", ["ci.yaml", "baselines.json", "durations.json"])
def test_a_file_that_is_needed_only_later_is_checked_too(cli, suites, name):
    folder = suites(ONE_CASE)
    (folder / name).write_text('{"version": 1, "typo": 2}')
    done = cli("plan", "--suites", folder)
    assert done.returncode == 2 and name in done.stderr


def test_native_steps_have_no_backend(cli):
    assert " native steps in the smoke tier;" in cli("plan", "native").stdout


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("lint/suite.yaml", "already a make target"),
        ("more/suite.yml", "would be ignored"),
        ("more/suites.yaml.txt", "would be ignored"),
    ],
)
def test_a_suite_that_make_would_pass_over_is_refused(cli, suites, file, message):
    path = suites(ONE_CASE) / file
    path.parent.mkdir()
    path.write_text(ONE_CASE)
    done = cli("plan", "--suites", path.parents[1])
    assert done.returncode == 2 and message in done.stderr
