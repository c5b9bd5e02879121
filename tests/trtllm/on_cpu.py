"""enginegate, with the trtllm backend allowed onto the CPU, where the stand-in computes."""

import sys

from enginegate.backends.trtllm import spec
from enginegate.cli import main

real = spec.TrtllmSpec.__init__
spec.TrtllmSpec.__init__ = lambda self, **fields: real(self, **fields | {"runs_on_cpu": True})
sys.exit(main())
