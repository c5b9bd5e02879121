"""`enginegate init`"""

import shlex
from argparse import Namespace

from enginegate.cli.arguments import options_from
from enginegate.errors import ExitCode
from enginegate.report.text import plural
from enginegate.tools.init.fitting import Fitting
from enginegate.tools.init.options import InitOptions
from enginegate.tools.init.readme import trtllm_variable
from enginegate.tools.init.repository import installed_origin, is_local, named_origin, write_repository


def main(arguments: Namespace) -> ExitCode:
    options = options_from(InitOptions, arguments)
    root = options.root
    origin = named_origin(arguments.origin) if arguments.origin else installed_origin()
    fitting = Fitting(options)
    count = write_repository(options, fitting, origin)
    suites = f"{plural(len(fitting.suites), 'suite')} {', '.join(fitting.suites)}"
    print(f"Wrote {count} files to {root}, with the {suites}.")
    for note in fitting.notes:
        print(note)
    print(f"enginegate comes from {origin}")
    if is_local(origin):
        print("Only this machine has that. Before CI runs, put a git URL in requirements.txt.")
    variable = f"{trtllm_variable(fitting)} " if options.backend == "trtllm" else ""
    print(f"Next: {variable}make -C {shlex.quote(str(root))} smoke")
    return ExitCode.PASSED
