"""Runs a Python program as a fork of a process that has already imported gpuyard.

Importing is most of what a short-lived daemon costs, and the tests start hundreds.
"""

import ctypes
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from e2e.sandbox import process_coverage

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["e2e.sandbox.fork_preload"])


class EntryPoint(str):
    """A `module:function`. A command whose first word is one of these is forked rather than executed."""


class Fork:
    """A forked program, with the methods of `subprocess.Popen` that the sandbox uses.

    With a `target`, the program first enters that process's namespaces, as nsenter would.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        cwd: Path,
        env: Mapping[str, str],
        outputs: tuple[Path, Path],
        target: int | None = None,
    ) -> None:
        arguments = [*map(str, command)], cwd, dict(env), outputs, target
        self._process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid or 0

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self, timeout: float) -> int:
        self._process.join(timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)


def enter_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, 0):
        raise OSError(ctypes.get_errno(), "cannot enter the sandbox's namespace")


def _run(
    command: list[str], cwd: Path, env: dict[str, str], outputs: Sequence[Path], target: int | None
) -> None:
    os.setsid()
    for number, path in enumerate(outputs, 1):
        with path.open("ab") as output:
            os.dup2(output.fileno(), number)
    if target:
        for file in [Path(f"/proc/{target}/ns/{name}").open() for name in ("net", "pid", "mnt")]:  # noqa: SIM115
            with file:
                enter_namespace(file.fileno())
        child = os.fork()  # Entering a process namespace takes effect only for children.
        if child:
            _end_as(child)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    with process_coverage.saving():
        pkgutil.resolve_name(command[0])()


def _end_as(child: int) -> None:
    """Wait for the child, and then end with its exit code or its signal."""
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        signal.raise_signal(-code)
    os._exit(code)
