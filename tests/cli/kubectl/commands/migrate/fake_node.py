"""An API server with one node, on which an operator and an agent follow the labels one request late."""

import asyncio
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

from gpuyard.api.modes import Mode
from gpuyard.cli.kubectl.commands.migrate import node_facts, node_move
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ClusterFacts
from gpuyard.cli.kubectl.commands.migrate.node_move import MoveOptions
from gpuyard.cli.kubectl.commands.migrate.rollback import Rollback
from gpuyard.cli.kubectl.commands.migrate.takeover import Takeover
from gpuyard.cli.kubectl.shared import waiting
from gpuyard.cli.kubectl.shared.other_stacks import StackDaemonSet
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpu
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.vendors.other_stacks import recognize_daemon_set

NODE = "node-0"
GPU = "nvidia.com/gpu"
MODE = "gpuyard.dev/mode"
SWITCH = "nvidia.com/gpu.deploy."
PRODUCT = "nvidia.com/gpu.product"
OUR_DEVICE = "gpu-0000-18-00-0"

SHARED = {"nvidia-driver-daemonset": "driver", "nvidia-container-toolkit-daemonset": "container-toolkit"}
PLUGIN_STACK = SHARED | {
    "nvidia-device-plugin-daemonset": "device-plugin",
    "gpu-feature-discovery": "gpu-feature-discovery",
    "nvidia-mig-manager": "mig-manager",
    "nvidia-dcgm-exporter": "dcgm-exporter",
    "nvidia-operator-validator": "operator-validator",
}
DRA_STACK = SHARED | {
    "nvidia-dra-driver-kubelet-plugin": "dra-driver",
    "nvidia-dra-validator": "dra-validator",
}


class Killed(BaseException):
    pass


def daemon_set(name, selector, namespace="gpu-operator", **container):
    spec = {"nodeSelector": selector, "containers": [{"name": "main", **container}]}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": {"template": {"spec": spec}}}


def operator_daemon_sets(stack, **container):
    return [daemon_set(name, {f"{SWITCH}{switch}": "true"}, **container) for name, switch in stack.items()]


def cluster_facts(daemon_sets, policy_mode=Mode.DP):
    recognized = [(recognize_daemon_set(item), item) for item in daemon_sets]
    stack = [StackDaemonSet(part, item) for part, item in recognized if part]
    return ClusterFacts(policy_mode, stack, [item for part, item in recognized if not part])


class FakeNode:
    """It fails the test as soon as both stacks may serve the node."""

    def __init__(self, stack=PLUGIN_STACK):
        self.daemon_sets = operator_daemon_sets(stack)
        labels = {f"{SWITCH}{switch}": "true" for switch in stack.values()}
        labels |= {MODE: "none", "gpuyard.dev/observed-for": "nvidia", PRODUCT: "NVIDIA-L4-SHARED"}
        self.node = {
            "metadata": {"name": NODE, "labels": labels, "annotations": {}, "resourceVersion": "1"},
            "spec": {},
            "status": {"conditions": [{"type": "Ready", "status": "True"}]},
        }
        self.agent_offers = 20
        self.workloads, self.claims, self.warnings = [], {}, []
        self.patches = 0
        self.killed_after = None
        self._daemon_pods = {}
        self._seen_labels = dict(labels)
        self.settle()

    @property
    def labels(self):
        return self.node["metadata"]["labels"]

    @property
    def running(self):
        return set(self._daemon_pods)

    def add_pod(self, name, device=None, driver="gpu.nvidia.com"):
        """The pod has `device` through a claim, or else a GPU from a device plugin."""
        spec = {"containers": [{"name": "main", "resources": {"limits": {} if device else {GPU: "1"}}}]}
        if device:
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
            results = [{"driver": driver, "device": device}]
            self.claims[name] = {"status": {"allocation": {"devices": {"results": results}}}}
        self.workloads.append({"metadata": {"name": name, "namespace": "team"}, "spec": spec, "status": {}})

    def start(self, target=Mode.DP, predicted=None, **options):
        return self.run(Takeover(*self._arguments(options), target, predicted))

    def back(self, **options):
        return self.run(Rollback(*self._arguments(options)))

    def _arguments(self, options):
        session = SimpleNamespace(warn=self.warnings.append, report_waiting=print)
        return session, self, cluster_facts(self.daemon_sets), MoveOptions(20, **options), NODE

    def run(self, move):
        gpu = Gpu("nvidia", PciDevice("0000:18:00.0", 0x10DE))
        ticks = iter(range(10**6))

        async def list_gpus(*_):
            return [PhysicalGpu(NODE, gpu, {"status": {"phase": "Ready"}})]

        async def sleep(_):
            pass

        with (
            patch.object(node_facts, "list_gpus", list_gpus),
            patch.object(node_move, "list_gpus", list_gpus),
            patch.object(waiting, "time", SimpleNamespace(monotonic=lambda: next(ticks))),
            patch.object(waiting, "asyncio", SimpleNamespace(sleep=sleep)),
        ):
            asyncio.run(node_move.lift_leftover_taints(self, [self.node]))
            return asyncio.run(move.run())

    def settle(self):
        for _ in range(3):
            self._react()

    def _react(self):
        labels, self._seen_labels = self._seen_labels, dict(self.labels)
        before = self.running
        self._daemon_pods = {
            name: _daemon_pod(item)
            for item in self.daemon_sets
            if item["spec"]["template"]["spec"]["nodeSelector"].items() <= labels.items()
            and ((name := item["metadata"]["name"]) in before or not self.node["spec"].get("taints"))
        }
        has_plugin = "nvidia-device-plugin-daemonset" in self.running
        has_driver = "nvidia-dra-driver-kubelet-plugin" in self.running
        assert has_driver or "nvidia-dra-validator" not in before, "the validator cannot end"
        mode = labels.get(MODE, "dp")
        assert mode == "none" or not (has_plugin or has_driver or "nvidia-mig-manager" in self.running)
        count = 20 if has_plugin else self.agent_offers if mode == "dp" else 0
        self.node["status"] |= {"capacity": {GPU: str(count)}, "allocatable": {GPU: str(count)}}
        ours = {"name": OUR_DEVICE, "attributes": {"gpuyard.dev/type": {"string": "gpu"}}}
        self._devices = [{"name": "gpu-0"}] if has_driver else [ours] if mode == "dra" else []

    # The client's methods

    async def get(self, path):
        if "/resourceclaims/" in path:
            return self.claims[path.rpartition("/")[2]]
        self._react()
        return deepcopy(self.node)

    get_or_none = get

    async def list_or_none(self, path, query=None):
        if path.endswith("/pods"):
            return [*self._daemon_pods.values(), *self.workloads]
        if path.endswith("/resourceslices"):
            pool = {"name": NODE, "generation": 1, "resourceSliceCount": 1}
            spec = {"driver": "gpu.nvidia.com", "nodeName": NODE, "pool": pool, "devices": self._devices}
            return [{"metadata": {"name": "slice"}, "spec": spec}]
        return []

    async def patch(self, path, body):
        if self.patches == self.killed_after:
            raise Killed
        self.patches += 1
        _merge(self.node, body)


def _daemon_pod(item):
    metadata = item["metadata"] | {
        "labels": {"pod-template-generation": "1"},
        "ownerReferences": [{"kind": "DaemonSet", "name": item["metadata"]["name"]}],
    }
    return {"metadata": metadata, "spec": item["spec"]["template"]["spec"] | {"nodeName": NODE}, "status": {}}


def _merge(stored, changes):
    for key, value in changes.items():
        if isinstance(value, dict):
            _merge(stored.setdefault(key, {}), value)
        elif value is None:
            stored.pop(key, None)
        else:
            stored[key] = value
