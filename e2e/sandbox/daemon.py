"""Runs a `gpuyard` daemon as a process in the sandbox, and reads its log and its HTTP endpoints."""

import json
import sys
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import httpx

from e2e.sandbox.fork_server import EntryPoint
from e2e.sandbox.processes import ProcessSpace
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json

GPUYARD = Path(sys.executable).with_name("gpuyard")
"""The installed command. `FORKED` runs the same program, and starts a second or two sooner."""
FORKED = EntryPoint("gpuyard.cli.gpuyard.main:main")
KUBECTL_GPU = EntryPoint("gpuyard.cli.kubectl.main:main")

_numbers = count()


class Daemon:
    def __init__(
        self, name: str, space: ProcessSpace, address: str, *command: str | Path, env: Mapping[str, str]
    ) -> None:
        self._name = name
        self._space = space
        self._address = address
        self._ports: dict[str, int] = {}
        flags = ("--metrics-port=0", f"--metrics-address={address}")
        self.process = space.start(f"{name}-{next(_numbers)}", *command, *flags, env=env)

    def logs(self) -> list[Json]:
        """Return the complete lines of the log. It fails if any line is not JSON."""
        *lines, _unfinished = self.process.log.read_text().split("\n")
        return [json.loads(line) for line in lines]

    def tracebacks(self) -> list[Json]:
        return [line for line in self.logs() if "traceback" in line]

    def logged(self, text: str, **fields: str) -> Json:
        """Wait for a log line whose message contains `text` and that has `fields`, and return it."""

        def find() -> Json | None:
            running = self.process.running()
            lines = [line for line in self.logs() if text in line["msg"] and fields.items() <= line.items()]
            if not (lines or running):
                raise GpuyardError(f"the {self._name} exited: {self.process.log.read_text()[-2000:]}")
            return lines[-1] if lines else None

        return until(f"the {self._name} to log {text!r}", find)

    def get(self, path: str, purpose: str = "metrics", **options: Any) -> httpx.Response:
        # The endpoint is plain HTTP, and verify=False saves the time that loading the CAs takes.
        with self._space.network():
            return httpx.get(self.url(purpose) + path, trust_env=False, verify=False, **options)

    def url(self, purpose: str = "metrics") -> str:
        return f"http://{self._address}:{self.port(purpose)}"

    def port(self, purpose: str = "metrics") -> int:
        """Return the port that the daemon has chosen for `purpose`, which it logs once."""
        if purpose not in self._ports:
            self._ports[purpose] = int(self.logged("listening", **{"for": purpose})["port"])
        return self._ports[purpose]

    def wait_ready(self) -> None:
        try:
            until(f"the {self._name} to be ready", lambda: self.get("/readyz").is_success)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; it says: {self.get('/readyz').text}") from None
