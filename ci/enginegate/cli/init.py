"""`enginegate init`"""

import shlex
import tempfile
from argparse import Namespace
from pathlib import Path

from enginegate.cli.ci import write_pipelines
from enginegate.errors import ExitCode
from enginegate.tools.init.fitting import Fitting
from enginegate.tools.init.repository import installed_origin, is_local, named_origin, repository_files, write_new


def main(arguments: Namespace) -> ExitCode:
    root = arguments.folder.expanduser()
    origin = named_origin(arguments.origin) if arguments.origin else installed_origin()
    fitting = Fitting(arguments.model, root / "suites", arguments.trust_remote_code)
    # The CI files are planned from the suites, and all must be known before any is written.
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        write_new(draft, repository_files(fitting, origin))
        write_pipelines(draft)
        made = sorted(path for path in draft.rglob("*") if path.is_file())
        files = {str(path.relative_to(draft)): path.read_text(encoding="utf-8") for path in made}
    write_new(root, files)
    print(f"Wrote {len(files)} files to {root}, with the suites {', '.join(fitting.suites)}.", *fitting.notes, sep="\n")
    print(f"enginegate comes from {origin}")
    if is_local(origin):
        print("Only this machine has that. Before CI runs, put a git URL in requirements.txt.")
    print(f"Next: make -C {shlex.quote(str(root))} smoke")
    return ExitCode.PASSED
