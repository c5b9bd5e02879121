"""Configures this miniature checkout with CMake, and writes an empty wheel."""

import argparse
import subprocess
import zipfile
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--cuda_architectures", "--build_dir", "--dist_dir", "--trt_root", "--job_count"):
    parser.add_argument(flag)
parser.add_argument("--nvrtc_dynamic_linking", action="store_true")
arguments = parser.parse_args()
if not arguments.nvrtc_dynamic_linking:
    raise SystemExit("CMake found no static NVRTC, as in the base image of 1.3")

subprocess.run(["cmake", "-S", "cpp", "-B", arguments.build_dir], check=True)
Path(arguments.dist_dir).mkdir(exist_ok=True)
with zipfile.ZipFile(Path(arguments.dist_dir, "tensorrt_llm-0-py3-none-any.whl"), "w") as wheel:
    wheel.writestr("miniature.py", f"ARCHITECTURES = {arguments.cuda_architectures!r}")
    wheel.writestr("tensorrt_llm-0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: 0\n")
    wheel.writestr("tensorrt_llm-0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr("tensorrt_llm-0.dist-info/RECORD", "")
