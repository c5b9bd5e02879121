"""Hands `enginegate repro` over to a container."""

import os
import re
import shlex
import shutil
from argparse import Namespace
from pathlib import Path

from enginegate.errors import ExitCode, InputError
from enginegate.launch.container import container_command, make_shared_folders
from enginegate.plan.machine import Machine
from enginegate.repro.original import Original, report_file


def in_container(original: Original, arguments: Namespace, machine: Machine) -> ExitCode:
    image = arguments.container or (original.run.image if original.run else None)
    if not image:
        raise InputError("the report names no image. Give one, as in --container my/image:tag.")
    if not re.fullmatch(r"\w[\w./:@-]*", image):
        raise InputError(f"{image!r} is not the name of an image. Give one, as in --container my/image:tag.")
    if not arguments.out.resolve().is_relative_to(Path.cwd()):
        raise InputError(f"--out {arguments.out} is outside this folder, which is all that the container sees.")
    # With no .xml at its end, so that a merge of this folder does not count it.
    report = Path(os.path.relpath(arguments.out)) / "original" / f"{report_file(arguments.report).name}.copy"
    report.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(report_file(arguments.report), report)
    inner = ["enginegate", "repro", str(report), original.case, f"--out={report.parents[1]}"]
    inner += [f"--with={axis}={value}" for axis, value in arguments.changes]
    values = {
        "-k": arguments.keyword,
        "--max-prompt": arguments.max_prompt,
        "--suites": arguments.suites,
        "--url": arguments.url,
    }
    inner += [f"{flag}={value}" for flag, value in values.items() if value]
    inner += [
        f"--{name.replace('_', '-')}"
        for name in ("minimize", "trust_remote_code", "share_gpu")
        if getattr(arguments, name)
    ]
    if not arguments.dry_run:
        make_shared_folders()
    command = container_command(image, inner, gpus=bool(machine.gpus))
    print(shlex.join(command), flush=True)
    if not arguments.dry_run:
        os.execvp(command[0], command)
    return ExitCode.PASSED
