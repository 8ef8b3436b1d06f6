"""The part `pods`: what a GPU adds to a pod's start, beside NVIDIA's DRA driver if it is given.

The host has the files of NVIDIA's real user-space driver, so each container gets all of the real mounts.
"""

import shlex
import statistics
import time
from collections import defaultdict

from e2e.benchmarks.bench_agent import DRIVER, GPUS, Figures, peer_environment
from e2e.sandbox import real_driver, workload_images
from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.nodes import KubeletNode
from e2e.sandbox.waiting import until
from gpuyard.api.json_types import Json

_ROUNDS = 7
"""The number of pods of each kind in one run. The figure is their median."""
_NAMESPACE = "default"
_CLASS = "benchmark"


def measure(count: int, peer: str | None) -> dict[str, list[Figures]]:
    archive = workload_images.archive()
    with Cluster() as cluster:
        spec = {"selectors": [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]}
        cluster.api.create(
            "/apis/resource.k8s.io/v1/deviceclasses", {"metadata": {"name": _CLASS}, "spec": spec}
        )
        nodes = {"gpuyard": _start(cluster, None)} | ({"peer": _start(cluster, peer)} if peer else {})
        for node in nodes.values():
            node.ctr("images", "import", archive)
            _seconds_to_start(cluster, node, "warm-up", with_gpu=True)
        runs: dict[str, list[Figures]] = {name: [] for name in nodes}
        for run in range(count):
            print(f"Measuring the start of pods, run {run + 1} of {count}", flush=True)
            seconds = defaultdict(list)
            turns = [(name, with_gpu) for name in nodes for with_gpu in (False, True)]
            for number in range(_ROUNDS):
                for name, with_gpu in turns:
                    pod = f"{name}-{run}-{number}-{with_gpu:d}"
                    seconds[name, with_gpu].append(_seconds_to_start(cluster, nodes[name], pod, with_gpu))
            for name in nodes:
                without, with_one = (statistics.median(seconds[name, gpu]) * 1e3 for gpu in (False, True))
                runs[name].append({"plain_pod_ms": without, "gpu_pod_ms": with_one - without})
        return runs


def _start(cluster: Cluster, peer: str | None) -> KubeletNode:
    node = cluster.add_kubelet_node()
    driver = real_driver.create(node.folder / "host", f"h100:{GPUS}")
    if peer:
        env = peer_environment(cluster, node) | {"DRIVER_ROOT": str(driver.host.root)}
        node.space.start("peer", *shlex.split(peer), env=env)
    else:
        Agent(node, driver.host.root, cluster.kubeconfig, command=driver.agent_command()).wait_ready()
    until("a slice", lambda: cluster.api.slices(node.name))
    return node


def _seconds_to_start(cluster: Cluster, node: KubeletNode, name: str, with_gpu: bool) -> float:
    """The container's first act is to create a file on the node, so the time includes no status update."""
    container: Json = {
        "name": "main",
        "image": workload_images.PYTHON,
        "command": ["touch", f"/node/{name}"],
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
    }
    spec: Json = {
        "nodeSelector": {"kubernetes.io/hostname": node.name},
        "automountServiceAccountToken": False,
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": [{"name": "node", "hostPath": {"path": str(node.folder)}}],
    }
    if with_gpu:
        wanted = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": _CLASS}}]}}
        cluster.api.create(claims(_NAMESPACE), {"metadata": {"name": name}, "spec": wanted})
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimName": name}]
        container["resources"] = {"claims": [{"name": "gpu"}]}
    began = time.time()
    path = f"{pods(_NAMESPACE)}/{name}"
    stamp = node.folder / name
    cluster.api.create(pods(_NAMESPACE), {"metadata": {"name": name}, "spec": spec})
    until(f"{name} to start", stamp.exists)
    seconds = stamp.stat().st_mtime - began
    cluster.api.delete(path)
    until(f"{name} to go", lambda: not cluster.api.exists(path))
    stamp.unlink()
    if with_gpu:
        cluster.api.delete(f"{claims(_NAMESPACE)}/{name}")
    return seconds
