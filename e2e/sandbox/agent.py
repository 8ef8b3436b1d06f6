"""Runs a `gpuyard agent` process on one of the sandbox's nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from e2e.sandbox.daemon import GPUYARD, Daemon
from e2e.sandbox.dra_client import DraClient
from e2e.sandbox.nodes import KubeletNode, Node


class Agent(Daemon):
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
        self._plugins: dict[str, DraClient] = {}
        variables = {"KUBECONFIG": str(kubeconfig)} if kubeconfig else {}
        if not isinstance(node, KubeletNode):
            # A bare node shares this machine's /var/lib, where a real kubelet may be listening.
            variables["GPUYARD_DEVICE_PLUGIN_DIR"] = str(node.device_plugin_dir)
        super().__init__(
            "agent",
            node.space,
            node.address,
            *(*command, "agent", f"--node-name={node.name}", f"--host-root={host_root}"),
            *(f"--kubelet-root={node.kubelet_root}", f"--cdi-dir={node.cdi_dir}", *flags),
            env={**variables, **(env or {})},
        )

    def plugin(self, driver: str) -> DraClient:
        """Return a client for the agent's DRA socket of that driver, once the agent serves it."""
        if driver not in self._plugins:
            self._plugins[driver] = DraClient(Path(self.logged("serving DRA", driver=driver)["socket"]))
        return self._plugins[driver]
