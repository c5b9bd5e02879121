"""Run by mpirun as `rank.py FOLDER PROGRAM...`: becomes a GoogleTest program that writes FOLDER/<rank>.xml."""

import os
import sys

if __name__ == "__main__":
    folder, *program = sys.argv[1:]
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    os.execv(program[0], [*program, f"--gtest_output=xml:{folder}/{rank}.xml"])
