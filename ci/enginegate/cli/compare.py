"""`enginegate compare`"""

from argparse import Namespace

from enginegate.errors import ExitCode, InputError
from enginegate.report import compare_text
from enginegate.report.compare import compare
from enginegate.report.files import write_files
from enginegate.report.results import counts, ran_on, verdict
from enginegate.report.summary import read_summary
from enginegate.report.terminal import Terminal
from enginegate.report.text import printable

_ENDINGS = {
    "passed": (ExitCode.PASSED, "green"),
    "failed": (ExitCode.FAILED, "bold red"),
    "inconclusive": (ExitCode.NO_VERDICT, "bold yellow"),
}


def main(arguments: Namespace) -> ExitCode:
    a, b = read_summary(arguments.a), read_summary(arguments.b)
    if not a:
        raise InputError(f"{arguments.a} lists no check, so it cannot be a baseline. Give a run in which some ran.")
    comparison, terminal = compare(a, b), Terminal()
    runs = {
        name: {"path": str(path), "verdict": verdict(results), "counts": counts(results), "ran_on": ran_on(results)}
        for name, path, results in (("a", arguments.a, a), ("b", arguments.b, b))
    }
    if arguments.out:
        texts = {
            "compare.json": compare_text.json_text(comparison, runs),
            "compare.md": compare_text.markdown(comparison, runs),
        }
        write_files(texts, arguments.out)
    terminal.say(printable("\n".join(compare_text.about(runs))))
    for section in compare_text.sections(comparison):
        terminal.say(f"\n{section.title}", "bold")
        if section.rows:
            terminal.table(section.headings, section.rows)
        if section.note:
            terminal.say(section.note, "dim")
    code, style = _ENDINGS[comparison.verdict]
    terminal.say(f"\n{compare_text.headline(comparison)}", style)
    return code
