"""Makes a virtual environment with the pinned nox and uv, using only the standard library."""

import importlib.util
import shutil
import subprocess
import sys
import venv
from pathlib import Path

PINS = Path(__file__).with_name("constraints.txt")


def main(folder: Path) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        raise SystemExit("enginegate needs Python 3.10 or later. Name one with: make PYTHON=python3.12")
    python = str(folder / "bin" / "python")
    # Debian and Ubuntu ship Python without ensurepip, and adding it takes root.
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    if has_ensurepip:
        install = [python, "-m", "pip", "install"]
    elif importlib.util.find_spec("pip"):
        install = [sys.executable, "-m", "pip", "--python", python, "install"]
    elif uv := shutil.which("uv"):
        install = [uv, "pip", "install", "--python", python]
    else:
        raise SystemExit("this Python has neither ensurepip nor pip. Install python3-venv, or put uv on the PATH.")
    venv.create(folder, clear=True, symlinks=True, with_pip=has_ensurepip)
    if subprocess.run([*install, "--quiet", "--constraint", str(PINS), "nox", "uv"]).returncode:
        raise SystemExit("could not install nox and uv. Check the network and pip's index settings.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
