"""The program that prints the UUID of each GPU, in the order in which CUDA numbers them. It makes no context."""

import ctypes
import sys
import uuid

_UUID_BYTES = 16


def _require(status: int) -> None:
    if status != 0:
        sys.exit(f"CUDA gave error {status}")


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    _require(cuda.cuInit(0))
    count = ctypes.c_int()
    _require(cuda.cuDeviceGetCount(ctypes.byref(count)))
    for number in range(count.value):
        device = ctypes.c_int()
        _require(cuda.cuDeviceGet(ctypes.byref(device), number))
        identity = ctypes.create_string_buffer(_UUID_BYTES)
        _require(cuda.cuDeviceGetUuid(identity, device))
        print(f"GPU-{uuid.UUID(bytes=identity.raw)}")


if __name__ == "__main__":
    main()
