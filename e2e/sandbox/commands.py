"""Runs a command to its end. A failure raises an error that shows the command's output."""

import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from gpuyard.api.errors import GpuyardError


def run(
    *command: str | Path,
    input: str | None = None,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Return the command's output. Without `env` it gets the user's environment, with any proxy settings."""
    done = subprocess.run(command, input=input, cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise GpuyardError(f"`{' '.join(map(str, command))}` failed: {(done.stdout + done.stderr).strip()}")
    return done.stdout


def run_main(main: Callable[[], object]) -> None:
    """Run a script's main function. An expected error becomes one line, and exit code 1."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then removes a running cluster too.
    try:
        main()
    except (GpuyardError, TimeoutError) as error:
        sys.exit(f"error: {error}")
