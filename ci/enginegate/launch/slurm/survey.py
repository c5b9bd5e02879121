"""The program that says, in one line of JSON, what a node has and which of some files it cannot see."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from enginegate.errors import SetupError
from enginegate.plan.machine import Machine

PREFIX = "enginegate-node "
"""Marks the answer's line, because a site's prolog or a Python's start-up may print too."""

if __name__ == "__main__":
    answer: dict[str, Any] = {
        "node": os.environ["SLURMD_NODENAME"],
        "controller": os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""),
        "unseen": [file for file in sys.argv[1:] if not Path(file).exists()],
    }
    try:
        answer["gpus"] = [asdict(gpu) for gpu in Machine.detect().gpus]
    except SetupError as error:
        answer["problem"] = str(error)
    print(PREFIX + json.dumps(answer))
