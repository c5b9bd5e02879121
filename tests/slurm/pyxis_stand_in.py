"""An srun with pyxis's flags, in front of the real srun. It starts no container.

It refuses what pyxis's `srun --help` does not allow, and logs what it was given. The "image" is an environment whose
PATH has this Python and none of Slurm's commands, and whose own value of a variable wins as it does under pyxis.
"""

import json
import os
import re
import sys
from pathlib import Path

MOUNT = r"[./][^:,\s]*:[./][^:,\s]*(:[\w+=-]+)?"
FLAGS = {
    "--container-image": r"=(/.+|(\w+@)?([\w.:-]+#)?[a-z0-9_./-]+(:[\w.-]+)?)",
    "--container-mounts": rf"={MOUNT}(,{MOUNT})*",
    "--container-workdir": r"=/.*",
    "--container-name": r"=[\w-]+(:(auto|create|exec|no_exec))?",
    "--container-env": r"=\w+(,\w+)*",
    "--container-save": r"=.+",
    **dict.fromkeys(("--container-mount-home", "--no-container-mount-home"), ""),
    **dict.fromkeys(("--container-remap-root", "--no-container-remap-root"), ""),
    **dict.fromkeys(("--container-entrypoint", "--no-container-entrypoint", "--container-entrypoint-log"), ""),
    **dict.fromkeys(("--container-writable", "--container-readonly"), ""),
}
IMAGE = {"IN_IMAGE": "yes", "HF_HUB_CACHE": "/image/hub"}


def parse(arguments):
    """pyxis's flags with their values, srun's own options, and the program."""
    first = next(index for index, word in enumerate(arguments) if not word.startswith("--"))
    flags, own = {}, []
    for option in arguments[:first]:
        name, _, value = option.partition("=")
        if "container-" in name:
            assert re.fullmatch(FLAGS[name], option.removeprefix(name)), option
            assert name not in flags, f"{name} specified multiple times"
            flags[name] = value
        else:
            own.append(option)
    return flags, own, arguments[first:]


if __name__ == "__main__":
    real, log, *arguments = sys.argv[1:]
    flags, own, program = parse(arguments)
    with Path(log).open("a") as file:
        print(json.dumps({"flags": flags, "own": own, "program": program}), file=file)
    if flags:
        kept = flags.get("--container-env", "").split(",")
        image = IMAGE | {"PATH": f"{Path(sys.executable).parent}:{Path(log).with_name('image')}"}
        program = ["/usr/bin/env", *(f"{name}={value}" for name, value in image.items() if name not in kept), *program]
    os.execv(real, [real, *own, *program])
