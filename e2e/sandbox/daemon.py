"""A `gpuyard` daemon that runs as a process in the sandbox."""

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
FORKED = EntryPoint("gpuyard.cli.gpuyard.main:main")
KUBECTL_GPU = EntryPoint("gpuyard.cli.kubectl.main:main")

_numbers = count()


class Daemon:
    def __init__(
        self, name: str, space: ProcessSpace, address: str, *command: str | Path, env: Mapping[str, str]
    ) -> None:
        self._name, self._space, self._address = name, space, address
        flags = ("--metrics-port=0", f"--metrics-address={address}")
        self.process = space.start(f"{name}-{next(_numbers)}", *command, *flags, env=env)

    def logs(self) -> list[Json]:
        """Fails if any line is not JSON."""
        *lines, _unfinished = self.process.log.read_text().split("\n")
        return [json.loads(line) for line in lines]

    def logged(self, text: str, **fields: str) -> Json:
        """Wait for a log line whose message has `text`."""

        def find() -> Json | None:
            running = self.process.running()
            lines = [line for line in self.logs() if text in line["msg"] and fields.items() <= line.items()]
            if not (lines or running):
                raise GpuyardError(f"the {self._name} exited: {self.process.log.read_text()[-2000:]}")
            return lines[-1] if lines else None

        return until(f"the {self._name} to log {text!r}", find)

    def get(self, path: str, purpose: str = "metrics", **options: Any) -> httpx.Response:
        with self._space.network():  # It is plain HTTP, and loading CAs is slow.
            return httpx.get(self.url(purpose) + path, trust_env=False, verify=False, **options)

    def url(self, purpose: str = "metrics") -> str:
        return f"http://{self._address}:{self.logged('listening', **{'for': purpose})['port']}"

    def wait_ready(self) -> None:
        try:
            until(f"the {self._name} to be ready", lambda: self.get("/readyz").is_success)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; it says: {self.get('/readyz').text}") from None
