"""The program that says, in one line of JSON, what a node has and which of some files it cannot see."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from enginegate.plan.machine import Machine

PREFIX = "enginegate-node "
"""Marks the answer's line, because a site's prolog or a Python's start-up may print too."""

if __name__ == "__main__":
    answer = {
        "node": os.environ["SLURMD_NODENAME"],
        "controller": os.environ.get("SLURM_LAUNCH_NODE_IPADDR", ""),
        "gpus": [asdict(gpu) for gpu in Machine.detect().gpus],
        "unseen": [file for file in sys.argv[1:] if not Path(file).exists()],
    }
    print(PREFIX + json.dumps(answer))
