"""Makes test data from the installed wheel, for a C++ test to read."""

import argparse
from pathlib import Path

import miniature

parser = argparse.ArgumentParser()
parser.add_argument("--out-dir", type=Path)
folder = parser.parse_known_args()[0].out_dir
folder.mkdir(parents=True, exist_ok=True)
(folder / "architectures.txt").write_text(str(miniature.ARCHITECTURES))
