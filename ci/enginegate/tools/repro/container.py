"""Hands `enginegate repro` over to a container."""

import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from enginegate.errors import ExitCode, InputError
from enginegate.plan.machine import Machine
from enginegate.plan.suite import suites_folder
from enginegate.run.select.runners import CiFile
from enginegate.tools.container import CPU_BASE, build, container_command, make_shared_folders, own_image
from enginegate.tools.repro.options import ReproOptions
from enginegate.tools.repro.original import Original, report_file


def in_container(original: Original, options: ReproOptions, machine: Machine) -> ExitCode:
    """Replace this process by the same `repro` in a container, or with --dry-run only show its command."""
    if not options.out.resolve().is_relative_to(Path.cwd()):
        raise InputError(f"--out {options.out} is outside this folder, which is all that the container sees.")
    # With no .xml at its end, so that a merge of this folder does not count it.
    report = Path(os.path.relpath(options.out)) / "original" / f"{report_file(options.report).name}.copy"
    report.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(report_file(options.report), report)
    inner = replace(options, report=report, container=None, dry_run=False).words()
    inner.append(f"--out={report.parents[1]}")
    image = options.container or _rebuilt(original, options)
    if not options.dry_run:
        make_shared_folders()
    command = container_command(image, inner, gpus=bool(machine.gpus))
    print(shlex.join(command), flush=True)
    if not options.dry_run:
        os.execvp(command[0], command)
    return ExitCode.PASSED


def _rebuilt(original: Original, options: ReproOptions) -> str:
    """Build the image that the report's job had. A job installs enginegate in a bare image, as the Dockerfile does."""
    recorded = original.run.image if original.run else None
    config = CiFile.read(suites_folder(options.suites))
    ours = {CPU_BASE, CPU_BASE.rpartition("/")[2], *(runner.image for runner in config.runners.values())}
    ours |= {runner.ngc_image for runner in config.gpus}
    base = None if recorded == own_image() else recorded
    # The container gets this folder and the user's tokens, so a downloaded report must not choose it.
    if base and base not in ours:
        raise InputError(
            f"the report ran in {base}, which suites/ci.yaml does not name. "
            "If you trust it, and it has enginegate, give it after --container."
        )
    dockerfile = next(filter(Path.is_file, map(Path, ("Dockerfile", "docker/Dockerfile"))), None)
    if dockerfile is None:
        raise InputError(
            "there is no Dockerfile here. Run this at the top of the repository, or give --container IMAGE."
        )
    return build(dockerfile, base, dry_run=options.dry_run)
