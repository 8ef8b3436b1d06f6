"""For each cause, a pod that the real scheduler or kubelet holds for it."""

import json

import pytest

from e2e.sandbox.kubeapi import CORDONS
from e2e.sandbox.names import GPU, INTEL, NVIDIA, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until
from e2e.suites.kubectl.pods import is_held, remove, submit, wait_placed
from e2e.suites.partitions.workshop import opaque, profile
from tests.support.claim_configs import nvidia_config


def explain(site, name, code=3, **env):
    return json.loads(site.kubectl_gpu("explain", name, "-ojson", code=code, **env).stdout)


def held(site, *requests, **fields):
    submit(site, "held", *requests, **fields)
    assert is_held(site, "held")
    found = explain(site, "pod/held")
    remove(site, "held")
    return found["cause"], found["message"]


def at(slot):
    return f"device.attributes['resource.kubernetes.io'].pciBusID == '{slot}'"


def test_what_the_pod_itself_gets_wrong(site):
    rig = site.bare("h100:2,l4:2")
    rig.wait_for_offer(GPU[:4])
    assert held(site, request("gpu.nvidia.con")) == (
        "MissingClass",
        f"There is no DeviceClass gpu.nvidia.con; did you mean {NVIDIA}?",
    )
    assert held(site, limits={"nvidia.com/gpus": 1})[0] == "MissingClass"
    submit(site, "unclaimed", resourceClaims=[{"name": "gpu", "resourceClaimName": "typo"}])
    assert explain(site, "unclaimed")["cause"] == "MissingClaim"
    cause, message = held(site, request(cel=f"device.attributes['{NVIDIA}'].product == 'H100'"))
    assert (cause, message.endswith('the device has no "product".')) == ("CELError", True)
    large = f"device.capacity['{NVIDIA}'].memory.compareTo(quantity('100Gi')) >= 0"
    assert held(site, request(cel=large))[0] == held(site, request(INTEL))[0] == "NoMatch"
    assert held(site, request(count=5))[0] == held(site, limits={NVIDIA_GPU: 5})[0] == "TooFewOnOneNode"
    alike = [{"matchAttribute": "gpuyard.dev/model"}]
    assert held(site, request(count=3), constraints=alike)[0] == "UnmetConstraint"
    assert held(site, request(), nodeSelector={"pool": "none"})[0] == "NodeSelector"
    assert held(site, request(), limits={"cpu": 64})[0] == "NotTheGPUs"

    cause, message = held(site, request(cel="url('https://example.com/').getHost() == device.driver"))
    assert (cause, "cannot be evaluated here" in message) == ("Unknown", True)
    submit(site, "ignored", request(), schedulerName="absent")
    assert "cannot be told" in explain(site, "ignored")["message"]

    site.api.patch(
        f"/api/v1/nodes/{rig.node.name}",
        {"spec": {"taints": [{"key": "a", "value": "b", "effect": "NoSchedule"}]}},
    )
    until("the scheduler to know", lambda: held_or_removed(site))
    cause, message = held(site, request())
    assert (cause, "a=b:NoSchedule" in message) == ("NodeTaints", True)


def held_or_removed(site):
    submit(site, "probe", request())
    found = is_held(site, "probe")
    remove(site, "probe")
    return found


@pytest.mark.parametrize("flags", [(), ("--no-device-taints",)])
def test_what_the_fleet_lacks(site, flags):
    first, second = site.bare("h100:4", *flags), site.bare("h100:2", *flags)
    site.wait_for_phases(first, *["Ready"] * 4)
    first.host.fault(SLOTS[0], "xid=79")
    site.put(CORDONS, "GPUCordon", "test", {"node": first.node.name, "slot": SLOTS[3], "reason": "test"})
    until("both to be out", lambda: set(first.devices()) - set(first.taints()) == set(GPU[1:3]))
    second.wait_for_offer(GPU[:2])
    until(
        "the table",
        lambda: "4 0 2 2" in " ".join(site.kubectl_gpu("free", f"--class={NVIDIA}").stdout.split()),
    )

    def on(rig, slot):
        return {"nodeSelector": {"kubernetes.io/hostname": rig.node.name}}, request(cel=at(slot))

    for slot, cause in ((SLOTS[0], "Unhealthy"), (SLOTS[3], "Cordoned")):
        fields, asked = on(first, slot)
        assert held(site, asked, **fields)[0] == cause
    for rig, slot in ((first, SLOTS[1]), (second, SLOTS[0])):
        fields, asked = on(rig, slot)
        submit(site, rig.node.name, asked, **fields)
        wait_placed(site, rig.node.name)
    assert held(site, request(count=2)) == (
        "TooFewOnOneNode",
        f"Needs 2 of {NVIDIA} on one node. "
        "6 match: 2 in use, 1 cordoned, 1 unhealthy, 2 free, at most 1 on any node.",
    )
    for name in ("third", "fourth"):
        submit(site, name, request())
        wait_placed(site, name)
    assert held(site, request())[0] == held(site, limits={NVIDIA_GPU: 1})[0] == "AllInUse"
    assert site.kubectl_gpu("free", f"--class={NVIDIA}", code=3).stdout.splitlines()[1].split()[-5:] == [
        *"0420-"
    ]


def test_partitions_that_leave_room_but_no_place(site):
    rig = site.bare("h100", "--mig-on-demand")
    names = until("the placements", lambda: [name for name in rig.devices() if "-1g10gb-19-" in name])
    for start in (0, 4):
        (name,) = (own for own in names if own.endswith(f"-{start}-{start}"))
        rig.allocate(f"small-{start}", name)
    until("the scheduler to know", lambda: held_or_removed(site))
    cause, message = held(site, profile("3g.40gb"))
    assert (cause, "other partitions split it up" in message) == ("Fragmented", True)
    assert held(site, profile("7g.80gb"))[0] == "AllInUse"
    rows = json.loads(site.kubectl_gpu("free", "--class=mig.nvidia.com", "-ojson").stdout)["classes"]
    assert {row["model"].split()[-1]: row["free"] for row in rows if row["free"]} == {
        "1g.10gb": 5,
        "1g.10gb+me": 1,
        "1g.20gb": 2,
        "2g.20gb": 1,
    }


def test_kueue_holds_a_pod_by_its_gate_and_a_job_by_suspending_it(site):
    """The Workload's CRD is a stand-in."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    site.add(
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
        "workloads.kueue.x-k8s.io",
        spec={
            "group": "kueue.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": "Workload", "plural": "workloads"},
            "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}],
        },
    )
    labels = {"kueue.x-k8s.io/queue-name": "media"}
    pod = submit(
        site, "gated", request(), labels=labels, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}]
    )
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gated", "uid": pod["metadata"]["uid"]}
    short = {
        "type": "QuotaReserved",
        "status": "False",
        "message": "insufficient unused quota for gpu, 1 more needed",
    }
    workload = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "status": {"conditions": [short]}}
    workload["metadata"] = {"name": "pod-gated", "ownerReferences": [owner]}
    until(
        "the CRD",
        lambda: site.api.create("/apis/kueue.x-k8s.io/v1beta2/namespaces/default/workloads", workload),
    )
    assert is_held(site, "gated")
    found = explain(site, "gated")
    assert (found["cause"], found["message"].endswith(f"media: {short['message']}")) == ("KueueQuota", True)

    template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "none"}]}}
    site.add(
        "/apis/batch/v1/namespaces/default/jobs",
        "queued",
        labels,
        spec={"suspend": True, "template": template},
    )
    assert explain(site, "job/queued")["cause"] == "KueueQuota"
    assert site.kubectl_gpu("-A", "explain", code=3).stdout.splitlines()[1].split()[:3] == [
        "default",
        "gated",
        "KueueQuota",
    ]


def test_a_failed_prepare_a_running_pod_and_a_device_plugins_pods(site, kubelet_node):
    rig = site.node("l4", real=kubelet_node)
    site.callback(rig.delete_slices)
    rig.start()
    rig.create_pod("odd", config=[opaque(nvidia_config(sharing={"strategy": "Telepathy"}))])
    until("the cause", lambda: explain(site, "odd")["cause"] == "PrepareFailed")
    assert "sharing.strategy" in explain(site, "odd")["message"]
    rig.delete_pod("odd")

    rig.set_mode("dp")
    rig.wait_for_allocatable({NVIDIA_GPU: 1})
    rig.run_plain_pod("first", {NVIDIA_GPU: 1})
    assert explain(site, "first", code=0)["message"] == "It is Running on node-0."
    until(
        "the table", lambda: site.physical(rig)[0]["status"]["driverBinding"]["managementState"] == "Managed"
    )
    assert held(site, limits={NVIDIA_GPU: 1})[0] == "AllInUse"
    rig.delete_pod("first")
    rig.stop_agents()
    kubelet_node.kubelet.stop()
    site.api.delete(f"/api/v1/nodes/{rig.node.name}")


def test_a_tenant_with_no_role_is_told_which_to_ask_for(site):
    site.bare("l4")
    site.cluster.kubectl(
        "create", "rolebinding", "view", "--clusterrole=view", "--serviceaccount=gpuyard:default"
    )
    site.callback(site.cluster.kubectl, "delete", "rolebinding", "view")
    tenant = str(site.cluster.write_kubeconfig("tenant", site.cluster.token("default")))
    submit(site, "mine", request(count=2))
    assert is_held(site, "mine")
    said = site.kubectl_gpu("explain", "mine", code=3, KUBECONFIG=tenant).stdout
    assert ("gpuyard-tenant" in said, "The scheduler says: 0/" in said) == (True, True)
    (line,) = site.kubectl_gpu("status", code=1, KUBECONFIG=tenant).stderr.splitlines()
    assert ("is forbidden" in line, "gpuyard-on-call" in line) == (True, True)
