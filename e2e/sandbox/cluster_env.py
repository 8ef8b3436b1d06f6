"""`ClusterEnv`: one test's use of a shared cluster, with a `ControllerEnv` and any number of `NodeEnv`s."""

import json
import shutil
import subprocess
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from threading import Event, Thread
from typing import Any

from e2e.sandbox.cluster import Cluster
from e2e.sandbox.controller_env import ControllerEnv
from e2e.sandbox.daemon import KUBECTL_GPU
from e2e.sandbox.hosts import HostFactory, host_factory
from e2e.sandbox.kubeapi import (
    CORDONS,
    DISRUPTION_BUDGETS,
    EVENTS,
    GPU_CLASSES,
    LAYOUTS,
    PHYSICAL_GPUS,
    SLICES,
    claim_templates,
    claims,
    pods,
)
from e2e.sandbox.manifests import custom_resource
from e2e.sandbox.names import NVIDIA
from e2e.sandbox.node_env import NodeEnv
from e2e.sandbox.nodes import Node
from e2e.sandbox.peer_crds import PeerKind
from e2e.sandbox.waiting import NotYet, until
from gpuyard.api.json_types import Json
from gpuyard.kube.kinds import GPU_HEALTH_RECORD

_node_numbers = count()


class ClusterEnv(ExitStack):
    """Leaving the `with` block returns the cluster to how it was, through the controller's own teardown.

    A test adds cleanup of its own with `callback` or `enter_context`, which runs after that teardown.
    `close` runs only those callbacks, which is enough when the cluster is about to be removed.
    """

    def __init__(self, cluster: Cluster, folder: Path, create_host: HostFactory | None = None) -> None:
        super().__init__()
        self.cluster = cluster
        self.api = cluster.api
        self.folder = folder
        self.controller = ControllerEnv(cluster)
        self.nodes: list[NodeEnv] = []
        self._create_host = create_host or host_factory(folder)

    def __exit__(self, *_: object) -> None:
        # These run from the last to the first, and each runs even if an earlier one has failed.
        with ExitStack() as steps:
            steps.callback(self.api.delete, PHYSICAL_GPUS)
            steps.callback(self.api.delete, GPU_HEALTH_RECORD.path())
            steps.callback(self.api.delete, EVENTS)
            steps.callback(self.close)
            steps.callback(self._delete_agent_state)
            steps.callback(self.controller.stop)
            steps.callback(self.controller.delete_policies)
            steps.callback(self._stop_agents)
            steps.callback(self._delete_workloads)

    def close(self) -> None:
        super().__exit__(None, None, None)

    def _delete_workloads(self) -> None:
        try:
            self.api.delete(pods("default"))
            until("the pods to go", lambda: not self.names(pods("default")))
        finally:
            for collection in (claims("default"), claim_templates("default"), CORDONS, LAYOUTS, GPU_CLASSES):
                self.api.delete(collection)

    def _stop_agents(self) -> None:
        with ExitStack() as steps:
            for node in self.nodes:
                steps.callback(node.stop_agents)

    def _delete_agent_state(self) -> None:
        """An agent in a pod runs until its policy is gone, and would write its state again until then."""
        for node in self.nodes:
            shutil.rmtree(node.state_dir, ignore_errors=True)

    def keep_history_across_restarts(self) -> None:
        """Give every controller the same history folder. Otherwise each has a temporary one."""
        self.controller.flags.append(f"--history-dir={self.folder / 'history'}")

    def run_simulated_kernels(self) -> None:
        """Have the nodes' simulated kernels act on writes to sysfs, such as a rebind, until the test ends."""
        stop = Event()

        def react() -> None:
            while not stop.wait(0.2):
                for node in list(self.nodes):
                    if hasattr(node, "host"):
                        node.host.react()

        thread = Thread(target=react)
        thread.start()
        self.callback(thread.join)
        self.callback(stop.set)

    # Nodes on which a test runs agents

    def add_node(
        self, gpus: str | None = None, provider_id: str | None = None, sandbox: Node | None = None
    ) -> NodeEnv:
        """Add a node with no agent yet. It is a new one with no kubelet, unless `sandbox` is given."""
        if sandbox is None:
            sandbox = self.cluster.add_bare_node(f"host-{next(_node_numbers)}")
            self.callback(self.api.delete, f"/api/v1/nodes/{sandbox.name}")
        node = NodeEnv(self.cluster, sandbox, "default", self._create_host)
        self.nodes.append(node)
        if provider_id:
            self.api.patch(node.path, {"spec": {"providerID": provider_id}})
        node.bind_token_to_node()
        if gpus:
            node.simulate(gpus)
        return node

    def add_schedulable_node(self, gpus: str, *flags: str) -> NodeEnv:
        """Add a Ready node with an agent and no kubelet. Pods are scheduled to it, and never start."""
        node = self.add_node(gpus)
        room = {"cpu": "8", "memory": "8Gi", "pods": "110"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.patch(f"{node.path}/status", {"status": status})
        node.set_labels({"kubernetes.io/hostname": node.name})
        self.callback(node.delete_slices)
        node.launch_agent("--rescan-interval=1", *flags)
        return node

    # Objects that are deleted when the test ends

    def add_object(
        self, path: str, name: str, labels: Mapping[str, str] | None = None, **fields: Any
    ) -> Json:
        self.callback(self.api.delete, f"{path}/{name}")
        return self.api.create(path, {"metadata": {"name": name, "labels": labels or {}}, **fields})

    def add_node_object(self, name: str, labels: Mapping[str, str] | None = None, **allocatable: str) -> None:
        """Add a Node that has neither a kubelet nor an agent."""
        resources = {"cpu": "1500m", "memory": "1Gi"} | allocatable
        status = {"capacity": resources, "allocatable": resources}
        self.add_object("/api/v1/nodes", name, labels, status=status)

    def add_slice(
        self,
        node: str,
        count: int,
        driver: str = NVIDIA,
        *,
        ours: bool = True,
        name: str | None = None,
        generation: int = 1,
        attributes: Json | None = None,
    ) -> None:
        """Add a ResourceSlice of `count` GPUs, as our agent would publish it, or else a vendor's driver."""
        attributes = {"type": {"string": "gpu"}} | (attributes or {})
        if ours:
            attributes |= {"gpuyard.dev/type": {"string": "gpu"}, "gpuyard.dev/vendor": {"string": "any"}}
        devices = [{"name": f"gpu-{number}", "attributes": attributes} for number in range(count)]
        pool = {"name": node, "generation": generation, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
        labels = {"app.kubernetes.io/managed-by": "gpuyard"}
        self.add_object(SLICES, name or f"{node}-{driver}", labels, spec=spec)

    def add_reserved_claim(self, pod: str, node: str) -> None:
        """Add a claim as it is while `pod` runs. The pod exists too, or Kubernetes would free the claim."""
        spec = {"schedulingGates": [{"name": "test"}], "containers": [{"name": "main", "image": "none"}]}
        uid = self.add_object(pods("default"), pod, spec=spec)["metadata"]["uid"]
        result = {"request": "gpu", "driver": NVIDIA, "pool": node, "device": "gpu-0"}
        self.api.allocate("default", pod, [result])
        status = {"reservedFor": [{"resource": "pods", "name": pod, "uid": uid}]}
        self.api.patch(f"{claims('default')}/{pod}/status", {"status": status})

    def put_secret(self, name: str, **data: str) -> Json:
        """Create or replace a Secret in gpuyard's namespace, and return a reference to it."""
        path = "/api/v1/namespaces/gpuyard/secrets"
        self.api.delete(f"{path}/{name}")
        self.add_object(path, name, stringData=data)
        return {"name": name}

    def block_eviction(self, pod: str) -> str:
        """Give a pod a PodDisruptionBudget named keep-POD that allows no eviction, and return its path."""
        labels = {"app": pod}
        self.api.patch(f"{pods('default')}/{pod}", {"metadata": {"labels": labels}})
        spec = {"minAvailable": 1, "selector": {"matchLabels": labels}}
        self.add_object(DISRUPTION_BUDGETS, f"keep-{pod}", spec=spec)
        path = f"{DISRUPTION_BUDGETS}/keep-{pod}"
        until("the budget to count its pod", lambda: self.api.get(path)["status"]["currentHealthy"])
        return path

    def install_peer_crds(self, *kinds: PeerKind) -> list[str]:
        """Install other projects' CRDs, and return their names as kubectl takes them."""
        crds = [kind.crd() for kind in kinds]
        names = [f"crd/{crd['metadata']['name']}" for crd in crds]
        self.callback(self.cluster.kubectl, "delete", "--ignore-not-found", *names)
        for crd in crds:
            self.api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
        self.cluster.wait_for_crds(*names)
        return names

    # gpuyard's custom resources

    def put_resource(self, path: str, kind: str, name: str, spec: Json) -> None:
        """Create the resource, or merge `spec` into it if it exists."""
        if self.api.exists(f"{path}/{name}"):
            self.api.patch(f"{path}/{name}", {"spec": spec})
        else:
            self.api.create(path, custom_resource(kind, name, spec))

    def put_layout(self, *groups: Json, name: str = "layout") -> None:
        self.put_resource(LAYOUTS, "GPUPartitionLayout", name, {"nodeSelector": {}, "gpus": list(groups)})

    def put_gpu_class(self, name: str, **spec: Any) -> None:
        self.put_resource(GPU_CLASSES, "GPUClass", name, spec)

    def wait_for_reason(self, reason: str, saying: str = "", path: str = f"{LAYOUTS}/layout") -> Json:
        """Wait until the one condition of a layout or a GPUClass has `reason`, and return the status."""

        def status() -> Json:
            body = self.api.get(path)
            (condition,) = body.get("status", {}).get("conditions", [{}])
            is_current = condition.get("observedGeneration") == body["metadata"]["generation"]
            if not (is_current and condition["reason"] == reason and saying in condition.get("message", "")):
                raise NotYet(body.get("status"))
            return dict(body["status"])

        return until(f"{path} to be {reason}, saying {saying!r}", status)

    def wait_for_status(self, path: str, accept: Callable[[Json], object]) -> Json:
        """Wait until `accept` is true of the status of the resource's current generation, and return it."""

        def status() -> Json:
            body = self.api.get(path)
            found = body.get("status")
            generation = body["metadata"]["generation"]
            if not (found and found.get("observedGeneration", generation) == generation and accept(found)):
                raise NotYet(json.dumps(found))
            return dict(found)

        return until(f"the status of {path}", status)

    # Observations

    def names(self, path: str) -> list[str]:
        return sorted(item["metadata"]["name"] for item in self.api.get(path)["items"])

    def live_pods(self) -> list[str]:
        """Return the names of the pods in the namespace `default` that are not terminating."""
        listed = [pod["metadata"] for pod in self.api.get(pods("default"))["items"]]
        return sorted(metadata["name"] for metadata in listed if "deletionTimestamp" not in metadata)

    def kubectl_gpu(self, *arguments: str, code: int = 0, **env: str) -> subprocess.CompletedProcess[str]:
        """Run `kubectl gpu` as the administrator, and fail unless it exits with `code`."""
        env = {"KUBECONFIG": str(self.cluster.kubeconfig)} | env
        done = self.cluster.space.call(KUBECTL_GPU, *arguments, **env)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def all_visible_text(self) -> str:
        """Return the controllers' logs and the objects that they write, to search them for secrets."""
        logs = [daemon.process.log.read_text() for daemon in self.controller.daemons]
        objects = self.cluster.kubectl("get", "gpupolicy,events,configmaps,daemonsets", "-A", "-o", "json")
        return json.dumps([logs, objects])
