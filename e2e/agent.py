"""A `gpuyard agent` process on one of the sandbox's nodes."""

import json
import sys
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

import httpx

from e2e.kubeapi import Json
from e2e.nodes import Node
from e2e.plugin import Plugin
from e2e.waiting import until
from gpuyard.api.errors import GpuyardError

GPUYARD = Path(sys.executable).with_name("gpuyard")

_numbers = count()


class Agent:
    def __init__(
        self,
        node: Node,
        host_root: Path,
        kubeconfig: Path | None,
        *flags: str,
        command: Sequence[str | Path] = (GPUYARD,),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.node = node
        self._plugins: dict[str, Plugin] = {}
        self.process = node.space.start(
            f"agent-{next(_numbers)}",
            *(*command, "agent", f"--node-name={node.name}", f"--host-root={host_root}"),
            *(f"--kubelet-root={node.kubelet_root}", f"--cdi-dir={node.cdi_dir}"),
            *("--metrics-port=0", f"--metrics-address={node.address}", *flags),
            env={**({"KUBECONFIG": str(kubeconfig)} if kubeconfig else {}), **(env or {})},
        )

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
                raise GpuyardError(f"the agent exited: {self.process.log.read_text()[-2000:]}")
            return lines[-1] if lines else None

        return until(f"the agent to log {text!r}", find)

    def get(self, path: str) -> httpx.Response:
        url = f"http://{self.node.address}:{self.logged('listening')['port']}{path}"
        with self.node.space.network():
            return httpx.get(url, trust_env=False, verify=False)  # Plain HTTP; loading CAs is slow.

    def wait_ready(self) -> None:
        try:
            until("the agent to be ready", lambda: self.get("/readyz").is_success)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; it says: {self.get('/readyz').text}") from None

    def plugin(self, driver: str) -> Plugin:
        if driver not in self._plugins:
            self._plugins[driver] = Plugin(Path(self.logged("serving DRA", driver=driver)["socket"]))
        return self._plugins[driver]
