"""Running Python in a fresh process, for its time and its peak memory."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    output: str
    errors: str
    seconds: float
    megabytes: float

    @property
    def cost(self):
        """Time and memory, formatted for a table."""
        seconds = f"{self.seconds:,.0f}" if self.seconds >= 9.95 else f"{self.seconds:#.2g}"
        is_large = self.megabytes >= 1000
        memory = f"{self.megabytes / 1024:.1f} GB" if is_large else f"{self.megabytes:.0f} MB"
        return f"{seconds} s, {memory}"


def run_python(arguments, directory, variables=()):
    command = [sys.executable, *map(str, arguments)]
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": paths.rstrip(os.pathsep), **dict(variables)}
    output, errors = directory / "output", directory / "errors"
    with output.open("w") as stdout, errors.open("w") as stderr:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, cwd=directory, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command[1:])} failed:\n{errors.read_text()[-2000:]}")
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Run(output.read_text(), errors.read_text(), seconds, megabytes)
