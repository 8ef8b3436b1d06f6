"""What the chart's tests do with an installed Helm release, and observe of it."""

import json

import pytest

from e2e.sandbox import programs
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import POLICIES, pods
from e2e.sandbox.names import FLEX, GPU
from e2e.sandbox.waiting import NotYet, until
from gpuyard.api.errors import GpuyardError

ALL_DEVICES = [*GPU[:4], FLEX[4]]
POLICY = f"{POLICIES}/default"
WITH_INVENTORY = (
    "--set=history.persistence.enabled=true",
    "--set=agent.podsFromKubelet=true",
    "--set=policy.spec.inventory.metadataFile.enabled=true",
)


def host_root_flag(node):
    """Return the Helm flag that points the agent at the simulated host. A real install differs in no more."""
    return f"--set=agent.hostRoot={node.host.root}"


def add_volume(node, name, **spec):
    """Add a PersistentVolume for the history's claim, since the cluster has no provisioner."""
    folder = node.sandbox.folder / name
    folder.mkdir()
    folder.chmod(0o777)
    volume = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(folder)},
    }
    node.api.create("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume | spec})


def component_pods(node, component):
    """Return the pods of one of gpuyard's components, such as "agent"."""
    return node.api.get(pods("gpuyard"), labelSelector=f"app.kubernetes.io/name=gpuyard-{component}")["items"]


def wait_for_policy(node, condition):
    node.cluster.kubectl("wait", f"--for=condition={condition}", "gpupolicy/default", "--timeout=180s")


def wait_ready(node):
    """Wait until the policy is Ready and one agent is left, and return the metadata of that agent's pod."""
    try:
        wait_for_policy(node, "Ready")
    except GpuyardError:
        pytest.fail(node.cluster.kubectl("describe", "--namespace=gpuyard", "gpupolicy,pods"))

    def only_agent():
        agents = component_pods(node, "agent")
        return agents[0]["metadata"] if len(agents) == 1 else None

    return until("one agent", only_agent)


def logged_problems(node, pod):
    """Return the pod's log lines of any level other than INFO."""
    log = node.cluster.kubectl("logs", "--namespace=gpuyard", pod["name"])
    return [line for line in map(json.loads, log.splitlines()) if line["level"] != "INFO"]


def kubectl_gpu(node, *arguments, account=None):
    """Run the plugin through kubectl itself, which finds it on the path. A failure can be waited out."""
    cluster = node.cluster
    kubeconfig = cluster.write_kubeconfig(account, cluster.token(account)) if account else cluster.kubeconfig
    path = f"PATH={GPUYARD.parent}:{programs.environment()['PATH']}"
    try:
        return cluster.space.run("env", path, "kubectl", "gpu", *arguments, f"--kubeconfig={kubeconfig}")
    except GpuyardError as error:
        raise NotYet(str(error)) from None


def leftovers(node):
    """Return what gpuyard has put on the node and into the cluster."""
    folders = ("plugins", "plugins_registry", "device-plugins")
    sockets = [path for name in folders for path in (node.sandbox.kubelet_root / name).rglob("*.sock")]
    files = [path.name for path in (*sockets, *node.sandbox.cdi_dir.iterdir()) if path.name != "kubelet.sock"]
    kinds = "gpupolicy,pgpu,resourceslices,deviceclasses,daemonsets,validatingadmissionpolicies"
    objects = node.cluster.kubectl("get", kinds, "--all-namespaces", "--output=name").split()
    named = node.cluster.kubectl("get", "clusterroles,roles,leases,jobs", "--all-namespaces", "--output=name")
    labels = node.api.get(node.path)["metadata"]["labels"]
    objects += [key for key in labels if "kubernetes.io/" not in key or "intel" in key]
    return files + objects + [name for name in named.split() if "gpuyard" in name]
