"""The manual's links lead somewhere, the code that it names exists, and its guide to extending works."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "ci" / "enginegate"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDE = (ROOT / "docs" / "extending.md").read_text()


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def apply_section(title, package):
    """Applies the diffs under one heading of the guide, and returns the files that they touch."""
    section = GUIDE.partition(f"## {title}\n")[2].partition("\n## ")[0]
    touched = set()
    for block in re.findall(r"(?s)```diff\n(.*?)```", section):
        for name, body in re.findall(r"(?ms)^--- (\S+)\n(.*?)(?=^--- |\Z)", block):
            lines = body.splitlines()
            before = "".join(f"{line[1:]}\n" for line in lines if line[0] != "+")
            after = "".join(f"{line[1:]}\n" for line in lines if line[0] != "-")
            source = (package / name).read_text()
            assert source.count(before) == 1, f"the guide no longer fits {name}"
            (package / name).write_text(source.replace(before, after))
            touched.add(name)
    return touched


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A copy of the source, which commands use in place of the real one."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "copy"), prepend=":")
    return shutil.copytree(PACKAGE, tmp_path / "copy" / "enginegate")


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_architecture_page_names_only_code_that_exists():
    text = " ".join(prose(ROOT / "docs" / "architecture.md").split())
    named = re.findall(r"`([\w.]+)` in `(\w+/[\w/]+\.py)`", text)
    assert len(named) > 10
    for name, file in named:
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b", (PACKAGE / file).read_text()), f"{name} in {file}"


def test_the_guides_setting_takes_at_most_five_files_and_other_backends_leave_it_out(package, command, suites):
    assert 0 < len(apply_section("A setting", package)) <= 5
    folder = suites("smoke: [{model: tiny, prefix_blocks: 64}]")
    assert "demo-tiny-float32-prefix_blocks64  cpu" in command("plan", "--suites", folder).stdout
    left_out = re.search(r"left out: .*", GUIDE)[0]
    assert left_out in command("plan", "--suites", folder, "--backend", "tensorrt").stdout


@pytest.mark.integration
def test_the_guides_probe_setting_and_gate_run_on_a_real_engine(package, command, suites):
    for title in ("A probe", "A setting", "A gate"):
        apply_section(title, package)
    tests = """
        from enginegate import checks

        test_probe = checks.standard("single_token", where=lambda case: case.settings.prefix_blocks > 1)

        def test_setting(engine, settings):
            from enginegate.contract import Request

            request = Request(tuple(range(10, 140)), 1)
            engine.generate([request])
            assert (engine.generate([request])[0].reused_tokens > 0) == (settings.prefix_blocks > 1)
    """
    done = command("run", "--suites", suites("smoke: [{model: tiny}, {model: tiny, prefix_blocks: 1}]", tests))
    assert done.summary["counts"]["passed"] == 3, done.stdout
    assert "no NUL" in [finding["gate"] for case in done.summary["cases"] for finding in case["findings"]]


@pytest.mark.integration
def test_the_guides_backend_runs(command, suites, llama, tmp_path, monkeypatch):
    info = tmp_path / "site" / "parrot-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: parrot\nVersion: 1")
    (info / "entry_points.txt").write_text("[enginegate.backends]\nparrot = parrot:ParrotSpec")
    (info.parent / "parrot.py").write_text(re.search(r"(?s)```python\n(.*?)```", GUIDE)[1])
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=":")
    tests = "from enginegate.contract import Request\ndef test_it(engine): assert engine.generate([Request((7,), 1)])"
    folder = suites("smoke: [{model: m}, {model: m, beams: 2}]", tests, f"models: {{m: {{source: {llama}}}}}")
    done = command("run", "--suites", folder, "--backend", "parrot")
    assert (done.returncode, done.summary["counts"]["passed"]) == (0, 1), done.stdout
