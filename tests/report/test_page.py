import pytest

from enginegate.harness.speed.measuring import MeasurementLoop
from enginegate.harness.speed.records import Key
from enginegate.report import page as page_module
from enginegate.report.files import write_report
from enginegate.report.results import Result
from enginegate.report.runs import RunRecord
from enginegate.speed import Workload

pytestmark = pytest.mark.integration

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "</script><!--<img src=a.png onerror=\"document.title='ran'\"> $style &amp;"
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


def check(model, configuration, outcome="passed", message="", **facts):
    case = f"{model}-{configuration}"
    facts |= {"case": case, "model": model, "configuration": configuration, "run": "1", "started": 1.8e9}
    return Result(suite="s", name=f"test[{case}]", outcome=outcome, message=message, seconds=2, facts=facts)


RESULTS = [
    check("llama", "float32", waiver="a known bug"),
    check("llama", "fp8", "failed", "3 of 9 slices are over", repeat="enginegate run -k 'a b'", divergence=plot()),
    check("phi", "fp8", "failed", "5 of 9 slices are over", divergence={"version": 1}),
    check("phi", "tp2", "errored", "mpirun is missing", logs=["logs/a #1.log"], retries=["no port"]),
    check("gpt2", "tp2", "skipped", "needs 2 GPUs"),
]


@pytest.fixture(scope="module")
def browser(program):
    chromium = program("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. A script error, a breach of the CSP or a request for any other file fails the test."""
    problems, url = [], (tmp_path / "index.html").as_uri()

    def visit(results, runs=RUNS, **options):
        write_report(results, tmp_path, runs)
        page = browser.new_page(offline=True, **options)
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


def test_a_reader_gets_from_the_verdict_to_the_command(visit):
    page = visit(RESULTS, permissions=["clipboard-read", "clipboard-write"])
    assert texts(page, "#verdict, #sentence") == [
        "failed",
        "2 of 5 checks failed and 1 gave no verdict, from 2 causes.",
    ]
    assert texts(page, ".grid thead th") == ["", "gpt2", "llama", "phi"]
    assert texts(page, ".grid tbody td") == ["", "✕", "✕", "–", "", "!", "", "✓ w", ""]  # noqa: RUF001
    assert texts(page, "#causes h3") == ["3\u20135 of 9 slices are over", "mpirun is missing"]
    assert texts(page, "#causes .over title") == ["positions 32 to 63: error 0.2, limit 0.003"]
    assert texts(page, "#causes .tokens .first") == ["fox"]
    assert page.locator("#timeline rect").count() == 5
    assert texts(page, "#machines .differs td") == ["570", "580"]
    assert texts(page, "#skips td, #waivers td") == ["1", "needs 2 GPUs", "expired: a"]

    page.click("#causes .repeat button")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == "enginegate run -k 'a b'"
    page.click("#causes .members button >> nth=1")
    assert "plot could not be read" in page.inner_text("#causes")

    page.click(".cell.errored")
    assert texts(page, "#drawer pre") == ["mpirun is missing", "no port"]
    assert page.get_attribute("#drawer a", "href") == "./logs/a%20%231.log"
    page.keyboard.press("Escape")

    page.select_option("[aria-label=model]", "phi")
    page.click("#filters .failed")
    assert texts(page, "#checks .link") == ["test[phi-fp8]"]
    page.click("#checks .link")
    page.reload()
    assert texts(page, "#drawer[open] h3") == ["test[phi-fp8]"]


def test_names_and_output_stay_text(visit):
    facts = dict.fromkeys(("repeat", "waiver", "device", "backend"), MARKUP)
    result = check(MARKUP, MARKUP, "failed", MARKUP, divergence=plot(MARKUP), logs=["javascript:1"], **facts)
    page = visit([result], [RunRecord(id="1", command=(MARKUP,), image=MARKUP)])
    assert texts(page, "#causes h3, #causes .message, #causes .first, .grid tbody th") == [MARKUP] * 4
    assert (page.title(), page.locator("img").count()) == ("failed: enginegate", 0)
    assert page.get_attribute("#causes a", "href") == "./javascript%3A1"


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
    assert "101 are only in summary.json" in page.inner_text("[role=status]")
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
