"""`enginegate init`"""

import shlex
from argparse import Namespace

from enginegate.errors import ExitCode
from enginegate.tools.init.fitting import Fitting
from enginegate.tools.init.repository import installed_origin, is_local, named_origin, write_repository


def main(arguments: Namespace) -> ExitCode:
    root = arguments.folder.expanduser()
    origin = named_origin(arguments.origin) if arguments.origin else installed_origin()
    fitting = Fitting(arguments.model, root / "suites", arguments.trust_remote_code)
    count = write_repository(root, fitting, origin)
    print(f"Wrote {count} files to {root}, with the suites {', '.join(fitting.suites)}.")
    for note in fitting.notes:
        print(note)
    print(f"enginegate comes from {origin}")
    if is_local(origin):
        print("Only this machine has that. Before CI runs, put a git URL in requirements.txt.")
    print(f"Next: make -C {shlex.quote(str(root))} smoke")
    return ExitCode.PASSED
