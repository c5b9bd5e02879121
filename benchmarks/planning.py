"""The time of `enginegate plan`, as a whole command, for matrices of 10,000 to 100,000 cases."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

AXES = {
    "dtype": ["float16", "bfloat16"],
    "attention": ["fused", "eager"],
    "quant": ["none", "fp8", "int8_wo", "int8_sq", "int4_awq"],
    "beams": [1, 2, 3, 4, 8],
    "max_batch_size": [1, 4, 16, 32, 64],
    "block_reuse": [True, False],
}
CASES_A_MODEL = 1000
REPEATS = 3


def plan(suites: Path, tier: str) -> tuple[float, int]:
    command = [sys.executable, "-m", "enginegate", "plan", "--backend=torch", f"--suites={suites}", f"--tier={tier}"]
    started = time.monotonic()
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.monotonic() - started, int(listed.splitlines()[-1].split()[0])


def main(suites: Path) -> None:
    (suites / "big").mkdir()
    for size in (10_000, 25_000, 50_000, 100_000):
        models = {f"model{n}": {"miniature": "llama"} for n in range(size // CASES_A_MODEL)}
        (suites / "models.yaml").write_text(yaml.safe_dump({"models": models}))
        (suites / "big/suite.yaml").write_text(yaml.safe_dump({"matrices": [{"models": [*models], "axes": AXES}]}))
        for tier in ("nightly", "pr"):
            times, counts = zip(*(plan(suites, tier) for _ in range(REPEATS)), strict=True)
            print(f"{size:7,} {tier:8} {counts[0]:7,} cases {statistics.median(times):6.2f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
