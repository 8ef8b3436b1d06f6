"""The Dockerfile's image, installed from deploy/ on a cluster of its own."""

import json
import os

import pytest

from e2e import dockerfile, programs
from e2e.cluster import Cluster
from e2e.kubeapi import SLICES, KubeApi, pods
from e2e.space import why_no_namespaces
from e2e.waiting import until
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost
from tests.cluster.rig import Rig
from tests.names import FLEX, GPU, NVIDIA, SLOTS

pytestmark = [
    pytest.mark.skipif(bool(why_no_namespaces()), reason=str(why_no_namespaces())),
    pytest.mark.timeout(600),
]

EVENTS = "/api/v1/namespaces/default/events"


def overlay(folder, host):
    """All that differs from a real installation: the host's root is the simulated one."""
    env = [{"name": "GPUYARD_RUNTIME_HOST_ROOT", "value": str(host)}]
    spec = {
        "containers": [{"name": "agent", "env": env}],
        "volumes": [{"name": "host", "hostPath": {"path": str(host)}}],
    }
    metadata = {"name": "gpuyard-agent", "namespace": "gpuyard"}
    patch = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": metadata,
        "spec": {"template": {"spec": spec}},
    }
    base = os.path.relpath(programs.PROJECT / "deploy", folder)
    folder.mkdir()
    (folder / "kustomization.yaml").write_text(
        json.dumps({"resources": [base], "patches": [{"patch": json.dumps(patch)}]})
    )
    return folder


def roll_out(cluster):
    cluster.kubectl("rollout", "status", "--namespace=gpuyard", "daemonset/gpuyard-agent", "--timeout=120s")
    return until(
        "one agent", lambda: len(found := cluster.api.get(pods("gpuyard"))["items"]) == 1 and found[0]
    )


@pytest.fixture(scope="module")
def installed():
    dockerfile.install()
    with Cluster() as cluster:
        rig = Rig(cluster, cluster.add_kubelet_node(), "default", None)
        rig.node.ctr("images", "import", dockerfile.build(rig.node.space))
        rig.host = SimulatedHost.create(rig.node.folder / "host", models.machine("h100:2,flex170", "image"))
        cluster.kubectl("apply", "--kustomize", overlay(cluster.folder / "overlay", rig.host.root))
        roll_out(cluster)
        yield rig


def test_the_agent_in_its_pod_serves_a_gpu_pod_through_an_update(installed):
    rig, cluster = installed, installed.cluster
    rig.wait_for_offer([*GPU[:2], FLEX[2]])
    rig.run_pod("before")
    assert rig.host.machine.cards[0].nvml["uuid"] in rig.shell("before", "nvidia-smi -L")
    slices, old = rig.api.slices(rig.node.name), roll_out(cluster)["metadata"]["name"]

    cluster.kubectl("rollout", "restart", "--namespace=gpuyard", "daemonset/gpuyard-agent")
    new = roll_out(cluster)["metadata"]["name"]
    rig.run_pod("after")
    assert (rig.gpu_nodes("after"), rig.api.slices(rig.node.name)) == (["nvidia1"], slices)
    assert rig.pod("before")["status"]["containerStatuses"][0]["restartCount"] == 0
    rig.delete_pod("before")
    log = [json.loads(line) for line in cluster.kubectl("logs", "--namespace=gpuyard", new).splitlines()]
    assert new != old
    assert [line for line in log if line["level"] != "INFO"] == []

    rig.host.fault(SLOTS[0], "lost")
    assert SLOTS[0] in rig.wait_for_event("GPULost")


def test_an_agent_can_write_only_for_its_own_node(installed):
    cluster, node = installed.cluster, installed.node.name
    pod = roll_out(cluster)["metadata"]
    bound_to = {"apiVersion": "v1", "kind": "Pod", "name": pod["name"], "uid": pod["uid"]}
    bindings = (bound_to, {"apiVersion": "v1", "kind": "Node", "name": node}, None)
    agent, on_host, unbound = (
        KubeApi(cluster.space, cluster.server, cluster.authority, cluster.agent_token(to)) for to in bindings
    )

    def slice_(node_name=node, pool=node, driver=NVIDIA):
        spec = {"driver": driver, "nodeName": node_name, "pool": {"name": pool, "resourceSliceCount": 1}}
        return {"metadata": {"name": "trial"}, "spec": spec}

    def event(name):
        return {"metadata": {"name": "trial"}, "involvedObject": {"kind": "Node", "name": name}}

    def refusal(client, method, path, body=None):
        return client.send(method, path, body, {"dryRun": "All"}, allow=403).json().get("message", "")

    assert refusal(agent, "POST", SLICES, slice_()) == refusal(agent, "POST", EVENTS, event(node)) == ""
    assert refusal(on_host, "POST", SLICES, slice_()) == ""
    for other in (slice_("other", "other"), slice_(pool="other"), slice_(driver="nic.example.com")):
        assert f"the agent on {node} may write only" in refusal(agent, "POST", SLICES, other)
    theirs = cluster.api.create(SLICES, slice_("other", "other"))
    assert "may write only" in refusal(agent, "PUT", f"{SLICES}/trial", theirs)
    assert "may write only" in refusal(agent, "DELETE", f"{SLICES}/trial")
    assert "only Events about that node" in refusal(agent, "POST", EVENTS, event("other"))
    assert "must be bound" in refusal(unbound, "POST", EVENTS, event(node))
