"""Two real nodes, a controller and their servers, and all that can go wrong with them."""

import errno
import signal
from contextlib import contextmanager, suppress
from itertools import count
from os import kill
from pathlib import Path

from e2e.sandbox.controller import ACCOUNT
from e2e.sandbox.kubeapi import CORDONS, pods
from e2e.sandbox.names import SLOTS
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.processes import children
from e2e.sandbox.services import Postgres
from e2e.sandbox.waiting import until
from e2e.suites.maintenance.yard import HOST_ROOT, Yard
from tests.support.otlp_gateway import OtlpGateway

_numbers = count()


class Plant(Yard):
    """Each fault is a block, at the end of which it is mended. Only the first node's agent is ever killed."""

    KILLING = ("agent_killed", "controller_killed", "node_rebooted")
    PASSING = (
        *("nvml_killed", "kubelet_killed", "api_server_stopped", "database_stopped", "gateway_stopped"),
        *("disk_full", "tokens_rotated", "gpu_lost", "gpu_drained"),
    )

    def build(self, chance):
        self._chance, self._anchors = chance, []
        self.postgres = Postgres(self.cluster.space)
        self.gateway = OtlpGateway("http", host=CONTROL_PLANE_ADDRESS)
        self.callback(lambda: self.gateway.stop())  # It is replaced.
        self.rigs = [self._node("h100:3,l4,flex170", "dra"), self._node("l4:2,flex170", "dp")]
        self._issue_tokens()
        self._start_controller()
        nvidia = {"migOnDemand": True, "allowMPS": True}
        self.create(nodeSelector={"no": "node"}, nvidia=nvidia, dra={"manageBinding": True})
        groups = [
            {"slots": [SLOTS[3]], "sharing": {"shares": 2}},
            {"slots": [SLOTS[4]], "virtualFunctions": 2},
        ]
        self.layout(*groups)
        self.gpu_class("any", partitionFilter={"allow": ["1g.10gb"]}, sharingFilter={"deny": ["mps"]})
        for rig in self.rigs:
            self._start_agent(rig)
        self.wait_for_reason("Settled")

    def daemons(self):
        agents = {f"agent on {rig.node.name}": rig.agent.process for rig in self.rigs}
        return agents | {"controller": self.controller.process}

    # The faults

    @contextmanager
    def agent_killed(self):
        self.rigs[0].agent.process.stop(signal.SIGKILL)
        yield
        self._start_agent(self.rigs[0])

    @contextmanager
    def controller_killed(self):
        self.controller.process.stop(signal.SIGKILL)
        yield
        self._start_controller()

    @contextmanager
    def node_rebooted(self):
        (rig := self.rigs[0]).agent.process.stop(signal.SIGKILL)
        rig.node.reboot_with_kubelet_stopped()
        rig.host.reboot()
        yield
        self._start_agent(rig)
        rig.node.start_kubelet()

    @contextmanager
    def nvml_killed(self):
        for pid in children(self._any_rig().agent.process.pid):
            with suppress(ProcessLookupError):
                kill(pid, signal.SIGKILL)
        yield

    @contextmanager
    def kubelet_killed(self):
        (node := self._any_rig().node).kubelet.stop(signal.SIGKILL)
        yield
        node.start_kubelet()

    @contextmanager
    def api_server_stopped(self):
        self.cluster.api_server.stop(signal.SIGKILL)
        yield
        self.cluster.start_api_server()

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
        with (ballast := self._any_rig().state_dir / "ballast").open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(2**16))
            except OSError as error:
                assert error.errno == errno.ENOSPC  # noqa: PT017
        yield
        ballast.unlink()

    @contextmanager
    def tokens_rotated(self):
        old = self._issue_tokens()
        for path in old:
            self.api.delete(path, gracePeriodSeconds="0")
        yield

    @contextmanager
    def gpu_lost(self):
        rig, slot = self._any_rig(), self._chance.choice(SLOTS[:2])
        rig.host.fault(slot, self._chance.choice(("lost", "lost", "xid=79", "overheat", "hang")))
        yield
        rig.host.fault(slot, "clear")

    @contextmanager
    def gpu_drained(self):
        spec = {"node": self._any_rig().node.name, "slot": self._chance.choice(SLOTS[:3])}
        self.put(CORDONS, "GPUCordon", "soak", spec | {"reason": "soak", "drain": True, "force": True})
        yield
        self.api.delete(CORDONS)

    def _any_rig(self):
        return self._chance.choice(self.rigs)

    def _node(self, gpus, mode):
        rig = self.node(gpus, real=(node := self.cluster.add_kubelet_node()))
        rig.state_dir.mkdir(parents=True)
        node.space.run("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", rig.state_dir)
        node.space.run("ln", "-s", rig.host.root, HOST_ROOT)
        rig.state_dir = Path(f"/proc/{node.space.pid}/root{rig.state_dir}")
        rig.checkpoint, rig.cards = rig.state_dir / "checkpoint.json", rig.host.machine.cards
        rig.set_mode(mode)
        return rig

    def _start_agent(self, rig):
        flags = ("--mig-on-demand", "--manage-binding") if rig is self.rigs[0] else ()
        rig.launch("--rescan-interval=1", f"--otlp-endpoint={self.gateway.url}", "--otlp-interval=5", *flags)

    def _start_controller(self):
        self.launch(f"--history-database={self.postgres.url('postgres')}", kubeconfig=self._kubeconfig)

    def _issue_tokens(self):
        """Each is bound to an object, whose deletion revokes it. Returns the paths of the earlier ones."""
        old, self._anchors = self._anchors, []

        def issue(account, kubeconfig, kind, path, **fields):
            name = f"anchor-{next(_numbers)}"
            until("an anchor", lambda: self.api.create(path, {"metadata": {"name": name}, **fields}))
            self._anchors.append(f"{path}/{name}")
            token = self.cluster.token(account, {"apiVersion": "v1", "kind": kind, "name": name})
            return self.cluster.write_kubeconfig(kubeconfig, token)

        self._kubeconfig = issue(ACCOUNT, "soak", "Secret", "/api/v1/namespaces/gpuyard/secrets")
        for rig in self.rigs:
            spec = {
                "nodeName": rig.node.name,
                "serviceAccountName": "gpuyard-agent",
                "automountServiceAccountToken": False,
                "containers": [{"name": "main", "image": "busybox:1.37"}],
            }
            rig.kubeconfig = issue(
                "gpuyard-agent", rig.node.name + "-soak", "Pod", pods("gpuyard"), spec=spec
            )
        return old
