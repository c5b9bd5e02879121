from enginegate.plan.settings import Settings


def test_builds_are_shared_by_content_and_only_by_content(open_case, llama, edited):
    def built(folder, dtype="bfloat16", **settings):
        return open_case(folder).artifacts.engine(Settings(dtype=dtype, **settings))

    assert built(edited(llama), tp=2, beams=4) == built(llama)
    others = [
        built(llama, dtype="float16"),
        built(llama, quant="fp8"),
        built(llama, quant="fp8", calibration_samples=2),
        built(edited(llama, rms_norm_eps=0.01)),
        built(edited(llama, lambda weights: weights["model.norm.weight"].add_(1e-3))),
    ]
    assert len({built(llama), *others}) == 6


def test_a_new_library_version_is_a_new_build(open_case, llama, monkeypatch):
    before = open_case(llama).artifacts.engine(Settings(dtype="bfloat16"))
    monkeypatch.setattr("enginegate.harness.session.installed_version", lambda package: "99")
    assert open_case(llama).artifacts.engine(Settings(dtype="bfloat16")) != before


def test_a_checkpoint_that_is_already_in_its_precision_is_not_copied(open_case, llama):
    assert open_case(llama).artifacts.engine(Settings(dtype="float32")) == llama


def test_a_miss_names_the_file_that_changed_and_only_for_the_same_model(open_case, llama, edited, session, monkeypatch):
    said = []
    monkeypatch.setattr(session.store, "notify", said.append)

    def cause(folder):
        open_case(folder).artifacts.engine(Settings(dtype="bfloat16"))
        return said.pop().partition("for model: ")[2].partition(" (against")[0]

    folder = edited(llama, rms_norm_eps=0.02)
    cause(folder)
    assert cause(edited(llama, rms_norm_eps=0.03)) == "the first for this model"
    with (folder / "tokenizer.json").open("a") as file:
        file.write("\n")
    assert cause(folder) == "tokenizer.json changed"
    (folder / "notes.txt").touch()
    assert cause(folder) == "notes.txt was added"
    changed = edited(llama, lambda weights: weights["model.norm.weight"].add_(0.5))
    (changed / "model.safetensors").replace(folder / "model.safetensors")
    assert cause(folder) == "weights changed"
