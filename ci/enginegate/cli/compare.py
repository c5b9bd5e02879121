"""`enginegate compare`"""

from argparse import Namespace

from enginegate.errors import ExitCode, InputError
from enginegate.report import compare_text
from enginegate.report.compare import Comparison, compare
from enginegate.report.results import exit_code
from enginegate.report.summary import read_summary
from enginegate.report.terminal import Terminal
from enginegate.report.text import printable

_STYLES = {"passed": "green", "failed": "bold red", "inconclusive": "bold yellow"}


def main(arguments: Namespace) -> ExitCode:
    a = read_summary(arguments.a)
    b = read_summary(arguments.b)
    if not a:
        raise InputError(f"{arguments.a} lists no check, so it cannot be a baseline. Give a run in which some ran.")
    comparison = compare(a, b, arguments.pairs)
    runs = {"a": compare_text.describe_run(arguments.a, a), "b": compare_text.describe_run(arguments.b, b)}
    if arguments.out:
        compare_text.write_comparison(comparison, runs, arguments.out)
    _show(comparison, runs)
    return exit_code(comparison.verdict)


def _show(comparison: Comparison, runs: compare_text.Runs) -> None:
    terminal = Terminal()
    terminal.say(printable("\n".join(compare_text.about(comparison, runs))))
    for section in compare_text.sections(comparison):
        terminal.say(f"\n{section.title}", "bold")
        if section.rows:
            terminal.table(section.headings, section.rows)
        if section.note:
            terminal.say(section.note, "dim")
    terminal.say(f"\n{compare_text.headline(comparison)}", _STYLES[comparison.verdict])
