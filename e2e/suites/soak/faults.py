"""The system that the soak runs on, and the faults that it injects into it."""

import errno
import os
import signal
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from e2e.sandbox.controller import ACCOUNT
from e2e.sandbox.controller_env import NO_NODE
from e2e.sandbox.kubeapi import CORDONS, pods
from e2e.sandbox.names import SLOTS
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.processes import children
from e2e.sandbox.services import Postgres
from e2e.sandbox.waiting import until
from e2e.suites.maintenance.node_pods import HOST_ROOT, enable_node_pods
from tests.support.otlp_gateway import OtlpGateway

RESTARTING_FAULTS = ("agent_killed", "controller_killed", "node_rebooted")
"""The faults that replace one of gpuyard's daemons with a new process."""
OTHER_FAULTS = (
    "nvml_killed",
    "kubelet_killed",
    "api_server_stopped",
    "database_stopped",
    "gateway_stopped",
    "disk_full",
    "tokens_rotated",
    "gpu_lost",
    "gpu_drained",
)


class FaultInjector:
    """Starts two real nodes, a controller, PostgreSQL and an OTLP gateway, and breaks them on demand.

    Each fault is a context manager that repairs it at the end. Only the dra node's agent is ever killed.
    """

    def __init__(self, env, random):
        self._env = env
        self._random = random
        self._anchor_numbers = count()
        self._anchors = []
        enable_node_pods(env)
        self.postgres = Postgres(env.cluster.space)
        self.gateway = OtlpGateway("http", host=CONTROL_PLANE_ADDRESS)
        env.callback(lambda: self.gateway.stop())  # A fault replaces the gateway, so it is looked up late.
        self.dra_node = self._add_node("h100:3,l4,flex170", "dra")
        self.dp_node = self._add_node("l4:2,flex170", "dp")
        self._issue_tokens()
        self._start_controller()
        nvidia = {"migOnDemand": True, "allowMPS": True}
        env.controller.create_policy(nodeSelector=NO_NODE, nvidia=nvidia, dra={"manageBinding": True})
        env.put_layout(
            {"slots": [SLOTS[3]], "sharing": {"shares": 2}}, {"slots": [SLOTS[4]], "virtualFunctions": 2}
        )
        env.put_gpu_class("any", partitionFilter={"allow": ["1g.10gb"]}, sharingFilter={"deny": ["mps"]})
        for node in env.nodes:
            self._start_agent(node)
        env.wait_for_reason("Settled")

    def daemons(self):
        """Return the current processes of the agents and the controller, by name."""
        agents = {f"agent on {node.name}": node.agent.process for node in self._env.nodes}
        return agents | {"controller": self._env.controller.daemon.process}

    # The faults

    @contextmanager
    def agent_killed(self):
        self.dra_node.agent.process.stop(signal.SIGKILL)
        yield
        self._start_agent(self.dra_node)

    @contextmanager
    def controller_killed(self):
        self._env.controller.daemon.process.stop(signal.SIGKILL)
        yield
        self._start_controller()

    @contextmanager
    def node_rebooted(self):
        node = self.dra_node
        node.agent.process.stop(signal.SIGKILL)
        node.sandbox.reboot_with_kubelet_stopped()
        node.host.reboot()
        yield
        self._start_agent(node)
        node.sandbox.start_kubelet()

    @contextmanager
    def nvml_killed(self):
        for pid in children(self._any_node().agent.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        yield

    @contextmanager
    def kubelet_killed(self):
        sandbox = self._any_node().sandbox
        sandbox.kubelet.stop(signal.SIGKILL)
        yield
        sandbox.start_kubelet()

    @contextmanager
    def api_server_stopped(self):
        self._env.cluster.api_server.stop(signal.SIGKILL)
        yield
        self._env.cluster.start_api_server()

    @contextmanager
    def database_stopped(self):
        self.postgres.stop()
        yield
        self.postgres.start()

    @contextmanager
    def gateway_stopped(self):
        self.gateway.stop()
        yield
        self.gateway = OtlpGateway("http", host=CONTROL_PLANE_ADDRESS, port=self.gateway.port)

    @contextmanager
    def disk_full(self):
        ballast = self._any_node().state_dir / "ballast"
        with ballast.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**16))
            except OSError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
        yield
        ballast.unlink()

    @contextmanager
    def tokens_rotated(self):
        old_anchors = self._anchors
        self._issue_tokens()
        for path in old_anchors:
            self._env.api.delete(path, gracePeriodSeconds="0")
        yield

    @contextmanager
    def gpu_lost(self):
        host = self._any_node().host
        slot = self._random.choice(SLOTS[:2])
        host.fault(slot, self._random.choice(("lost", "lost", "xid=79", "overheat", "hang")))
        yield
        host.fault(slot, "clear")

    @contextmanager
    def gpu_drained(self):
        gpu = {"node": self._any_node().name, "slot": self._random.choice(SLOTS[:3])}
        drain = {"reason": "soak", "drain": True, "force": True}
        self._env.put_resource(CORDONS, "GPUCordon", "soak", gpu | drain)
        yield
        self._env.api.delete(CORDONS)

    def _any_node(self):
        return self._random.choice(self._env.nodes)

    def _add_node(self, gpus, mode):
        """The agent's state is on a small disk of its own, which `disk_full` can fill."""
        kubelet = self._env.cluster.add_kubelet_node()
        node = self._env.add_node(gpus, sandbox=kubelet)
        node.state_dir.mkdir(parents=True)
        kubelet.space.run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", node.state_dir)
        kubelet.space.run("ln", "-s", node.host.root, HOST_ROOT)
        # The mount shows only in the node's mount namespace, so the test reaches it through /proc.
        node.state_dir = Path(f"/proc/{kubelet.space.pid}/root{node.state_dir}")
        node.set_mode(mode)
        return node

    def _start_agent(self, node):
        flags = ["--rescan-interval=1", f"--otlp-endpoint={self.gateway.url}", "--otlp-interval=5"]
        if node is self.dra_node:
            flags += ["--mig-on-demand", "--manage-binding", "--allow-mps"]
        node.launch_agent(*flags)

    def _start_controller(self):
        database = f"--history-database={self.postgres.url('postgres')}"
        self._env.controller.launch(database, kubeconfig=self._controller_kubeconfig)

    def _issue_tokens(self):
        """Put new tokens into the kubeconfigs. Each is bound to an anchor, whose deletion revokes it."""
        cluster = self._env.cluster
        self._anchors = []

        def issue(account, kubeconfig_name, kind, path, **fields):
            name = f"anchor-{next(self._anchor_numbers)}"
            until("an anchor", lambda: cluster.api.create(path, {"metadata": {"name": name}, **fields}))
            self._anchors.append(f"{path}/{name}")
            token = cluster.token(account, {"apiVersion": "v1", "kind": kind, "name": name})
            return cluster.write_kubeconfig(kubeconfig_name, token)

        self._controller_kubeconfig = issue(ACCOUNT, "soak", "Secret", "/api/v1/namespaces/gpuyard/secrets")
        for node in self._env.nodes:
            spec = {
                "nodeName": node.name,
                "serviceAccountName": "gpuyard-agent",
                "automountServiceAccountToken": False,
                "containers": [{"name": "main", "image": "busybox:1.37"}],
            }
            node.kubeconfig = issue("gpuyard-agent", f"{node.name}-soak", "Pod", pods("gpuyard"), spec=spec)
