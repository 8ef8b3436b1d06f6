"""NVIDIA's driver, from its first install to its removal."""

import json
import signal
from contextlib import suppress

import pytest

from e2e.sandbox.kubeapi import DRIVERS, Refused, pods
from e2e.sandbox.names import GPU, NVIDIA_GPU
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.api_proxy import ApiProxy
from e2e.suites.maintenance.images import BROKEN, NEW, OLD, REPOSITORY, load_drivers

POOL = f"{DRIVERS}/h100"
STATE = "nvidia.com/gpu-driver-upgrade-state"
NFD = "feature.node.kubernetes.io/pci-10de.present"
SETS = "/apis/apps/v1/namespaces/gpuyard/daemonsets"
DRIVER_CRD = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/gpudrivers.gpuyard.dev"


def put(site, name="h100", **spec):
    site.put(DRIVERS, "GPUDriver", name, {"repository": REPOSITORY} | spec)


def is_taken(site, **spec):
    with suppress(Refused):
        put(site, **spec)
        return True


def wait_for_steps(site, *wanted, saying=""):
    """In the order of the nodes' names."""

    def matches(status):
        steps = [own["step"] for own in sorted(status["nodes"], key=lambda own: own["node"])]
        return steps == list(wanted) and saying in json.dumps(status["nodes"])

    return site.wait_for_status(POOL, matches)


def driver_pods(site):
    items = site.api.get(pods("gpuyard"), labelSelector="app.kubernetes.io/name=gpuyard-driver")["items"]
    return {pod["spec"]["nodeName"]: pod["metadata"]["uid"] for pod in items}


def test_an_upgrade_rolls_under_running_pods_stops_at_a_broken_canary_and_is_healed(site, kubelet_nodes):
    for node in kubelet_nodes:
        load_drivers(node)
    site.begin(disruption={"maxUnavailable": 2})
    first = site.real(kubelet_nodes[0], "h100:2", driver=False)
    second = site.real(kubelet_nodes[1], "h100", driver=False, mode="dp")
    first.run_plain_pod("no-gpu", {})

    # With no module loaded there is nothing to drain.
    policy = {"autoUpgrade": True, "maxUnavailable": 2, "podDeletion": {"force": True}}
    for rig in (first, second):
        rig.label({NFD: "true"})
    put(site, version=OLD, nodeSelector={NFD: "true"}, upgradePolicy=policy)
    wait_for_steps(site, "Done", "Done")
    first.wait_for_offer(GPU[:2])
    second.wait_for_allocatable({NVIDIA_GPU: 1})
    assert first.events("GPUMaintenanceStarted") == []

    first.create_pod("named")
    first.create_template_pod("templated")
    second.run_plain_pod("train", {NVIDIA_GPU: 1})
    first.wait_running("named")
    first.wait_running("templated")
    budget, before = site.guard("train"), driver_pods(site)
    site.cordon(second, True)

    # Neither another release of ours, nor a label that flaps, nor a field that the driver never sees.
    site.controller.process.stop()
    proxy = site.enter_context(ApiProxy(site.cluster, site.cluster.token("gpuyard-controller")))
    site.start("--agent-priority-class=", kubeconfig=proxy.kubeconfig)
    first.label({NFD: None})
    put(site, imagePullPolicy="Never")
    wait_for_steps(site, "Done", "Done")
    assert (driver_pods(site), site.living()) == (before, ["named", "no-gpu", "templated", "train"])

    plan = site.kubectl_gpu("upgrade", "plan", "--pool=h100", f"--to={NEW}", "--offline").stdout
    assert f"{REPOSITORY}/driver:{NEW}-ubuntu24.04" in plan
    assert ("default/templated" in plan, "keep-train" in plan, "no-gpu" in plan) == (True, True, False)

    # A later release's value, as after a rollback; then a change that leaves the version as it is.
    def planned(**options):
        return site.kubectl_gpu("upgrade", "plan", "--pool=h100", "--offline", **options)

    assert "0 of 2 nodes" in planned().stdout
    relaxed = site.api.get(DRIVER_CRD)
    fields = relaxed["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]
    fields["kernelModuleType"]["enum"].append("later")
    site.api.send("PUT", DRIVER_CRD, relaxed)
    until("the CRD to take the value", lambda: is_taken(site, kernelModuleType="later"))
    wait_for_steps(site, "LeftAlone", "LeftAlone", saying="spec.kernelModuleType")
    site.wait_for("MaintenanceReady", "Invalid", "GPUDriver h100")
    assert "spec.kernelModuleType" in planned(code=1).stderr
    put(site, kernelModuleType="open", upgradePolicy={"paused": True})
    wait_for_steps(site, "Waiting", "Waiting")
    assert "2 of 2 nodes" in planned().stdout
    put(site, kernelModuleType=None, upgradePolicy={"paused": False})
    wait_for_steps(site, "Done", "Done")
    assert driver_pods(site) == before

    put(site, version=BROKEN, upgradePolicy={"timeoutSeconds": 5})
    wait_for_steps(site, "Failed", "Waiting", saying="the module does not build")
    assert "the canary node-0 has failed" in site.kubectl_gpu("upgrade", "status", code=3).stdout
    assert (site.living(), site.marks(first)) == (["no-gpu", "train"], (True, []))
    site.wait_for_labels(first, **{STATE: "upgrade-failed"})
    site.wait_for("MaintenanceReady", "NodesFailed", "node-0")

    proxy.refusals = [b'"unschedulable": null']
    put(site, version=OLD, upgradePolicy={"timeoutSeconds": 1200})
    wait_for_steps(site, "Done", "Done")
    until_equal(lambda: (site.marks(first), proxy.refusals), ((False, []), []))
    assert driver_pods(site)["node-1"] == before["node-1"]

    site.kubectl_gpu("upgrade", "pause", "--pool=h100")
    put(site, version=NEW)
    wait_for_steps(site, "Waiting", "Waiting", saying="it is paused")
    site.kubectl_gpu("upgrade", "resume", "--pool=h100")
    wait_for_steps(site, "Done", "Evicting", saying="keep-train")
    assert "default/train" in site.kubectl_gpu("upgrade", "status").stdout
    site.wait_for_condition(second, "GPUMaintenance", "Evicting", "keep-train")

    site.controller.process.stop(signal.SIGKILL)
    second.set_card(0, open_in=["miner"])
    site.api.delete(budget)
    site.start()
    wait_for_steps(site, "Done", "Releasing", saying="still open in miner")
    second.set_card(0, open_in=[])
    assert wait_for_steps(site, "Done", "Done")["current"] == 2
    for rig in (first, second):
        site.wait_for_labels(rig, **{"nvidia.com/cuda.driver-version.full": NEW, STATE: "upgrade-done"})
        site.wait_for_condition(rig, "GPUValidated", "Passed", "nvidia cuda passed")
    assert (site.marks(first), site.marks(second), site.living()) == ((False, []), (True, []), ["no-gpu"])

    site.api.delete(POOL)
    site.wait_for_labels(first, **dict.fromkeys(("gpuyard.dev/driver", "gpuyard.dev/driver-loading", STATE)))
    assert first.drivers() == [None, None]


def test_only_nvidia_nodes_with_no_driver_get_one_by_pool_os_and_kernel(site):
    site.begin()
    rigs = hosted, intel, plain, fast = [site.node(gpus) for gpus in ("l4", "flex170", "l4", "l4")]
    for rig in (plain, fast):
        rig.remove_driver()
    fast.label({"tier": "fast"})
    for rig in rigs:
        rig.launch()
    put(
        site,
        "fast",
        version="580",
        usePrecompiled=True,
        rdma={"enabled": True},
        nodeSelector={"tier": "fast"},
    )
    put(site, "rest", version=OLD)
    status = site.wait_for_status(f"{DRIVERS}/rest", lambda status: len(status["nodes"]) == 2)
    for rig in (plain, fast):
        until("its label", lambda: "gpuyard.dev/driver" in site.labels(rig))  # noqa: B023
    assert {
        "node": hosted.node.name,
        "step": "LeftAlone",
        "blocker": "its host already has a driver",
    } in status["nodes"]
    assert not any("gpuyard.dev/driver" in site.labels(rig) for rig in (hosted, intel))
    until("both DaemonSets", lambda: len(site.names(SETS)) == 3)
    sets = site.api.get(SETS, labelSelector="app.kubernetes.io/name=gpuyard-driver")["items"]
    assert [[c["image"] for c in item["spec"]["template"]["spec"]["containers"]] for item in sets] == [
        [f"{REPOSITORY}/driver:580-6.12.0-simulated-ubuntu24.04"] * 2,
        [f"{REPOSITORY}/driver:{OLD}-ubuntu24.04"],
    ]
    assert "there are: fast, rest" in site.kubectl_gpu("upgrade", "plan", "--pool=typo", code=1).stderr
    with pytest.raises(Refused, match=r"spec\.version"):
        put(site, "rest", version="1; reboot")

    site.api.delete(DRIVERS)
    until("the DaemonSets to go", lambda: site.names(SETS) == ["gpuyard-agent"])
    site.api.delete(pods("gpuyard"), gracePeriodSeconds="0")  # These nodes have no kubelet to end them.
