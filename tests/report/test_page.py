import html
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from enginegate.gates.verdict import Finding
from enginegate.harness.speed.measuring import MeasurementLoop
from enginegate.harness.speed.records import Key
from enginegate.report import page as page_module
from enginegate.report.causes import Cause, causes_of
from enginegate.report.files import write_report
from enginegate.report.results import Result
from enginegate.report.runs import RunRecord
from enginegate.speed import Workload

pytestmark = pytest.mark.integration

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "</script><!--<img src=a.png onerror=\"document.title='ran'\"> $style &amp;"
PHONE = {"width": 390, "height": 700}
CLIPBOARD = ["clipboard-read", "clipboard-write"]
RUNS = [
    RunRecord(id="1", driver="570", command=("enginegate", "a b")),
    RunRecord(id="2", driver="580", waiver_notes=("expired: a",)),
]


def plot(token="fox"):
    bands = [
        {"from": 0, "to": 31, "error": 0.001, "limit": 0.003, "points": "4 0.001 0.001;20 0.001 0.001"},
        {"from": 32, "to": 63, "error": 0.2, "limit": 0.003, "points": "40 0.2 0.001"},
    ]
    tokens = {"sequence": token, "position": 40, "phase": "decode", "before": ["the"], "after": [[token, 0.2, True]]}
    return {"version": 1, "prefill": [], "decode": bands, "tokens": [tokens | {"candidates": [[token, -1, -1.2]]}]}


def by_layer(measure="limit", **blocks):
    return {"version": 1, "measure": measure, "blocks": blocks}


def suspect(layer, block="mlp", **fields):
    return {"layer": layer, "block": block, "sentence": f"layer {layer}, {block}: too weak"} | fields


def check(model, configuration, outcome="passed", message="", **facts):
    case = f"{model}-{configuration}"
    facts = {"case": case, "model": model, "configuration": configuration, "run": "1", "started": 1.8e9} | facts
    return Result(suite="s", name=f"test[{case}]", outcome=outcome, message=message, seconds=2, facts=facts)


def not_reached(*what):
    return [asdict(Finding("not reached", "passed", "; ".join(what), details=what))]


RESULTS = [
    check("llama", "float32", waiver="a known bug"),
    check("llama", "fp8", "failed", "3 of 9 slices are over", repeat="enginegate run -k 'a b'", divergence=plot()),
    check("phi", "fp8", "failed", "5 of 9 slices are over", divergence={"version": 1}),
    check("phi", "tp2", "errored", "mpirun is missing", logs=["logs/a #1.log"], retries=["no port"]),
    check("gpt2", "tp2", "skipped", "needs 2 GPUs"),
]
GREEN = [
    check("llama", "lora", findings=not_reached("an eviction", "a full batch")),
    check("llama", "float32"),
    check("phi", "float32"),
    replace(check("phi", "float32", "skipped", "has no beams"), name="beams[phi-float32]"),
]


@pytest.fixture(scope="module")
def browser(program):
    chromium = program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. A script error, a breach of the CSP or a request for any other file fails the test.

    With no results, it opens the page that is there.
    """
    problems, url = [], (tmp_path / "index.html").as_uri()

    def visit(results=None, runs=RUNS, **options):
        if results is not None:
            write_report(results, tmp_path, runs)
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(10_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or problems.append(request.url))
        page.goto(url)
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert problems == []


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def in_sight(page, selector):
    """Whether the first such element is on the screen, with nothing over its middle."""
    script = """(node) => {
        const box = node.getClientRects()[0];
        return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }"""
    return page.locator(selector).first.evaluate(script)


def test_a_reader_gets_from_the_verdict_to_the_command(visit):
    page = visit(RESULTS, permissions=CLIPBOARD)
    assert texts(page, "#verdict, #sentence") == [
        "failed",
        "2 of 5 checks failed and 1 gave no verdict, from 2 causes. 1 thing not tested.",
    ]
    assert texts(page, ".grid thead th") == ["", "llama", "phi", "gpt2"]
    assert texts(page, ".grid tbody td") == ["✕", "✕", "", "", "!", "–", "✓ w", "", ""]  # noqa: RUF001
    assert texts(page, "#causes h3") == [cause.headline for cause in causes_of(RESULTS)]
    assert texts(page, "#causes .over title") == ["positions 32 to 63: error 0.2, limit 0.003"]
    assert texts(page, "#causes .tokens .first") == ["fox"]
    assert page.locator("#timeline rect").count() == 5
    assert texts(page, "#machines .differs td") == ["570", "580"]
    assert texts(page, "#waivers .what, #waivers p.gap") == ["a known bug", "expired: a"]

    page.click("#causes .repeat button")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == "enginegate run -k 'a b'"
    page.click("#causes .members a")
    assert "plot could not be read" in page.inner_text("#drawer")
    page.click("#drawer >> text=Close")

    page.click(".cell.errored")
    assert texts(page, "#drawer pre") == ["mpirun is missing", "no port"]
    assert page.get_attribute("#drawer .flow a", "href") == "./logs/a%20%231.log"
    page.keyboard.press("Escape")

    page.select_option("[aria-label=model]", "phi")
    page.click("#filters .failed")
    assert texts(page, "#checks .link") == ["test[phi-fp8]"]
    page.click("#checks .link")
    page.reload()
    assert texts(page, "#drawer[open] h3") == ["test[phi-fp8]"]


def test_names_and_output_stay_text(visit):
    facts = dict.fromkeys(("repeat", "waiver", "device", "backend", "source"), MARKUP)
    facts |= {"suspects": [suspect(0, MARKUP)], "differences": [MARKUP], "by_layer": by_layer(**{MARKUP: [1]})}
    result = check(MARKUP, MARKUP, "failed", MARKUP, divergence=plot(MARKUP), logs=["javascript:1"], **facts)
    off = Result(suite=MARKUP, name=MARKUP, outcome="skipped", message=MARKUP, facts={"switched_off": MARKUP})
    page = visit([result, off], [RunRecord(id="1", command=(MARKUP,), image=MARKUP, tier=MARKUP, left_out=(MARKUP,))])
    assert texts(page, "#causes .message, #causes .first, .grid tbody th") == [MARKUP] * 3
    assert texts(page, "#causes .differences li, #causes .layers b") == [MARKUP] * 2
    assert texts(page, "#causes .suspects li") == [f"layer 0, {MARKUP}: too weak"]
    assert (page.title(), page.locator("img").count()) == (f"failed without {MARKUP}: enginegate", 0)
    assert visit(java_script_enabled=False).locator("img").count() == 0
    page.click(".cell")
    assert f"Source of the model: {MARKUP}" in page.inner_text("#drawer")
    page.go_back()
    page.fill("#filters input", "</script><!-- $style")
    assert texts(page, "#checks .link mark")[:2] == ["</script><!--", "$style"]
    assert page.get_attribute("#causes .flow a", "href") == "./javascript%3A1"


def test_themes_a_phone_and_no_script(visit):
    def is_dark():
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 100

    page = visit(RESULTS, color_scheme="dark", viewport={"width": 380, "height": 700})
    assert is_dark() and page.evaluate("document.documentElement.scrollWidth") <= 380
    page.click("#theme")
    assert not is_dark()
    assert texts(visit([], []), "#verdict, #sentence") == ["inconclusive", "Nothing ran."]
    assert "mpirun is missing" in visit(RESULTS, java_script_enabled=False).inner_text("body")


def test_a_long_report_draws_little_and_loses_no_failure(visit, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_ROWS", 5000)
    monkeypatch.setattr(page_module, "MAX_DETAIL_BYTES", 100_000)
    results = [check(f"m{n % 20}", f"c{n // 20}") for n in range(5100)]
    page = visit([*results, check("m0", "last", "failed", "wrong", repeat="again")])
    assert texts(page, "#causes .repeat pre") == ["again"]
    assert page.locator("#checks tr").count() == 50 and page.locator(".cell").count() <= 500
    assert "101 are only in summary.json" in page.inner_text("#checks")
    page.fill("#filters input", "M7-c200]")
    assert texts(page, "#checks .link") == ["test[m7-c200]"]


def test_speed_is_plotted_with_its_history(visit):
    key = Key(case="a", backend="torch", cpu=MARKUP, cores=2, workload=Workload())

    def measured(rate, **fields):
        rounds = [{"engine": {"load throughput": rate + n}, "baseline": {"load throughput": 100}} for n in range(8)]
        return MeasurementLoop(key=key, tolerance=0.05, rounds=rounds, **fields).measurement()

    history = [measured(rate).run.model_copy(update={"restarts": rate == 100}) for rate in (300, 100, 101, 99)]
    speed = [measured(50, history=history), measured(200, against="eager"), measured(50)]
    page = visit([check("llama", "fp8", "failed", speed=[*(one.model_dump() for one in speed), {"version": 1}])])
    assert texts(page, "#speed summary .quiet")[:3] == ["slower", "faster", "no baseline"]
    assert [page.locator(f"#speed circle.{name}").count() for name in ("engine", "former", "now.failed")] == [4, 1, 1]
    for summary in page.locator("#speed summary").all()[1:]:
        summary.click()
    page.wait_for_selector("#speed .interval circle.passed")
    page.wait_for_selector("#speed >> text=could not be read")


def test_a_green_page_counts_and_lists_what_was_not_tested(visit):
    off = Result(suite="ci", name="gpu", outcome="skipped", message="no runner", facts={"switched_off": "the GPU jobs"})
    page = visit([*GREEN, off], [RunRecord(id="1", left_out=("gpt2-tp3: 3 does not divide 4 heads",))])
    things = ["no runner", "has no beams", "an eviction", "a full batch", "3 does not divide 4 heads"]
    for one in (page, visit(java_script_enabled=False)):
        assert one.inner_text("#verdict") == "Passed without the GPU jobs"
        assert "5 things not tested" in one.inner_text("#sentence")
        assert all(thing in one.inner_text("#untested") for thing in things)
        assert in_sight(one, "#untested h2")

    page.fill("#filters input", "not reached eviction")
    assert page.inner_text("#found") == "1 of 5 checks · 1 of 5 things not tested"
    page.fill("#filters input", "divide")
    assert page.inner_text("#found") == "0 of 5 checks · 1 of 5 things not tested"
    assert in_sight(page, "#untested mark")
    page.click("#sentence a")
    assert page.locator("#untested .gap").count() == 5


def test_the_plain_page_shows_where_a_policy_blocks_the_script(browser, tmp_path):
    """`noscript` would show nothing there, because scripts are not switched off."""
    write_report([*GREEN, *RESULTS], tmp_path, RUNS)
    page = browser.new_page(offline=True)
    text = (tmp_path / "index.html").read_text()
    page.set_content(text.replace("script-src 'sha256-", "script-src 'sha256-AAAA"))
    assert all(text in page.inner_text("body") for text in ("Scripts are blocked", "an eviction", "mpirun is missing"))


def test_a_pass_that_missed_something_is_not_plain_green(visit):
    def colours(selector):
        return page.locator(selector).evaluate_all("(all) => all.map((one) => getComputedStyle(one).color)")

    page = visit(GREEN)
    assert texts(page, ".cell") == ["✓", "◐ 1/2", "◐"]
    assert texts(page, "#checks .mark")[:2] == ["◐", "✓"]
    assert len(set(colours(".cell"))) == len(set(colours("#checks .mark")[:2])) == 2
    page.click("#filters .partial")
    page.click("#checks .link")
    assert texts(page, "#drawer li") == ["an eviction", "a full batch"]


def test_a_failure_shows_every_problem_the_advice_and_its_terms(visit, monkeypatch):
    monkeypatch.setattr(Cause, "advice", "Look at the stop strings.")
    problems = [f"request {n} is 2 nats from the control" for n in range(8)]
    finding = Finding.of("stopping", problems, "")
    page = visit([check("llama", "fp8", "failed", str(finding), findings=[asdict(finding)], divergence=plot())])
    assert texts(page, "#causes li") == problems
    assert texts(page, "#causes .advice") == ["Look at the stop strings."]
    assert {"position in the text, in tokens", "0.001"} <= set(texts(page, "#causes svg text"))
    page.click("#causes .aside summary")
    page.wait_for_selector("#causes dt")
    assert {"Nats", "Control"} <= set(texts(page, "#causes dt"))
    assert "Waiver" not in texts(page, "#causes dt")


def test_a_failure_shows_its_suspects_differences_and_evidence_by_layer(visit):
    def box(selector):
        return page.locator(f"#causes .layers >> nth=1 >> {selector}").first.bounding_box()

    facts = {
        "suspects": [suspect(2, explains=0.94), suspect(None, "attention")],
        "differences": ["rope_theta is 5000, not 10000"],
        "by_layer": by_layer(attention=[0.1, None, 0.9, 0], mlp=[-0.2, 0.3, -6.5, 0.1]),
    }
    page = visit([check("llama", "fp8", "failed", "wrong", **facts), check("phi", "fp8")])
    assert texts(page, "#causes h3") == ["llama: wrong. Suspect: layer 2, mlp: too weak"]
    assert texts(page, "#causes .suspects li")[1:] == ["layer None, attention: too weak"]
    assert texts(page, "#causes .suspects .badge") == ["explains 94%"]
    assert texts(page, "#causes .differences li") == facts["differences"]
    assert [row.get_attribute("aria-label") for row in page.locator("#causes .layers svg").all()] == [
        "Attention: the largest is +0.9, in layer 2; 0 of 3 layers beyond the limit",
        "MLP: the largest is \u22126.5, in layer 2; 1 of 4 layers beyond the limit",
    ]
    assert texts(page, "#causes .layers .unmeasured") == ["layer 1: not measured"]
    bar, band, lower_limit = box(".beyond"), box(".suspected"), box(".limit >> nth=1")
    assert band["x"] < bar["x"] < bar["x"] + bar["width"] < band["x"] + band["width"]
    assert bar["y"] < lower_limit["y"] < bar["y"] + bar["height"]

    page.click("#causes >> text=The same as a table")
    assert page.inner_text("#causes .by-layer tbody tr >> nth=2") == "2\t+0.9\t\u22126.5 (beyond)"
    page.click("#causes >> text=What the words here mean")
    page.wait_for_selector("#causes dt >> text=Suspect")
    page.fill("#filters input", "rope_theta")
    assert texts(page, "#checks .link") == ["test[llama-fp8]"]


def test_scores_have_no_limit_and_a_search_that_found_nothing_says_so(visit):
    searched = check("llama", "fp8", "failed", "wrong", suspects=[], by_layer=by_layer("score", mlp=[0, 12.5]))
    page = visit([searched, check("phi", "fp8", by_layer=by_layer(mlp=[0.2, -0.4]))])
    assert "confirmed no suspect" in page.inner_text("#causes .suspects")
    assert [page.locator(f"#causes .{name}").count() for name in ("bar", "limit", "beyond", "suspected")] == [
        2,
        0,
        0,
        0,
    ]
    page.click(".cell.passed")
    assert [page.locator(f"#drawer {name}").count() for name in (".bar", "line.limit", ".suspects")] == [2, 2, 0]


def test_evidence_that_cannot_be_read_costs_only_its_plot(visit):
    unreadable = ["text", {"version": 1}, by_layer("other", mlp=[1]), by_layer(mlp="12"), by_layer(mlp=[{}])]
    odd = [by_layer(mlp=[]), by_layer(mlp=[float("inf"), float("nan"), -1e300], attention=[0])]
    plots = [*unreadable, {"version": 2}, *odd]
    page = visit([check("a", "b", "failed", "wrong", by_layer=one, suspects=[suspect(99)]) for one in plots])
    page.click(".cell")
    page.evaluate("for (const one of document.querySelectorAll('#drawer .cause')) { one.open = true; one.ontoggle() }")
    said = page.inner_text("#drawer")
    assert (said.count("could not be read"), said.count("from a later release")) == (len(unreadable), 1)
    counts = [page.locator(f"#drawer {name}").count() for name in (".suspects", "rect.beyond", ".suspected")]
    assert counts == [len(plots), 2, 0]


def test_94_layers_stay_readable_on_a_phone(visit):
    facts = {"suspects": [suspect(93)], "by_layer": by_layer(mlp=[0.5] * 93 + [-400])}
    page = visit([check("qwen", "fp8", "failed", "wrong", **facts)], viewport=PHONE)
    labels = [label.bounding_box() for label in page.locator("#causes .layers text").all()]
    assert all(0 < label["x"] < label["x"] + label["width"] < PHONE["width"] for label in labels)
    for a, b in itertools.combinations(labels, 2):
        assert any(
            a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in (("x", "width"), ("y", "height"))
        )
    assert page.locator("#causes rect.beyond").bounding_box()["width"] >= 1.5


def test_a_merged_header_says_of_each_run_only_what_is_true_of_it(visit):
    cpu = {"backend": "torch", "device": "CPU"}
    results = [
        replace(check("llama", "fp8", emulated=["FP8 products"], **cpu), suite="fp8"),
        *(check("llama", f"float{run}", run=run, **cpu) for run in "234"),
        Result(suite="ctest", name="kernel", outcome="passed"),
    ]
    runs = [
        RunRecord(id="1", commit="a" * 40, tier="pr"),
        RunRecord(id="2"),
        RunRecord(id="3"),
        RunRecord(id="4", commit="a" * 40, modified=True),
    ]
    first, *others = texts(visit(results, runs), "#about li")
    assert first.startswith("1 check of fp8: torch on CPU") and "FP8 products" in first
    assert first.endswith("pr tier · commit aaaaaaaaaaaa")
    assert others == [
        "2 checks of s: torch on CPU · no commit recorded",
        "1 check of s: torch on CPU · commit aaaaaaaaaaaa with changes",
        "1 check of ctest: no record of a run",
    ]


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 700}, PHONE], ids=["desk", "phone"])
def test_search_reads_all_of_a_check_and_shows_the_match(visit, viewport):
    finding = Finding.of("stopping", ["one", "two", "three", "word " * 200 + "the fourth problem"], "")
    wanted = check("zeta", "fp8", backend="trtllm", device="NVIDIA H100", findings=[asdict(finding)], source="/a/b")
    page = visit([*RESULTS, *(check(f"m{n}", "fp16") for n in range(60)), wanted], viewport=viewport)
    for words in ("TRTLLM", "h100", "stopping fourth", "/a/b"):
        page.evaluate("scrollTo(0, 1500)")
        page.fill("#filters input", words)
        assert page.inner_text("#found").startswith("1 of 66 checks")
        assert texts(page, "#checks .link") == [wanted.name]
        assert in_sight(page, "#checks mark") and in_sight(page, "#found")


def test_every_place_links_to_its_check_and_back_returns(visit):
    page = visit([*RESULTS, *GREEN[2:], check("gpt2", "fast", speed=[{"version": 1}])])
    page.click("#untested summary >> text=needs 2 GPUs")
    page.click("#waivers summary")
    places = {
        "#causes .detail .link": "test[llama-fp8]",
        "#causes .members a": "test[phi-fp8]",
        "#untested .link": "test[gpt2-tp2]",
        "#waivers .link": "test[llama-float32]",
        "#speed .link": "test[gpt2-fast]",
        "#timeline a >> nth=-1": "test[phi-tp2]",
        ".cell.errored": "test[phi-tp2]",
        ".cell.partial": "test[phi-float32]",
        ".tile": "test[llama-fp8]",
    }
    start = page.url
    for place, name in places.items():
        link = page.locator(place).first
        link.click()
        assert texts(page, "#drawer[open] h3")[0].startswith(name)
        assert link.get_attribute("href") == page.url
        page.go_back()
        assert page.url == start and not page.is_visible("#drawer")
    page.go_forward()
    page.reload()
    assert len(texts(page, "#drawer[open] h3")) == 8
    page.click("#drawer >> text=Link to this check")
    assert texts(page, "#drawer[open] h3") == ["test[llama-fp8]"]
    page.goto(f"{start}#check=gone")
    assert "no such check" in page.inner_text("#drawer")
    page.keyboard.press("Escape")
    page.wait_for_url(start)


@pytest.mark.parametrize("place", ["file", "sandboxed frame"])
def test_filters_and_theme_survive_a_reload_and_can_be_reset(visit, tmp_path, place):
    def state():
        return page.evaluate("document.documentElement.dataset.theme"), texts(page, "#checks .link")

    page = visit(RESULTS)
    if place == "sandboxed frame":
        content = html.escape((tmp_path / "index.html").read_text())
        page.goto("about:blank")
        page.set_content(f'<iframe sandbox="allow-scripts" srcdoc="{content}" width="1000" height="650"></iframe>')
        page = page.frames[1]
        assert page.evaluate("() => { try { localStorage } catch { return 'refused' } }") == "refused"
    page.click("#filters .failed")
    page.select_option("[aria-label=model]", "phi")
    page.locator("#filters input").press_sequentially("fp8 ")
    page.click("#theme")
    page.click("#reset")
    assert len(state()[1]) == 5 and page.input_value("[aria-label=model]") == ""
    page.evaluate("history.go(-2)")  # the reset, and all of the typing
    page.wait_for_selector("#filters [aria-pressed=true]")
    assert (page.input_value("#filters input"), page.input_value("[aria-label=model]")) == ("", "phi")

    page.fill("#filters input", "fp8 ")
    page.evaluate("document.body.id = 'old'; setTimeout(() => location.reload())")
    page.wait_for_selector("body:not(#old) #checks .link")
    assert state() == ("dark", ["test[phi-fp8]"])
    assert page.input_value("#filters input") == "fp8 "
    assert texts(page, "#filters [aria-pressed=true]") == ["2 failed"]


def test_long_names_leave_a_phone_readable(visit):
    suite, configuration = "a_suite_with_a_long_name_" * 3, "bfloat16-fp8-kv_fp8-tp2-pp2-lora3-beams4-prefill_chunk64"
    results = [check(f"a-model-with-a-long-name-{n}", configuration) for n in range(6)]
    results.append(check("z" * 70, configuration, "failed", "x" * 200, divergence=plot(), repeat="y" * 200))
    results.append(check("gpt2", "tp2", "skipped", "w" * 200, waiver="v" * 200))
    page = visit([replace(result, suite=suite) for result in results], viewport=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.locator(".grid").evaluate("(grid) => scrollBy(0, grid.getBoundingClientRect().top - 300)")
    assert in_sight(page, ".cell.failed")
    assert page.locator("#checks .link").first.bounding_box()["width"] > 200
    assert min(label.bounding_box()["height"] for label in page.locator("svg text").all()) >= 12
    for viewport in (PHONE, {"width": 844, "height": 390}, {"width": 820, "height": 700}):
        page.set_viewport_size(viewport)
        page.click("#sentence a")
        assert in_sight(page, "#causes h2")
    page.set_viewport_size(PHONE)
    page.click(".cell.failed")
    assert page.locator("#drawer").evaluate("(drawer) => drawer.scrollWidth <= drawer.clientWidth")


def test_the_command_that_the_page_copies_repeats_the_failure(visit, command, llama, edited, tmp_path):
    def failures():
        cases = json.loads((tmp_path / "reports/summary.json").read_text())["cases"]
        return [(case["name"], case["message"]) for case in cases if case["outcome"] == "failed"]

    rope = json.loads((llama / "config.json").read_text())["rope_parameters"]
    copy = edited(llama, rope_parameters=rope | {"rope_theta": rope["rope_theta"] / 2})
    copy = copy.rename(tmp_path / "Ann's $copy")
    assert command("check", copy, "--reference", llama, "--tier", "smoke", "-k", "ragged_batch").returncode == 1
    (failure,) = failures()
    shutil.copy(tmp_path / "reports/index.html", tmp_path)
    shutil.rmtree(tmp_path / "reports")

    page = visit(permissions=CLIPBOARD)
    page.click("#causes .repeat button")
    page.get_by_text("Copied").wait_for()
    copied = page.evaluate("navigator.clipboard.readText()")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    again = subprocess.run(["sh", "-c", copied], cwd=tmp_path, env=environment, capture_output=True, timeout=600)
    assert again.returncode == 1, again.stderr
    assert failure in failures()
