"""A compiled Triton kernel, and the limits that it is held to."""

import re
import subprocess
from typing import NamedTuple

from tests.support.hopper import assembler

#: The most that a block may have, in KiB, from NVIDIA's table of compute capabilities.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
#: Exact products at head size 256 spill up to this. A little further on, ptxas gives up, keeps 32
#: registers and spills 10,000 bytes, and the kernel takes twenty times as long.
MOST_SPILLED_BYTES = 2560


class Kernel(NamedTuple):
    name: str
    shared_bytes: int
    ptx: str

    def report(self, folder):
        """That of the assembler that JAX would run at the first launch."""
        ptxas = assembler.root() / "bin/ptxas"
        (folder / "kernel.ptx").write_text(self.ptx)
        command = [ptxas, "-v", "-arch", re.search(r"\.target (\w+)", self.ptx)[1], "kernel.ptx"]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr

    def spilled_bytes(self, folder):
        report = self.report(folder)
        found = re.search(r"(\d+) bytes spill stores", report)
        assert found, report
        return int(found[1])


def assert_they_fit(kernels, capability, folder):
    for kernel in kernels:
        assert re.search(rf"\.target sm_{capability}a?\b", kernel.ptx)
        assert kernel.shared_bytes <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert kernel.spilled_bytes(folder) <= MOST_SPILLED_BYTES, kernel.name
        assert not assembler.endangered_negations(kernel.ptx), kernel.name
