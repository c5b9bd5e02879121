"""The recording as a file.

`enginegate run --record` wrote v1/recording.zip from the suite beside it, and mpirun's logs were then emptied. It is
never written again.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from enginegate.errors import InputError
from enginegate.run.deferral.archive import Recording

V1 = Path(__file__).with_name("v1")
SAMPLE = V1 / "recording.zip"
MANIFEST = "enginegate-recording.json"


@pytest.fixture
def rewritten(tmp_path):
    """Copies the sample, after a function has changed its manifest and its other members."""

    def rewritten(change):
        with zipfile.ZipFile(SAMPLE) as sample:
            members = {name: sample.read(name) for name in sample.namelist()}
        manifest = json.loads(members.pop(MANIFEST))
        change(manifest, members)
        with zipfile.ZipFile(tmp_path / "changed.zip", "w") as changed:
            for name, content in ({MANIFEST: json.dumps(manifest)} | members).items():
                changed.writestr(name, content)
        return tmp_path / "changed.zip"

    return rewritten


def test_a_recording_of_version_1_is_judged(cli, tmp_path):
    done = cli("judge", SAMPLE, "--suites", V1 / "suites")
    summary = json.loads((tmp_path / "reports/summary.json").read_text())
    assert (done.returncode, summary["counts"]["passed"]) == (3, 6), done.stdout + done.stderr
    assert "exact match: 0.0 against the reference's 0.0 on 4 examples" in done.stdout  # its weights are random
    gates = {finding["gate"] for check in summary["cases"] for finding in check["findings"]}
    assert gates >= {"fidelity", "adapter", "logits processor", "quality", "scales"}
    first = summary["cases"][0]
    assert first["stages"]["build"] and first["stages"]["control"] == first["judging"]["stages"]["control"] > 0
    (run,) = summary["runs"]
    assert (run["command"][1], run["judged_by"]["command"][1], run["not_judged"]) == ("run", "judge", False)
    assert all((tmp_path / "reports" / log).is_file() for check in summary["cases"] for log in check["logs"])


def test_the_reference_can_be_required_to_have_a_gpu(cli):
    done = cli("judge", SAMPLE, "--suites", V1 / "suites", "--require", "gpu")
    assert (done.returncode, "needs 1 GPU for its reference" in done.stderr) == (3, True), done.stderr


def _without_a_check(manifest, members):
    del members[next(name for name in members if name.startswith("checks/"))]


def _with_short_arrays(manifest, members):
    members.update({name: content[:8] for name, content in members.items() if name.endswith(".arrays")})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(version=2), "of version 2, and this release reads 1. Upgrade"),
        (lambda manifest, _: manifest.pop("version"), "it has no version"),
        (lambda manifest, _: manifest.pop("stopped"), "stopped: Field required"),
        (lambda manifest, _: manifest["plan"]["cases"][0]["settings"].update(later=1), "cannot read"),
        (lambda manifest, _: manifest["plan"].update(cases=[]), "has no case"),
        (lambda manifest, _: manifest.update(folders=[]), "is damaged"),
        (lambda _, members: members.update({"logs/../../outside": b""}), "has a member named"),
        (_without_a_check, "is damaged"),
        (_with_short_arrays, "is damaged"),
        (
            lambda manifest, _: manifest["plan"]["cases"][0]["model"].update(trust_remote_code=True),
            "add --trust-remote",
        ),
        (lambda manifest, _: manifest.update(carried=[]), "so copy it. Name it with --"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(cli, rewritten, change, message):
    done = cli("judge", rewritten(change), "--suites", V1 / "suites")
    assert (done.returncode, message in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr


def test_a_catalogue_trusts_only_the_code_in_its_own_folders(cli, rewritten, tmp_path, monkeypatch):
    monkeypatch.setattr("enginegate.run.deferral.judging.JudgingRun.execute", lambda run: 0)
    suites = Path(shutil.copytree(V1 / "suites", tmp_path / "trusting"))
    entry = {"source": str(V1 / "model"), "trust_remote_code": True}
    (suites / "models.yaml").write_text(json.dumps({"models": {"tiny": entry}}))

    def trusting(manifest, members):
        manifest["plan"]["cases"][0]["model"]["trust_remote_code"] = True

    def with_no_carried_checkpoint(manifest, members):
        trusting(manifest, members)
        model, checkpoint, _ = (folder["path"].encode() for folder in manifest["folders"])
        members.update({name: content.replace(checkpoint, model) for name, content in members.items()})

    copy = shutil.copytree(V1 / "model", tmp_path / "copy")
    for change, flags, code in [
        (with_no_carried_checkpoint, [], 0),
        (with_no_carried_checkpoint, ["--model", copy], 2),
        (trusting, [], 2),
        (trusting, ["--trust-remote-code"], 0),
    ]:
        done = cli("judge", rewritten(change), "--suites", suites, *flags)
        assert (done.returncode, "add --trust-remote-code" in done.stderr) == (code, code == 2), done.stderr


def test_the_entries_of_directories_are_passed_over(rewritten, tmp_path):
    recording = Recording(rewritten(lambda _, members: members.update({"logs/": b"", "folders/0/": b""})))
    recording.unpack_logs(tmp_path / "logs")
    folder = recording.unpack_folder(recording.manifest.carried[0], tmp_path)
    recording.close()
    assert any((tmp_path / "logs").iterdir()) and any(folder.glob("*.safetensors"))


def test_a_cut_or_a_changed_byte_is_refused_unless_it_changes_no_member(tmp_path):
    whole = SAMPLE.read_bytes()
    file = tmp_path / "damaged.zip"

    def members(path):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    for place in [*range(0, len(whole), len(whole) // 20), *range(len(whole) - 1500, len(whole), 37)]:
        file.write_bytes(whole[:place])
        with pytest.raises(InputError):
            Recording(file)
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            Recording(file).close()
        except InputError:
            continue
        assert members(file) == members(SAMPLE)


def test_a_foreign_file_is_refused_and_never_overwritten(cli, tmp_path):
    weights = Path(shutil.copy(V1 / "model/model.safetensors", tmp_path))
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as other:
        other.writestr("data.pkl", b"")
    for file, message in [(weights, "not a recording"), ("other.zip", "not a recording"), ("absent", "cannot be read")]:
        done = cli("judge", file)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert "is no recording" in cli("check", V1 / "model", "--record", weights).stderr
    assert weights.read_bytes() == (V1 / "model/model.safetensors").read_bytes()


def test_an_earlier_recording_does_not_outlive_a_command_that_fails(cli, tmp_path):
    earlier = Path(shutil.copy(SAMPLE, tmp_path))
    with pytest.raises(SystemExit):
        cli("check", V1 / "model", "--record", earlier, "--no-such-flag")
    assert not earlier.exists()


def test_another_model_is_refused(cli, edited):
    model = V1 / "model"
    retokenized = edited(model)
    with (retokenized / "tokenizer.json").open("a") as file:
        file.write(" ")
    for arguments, message in [
        (["--model", edited(model, rms_norm_eps=0.1)], "has another config.json"),
        (["--model", retokenized], "has another tokenizer.json"),
        (["--model", edited(model, lambda weights: weights["model.norm.weight"].mul_(2))], "has other weights"),
        (["--model", model, "--checkpoint", model], "--checkpoint"),
        (["--reference", model], "nothing in the recording is judged with a separate reference"),
        ([], "Name it with --model"),
    ]:
        done = cli("judge", SAMPLE, *arguments)
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr
