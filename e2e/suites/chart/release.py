"""What the chart's tests ask of an installed release."""

import json

import pytest

from e2e.sandbox import programs
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import POLICIES, pods
from e2e.sandbox.waiting import until
from gpuyard.api.errors import GpuyardError

POLICY = f"{POLICIES}/default"
WITH_INVENTORY = (
    "--set=history.persistence.enabled=true",
    "--set=agent.podsFromKubelet=true",
    "--set=policy.spec.inventory.metadataFile.enabled=true",
)


def add_volume(rig, name, **more):
    """It is for the history's claim, as the cluster has no provisioner."""
    (folder := rig.node.folder / name).mkdir()
    folder.chmod(0o777)
    volume = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(folder)},
    }
    rig.api.create("/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": volume | more})


def running(rig, name):
    return rig.api.get(pods("gpuyard"), labelSelector=f"app.kubernetes.io/name=gpuyard-{name}")["items"]


def wait_ready(rig):
    """Returns the agent's pod."""
    try:
        rig.cluster.kubectl("wait", "--for=condition=Ready", "gpupolicy/default", "--timeout=180s")
    except GpuyardError:
        pytest.fail(rig.cluster.kubectl("describe", "--namespace=gpuyard", "gpupolicy,pods"))
    return until("one agent", lambda: len(found := running(rig, "agent")) == 1 and found[0])["metadata"]


def complaints(rig, pod):
    log = rig.cluster.kubectl("logs", "--namespace=gpuyard", pod["name"])
    return [line for line in map(json.loads, log.splitlines()) if line["level"] != "INFO"]


def kubectl_gpu(rig, *arguments, account=None):
    """Through kubectl itself, which finds the plugin on the path."""
    cluster = rig.cluster
    kubeconfig = cluster.write_kubeconfig(account, cluster.token(account)) if account else cluster.kubeconfig
    path = f"PATH={GPUYARD.parent}:{programs.environment()['PATH']}"
    try:
        return cluster.space.run("env", path, "kubectl", "gpu", *arguments, f"--kubeconfig={kubeconfig}")
    except GpuyardError as error:
        raise OSError(str(error)) from None
