"""Compiles the simulator's libraries and programs, once in each process."""

import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from gpuyard.api.errors import GpuyardError


@cache
def compile_c(source: str, *flags: str) -> bytes:
    """Return the program or library made from `source`, a path relative to the simulator's package."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        try:
            command = [
                *compiler,
                *flags,
                "-o",
                str(output),
                str(Path(__file__).parent / source),
                "-ldl",
                "-pthread",
            ]
            subprocess.run(command, check=True, capture_output=True, text=True)
        except FileNotFoundError:
            raise GpuyardError(
                f"simulating NVIDIA's driver needs a C compiler, and {compiler[0]} is not installed"
            ) from None
        except subprocess.CalledProcessError as error:
            raise GpuyardError(f"cannot compile the simulator's {source}: {error.stderr.strip()}") from None
        return output.read_bytes()
