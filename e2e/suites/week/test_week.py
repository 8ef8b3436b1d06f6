"""Ten tasks, typed as an engineer would. Each docstring is a section of docs/getting-started/on-call-week.md."""

import csv
import json
import time

import pytest

from e2e.sandbox.kubeapi import DRIVERS, claims, pods
from e2e.sandbox.names import GPU, INTEL, NVIDIA_GPU, SLOTS
from e2e.sandbox.node_env import SLEEP_FOREVER
from e2e.sandbox.nodes import CONTROL_PLANE_ADDRESS
from e2e.sandbox.waiting import until
from e2e.suites.maintenance import images
from e2e.suites.week.terminal import SLOWLY
from gpuyard.controller.kueue.mappings import mapping_lines
from gpuyard.kube.client import timestamp

TRAINING = "vision/train-7"
DRIVER = {"nodeSelector": {"pool": "h100"}, "repository": images.REPOSITORY, "version": images.OLD}


def test_install(week):
    """Monday: install

    `doctor` needs no install. Afterwards, the agents have looked at what it could not see.
    """
    nodes = [week.cluster.add_kubelet_node() for _ in range(2)]
    before = week.run("kubectl gpu doctor", user="admin")
    assert ("/var/lib/kubelet on node-" in before, "CDI off unless" in before) == (True, True)
    assert "is gpuyard installed" in week.run("kubectl gpu status", 1, "admin", note=False)

    images.load_ours(nodes[0])
    images.load_drivers(nodes[0])
    week.install()
    for name in ("vision", "speech", "media"):
        week.api.create("/api/v1/namespaces", {"metadata": {"name": name}})
    week.hire()
    week.h100 = week.real(nodes[0], "h100:8,flex170,b60", *SLOWLY, driver=False)
    week.l4 = week.real(nodes[1], "l4:2", *SLOWLY, mode="dp")
    third = week.cluster.add_bare_node("node-2", CONTROL_PLANE_ADDRESS)
    week.gb200 = week.node("gb200:4", "aws:///us-east-1a/i-0abc", third)
    week.api.patch(
        "/api/v1/nodes/node-2/status", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    )
    week.gb200.launch(*SLOWLY)
    week.h100.label({"pool": "h100"})
    week.l4.label({"pool": "l4"})
    week.put(DRIVERS, "GPUDriver", "h100", DRIVER)
    week.gpu_class("h100", selector={"matchLabels": {"gpuyard.dev/device": "nvidia-h100-80gb-hbm3"}})

    assert week.run("kubectl gpu status", once=lambda said: "16 ready" in said).startswith("3 nodes; 16 GPUs")
    week.run("kubectl gpu doctor", user="admin", once=lambda said: "have found nothing wrong" in said)


def test_pending(week):
    """Monday: "my pod is Pending"

    The tenant runs these. Another tenant has four of the GPUs, and is not named.
    """
    for pod, count in (("speech/asr", 4), ("vision/train-6", 1)):
        week.submit(pod, count)
        week.wait_running(pod)
    week.submit(TRAINING, 4)
    told = "8 match: 5 in use, 3 free, at most 3 on any node"
    said = week.run("kubectl gpu explain pod/train-7 -n vision", 3, "tenant", lambda said: told in said)
    said += week.run("kubectl gpu free --class h100", user="tenant")
    assert ("AllInUse" in said, "speech" in said, "asr" in said) == (True, False, False)
    row, _ = csv.DictReader(week.run("kubectl gpu free --class h100 -o csv", note=False).splitlines())
    assert (row["free"], row["in_use"], row["largest_request"], row["on"]) == ("3", "5", "3", "node-0")

    week.api.delete(f"{pods('speech')}/asr")
    until(
        "its claim to be free",
        lambda: "allocation" not in week.api.get(f"{claims('speech')}/asr")["status"],
    )
    week.wait_running(TRAINING)
    for index in range(3):
        week.h100.set_nvml(index, utilization=90)


def test_xid(week):
    """Tuesday, 03:00: paged for Xid 79

    Only that GPU's pod is evicted.
    """
    week.h100.host.fault(SLOTS[4], "xid=79")
    week.run("kubectl gpu status", 3, once=lambda said: "1 failed" in said)
    said = week.run("kubectl gpu node node-0", 3, once=lambda said: TRAINING in said)
    (row,) = (line for line in said.splitlines() if "Failed" in line)
    assert (row.startswith(SLOTS[4]), "vision/train-6" in row, "drain it, then reset" in row) == (True,) * 3
    week.uuid = week.h100.host.machine.cards[4].nvml["uuid"][:8]
    assert "is drained" in week.run(f"kubectl gpu drain gpu {week.uuid} --reason INC-4411 --force")
    until("its pod to go", lambda: not week.api.exists(f"{pods('vision')}/train-6"))
    assert week.is_running(TRAINING)


def test_rma(week):
    """Tuesday: RMA by serial

    The cordon follows the board, wherever it turns up after the swap.
    """
    serial = week.gb200.host.machine.cards[0].nvml["serial"]
    week.gb200.host.fault(SLOTS[0], "remap")
    week.run(f"kubectl gpu find {serial}", once=lambda said: "RowRemapFailure" in said and "i-0abc" in said)
    assert "that is 2 GPUs" in week.run(f"kubectl gpu cordon --serial {serial} --reason RMA-882")
    asked = f"kubectl gpu report --serial {serial}"
    report = json.loads(week.run(asked, once=lambda said: '"remap_failed": 1' in said, note=False))
    assert [(own["counters"]["remap_failed"], own["driver"]) for own in report["gpus"]] == [
        (1, images.OLD),
        (0, images.OLD),
    ]
    week.note(f"{asked} > rma-882.json", "")

    with week.gb200.host.change() as machine:
        for number, card in enumerate(machine.cards[:2]):
            card.nvml |= {
                "serial": "1650000000002",
                "uuid": f"GPU-0000000{number}-0000-0000-0000-000000000000",
            }
            card.faults, card.bindings = [], card.bindings + 1
    week.run(
        f"kubectl gpu history {serial}",
        once=lambda said: said.count(f"replaced: {serial} -> 1650000000002") == 2,
    )
    assert "RMA-882" in week.kubectl("kubectl get gpucordons")


def complete_part(said):
    """The lines of an answer, without those that say what the record lacks."""
    return [line for line in said.splitlines() if not line.startswith("Incomplete:")]


def test_history(week):
    """Wednesday: who ran on this GPU?

    The pod has been deleted.
    """
    said = week.run(f"kubectl gpu history {week.uuid} --since 30d")
    assert [line.split()[2] for line in complete_part(said)][-3:] == ["hold", "fault", "cordon"]
    assert "Incomplete: The record begins at" in said
    assert "Xid" in week.run("kubectl gpu history --pod vision/train-6")
    said = week.run(f"kubectl gpu report {week.uuid}", note=False)
    assert (
        '"xid": 79' in said and "vbios" in said,
        "vision" in said,
        "train" in said,
        "INC-4411" in said,
    ) == (
        True,
        False,
        False,
        False,
    )

    week.h100.host.fault(SLOTS[4], "clear")
    for verb in ("clear-faults", "uncordon"):
        week.run(f"kubectl gpu {verb} {week.uuid}", note=False)


def test_upgrade(week):
    """Wednesday: a driver upgrade

    A disruption budget holds the first node up, and reverting the file gives the node back.
    """
    path, budget = (
        "/apis/policy/v1/namespaces/vision/poddisruptionbudgets",
        {"matchLabels": {"app": "train-7"}},
    )
    week.api.create(path, {"metadata": {"name": "train"}, "spec": {"minAvailable": 1, "selector": budget}})
    assert TRAINING in week.run(f"kubectl gpu upgrade plan --pool h100 --to {images.NEW} --offline")
    rollout = {"autoUpgrade": True, "canaries": 2, "maxUnavailable": "5%", "podDeletion": {"force": True}}
    week.apply(
        "h100-driver.yaml", "GPUDriver", "h100", DRIVER | {"version": images.NEW, "upgradePolicy": rollout}
    )
    week.run("kubectl gpu upgrade status", once=lambda said: TRAINING in said and "budget train" in said)
    assert week.run("kubectl gpu upgrade pause") == "paused all maintenance\n"

    week.put(DRIVERS, "GPUDriver", "h100", DRIVER)
    week.run("kubectl gpu upgrade resume", note=False)
    week.run("kubectl gpu upgrade status", once=lambda said: "No node is in maintenance" in said, note=False)
    until("the node to be given back", lambda: week.marks(week.h100) == (False, []))
    assert week.is_running(TRAINING)


def test_partition(week):
    """Thursday: repartition for an inference launch

    The job on GPUs 0 to 3 runs on.
    """
    said = week.run("kubectl gpu partition plan node-0 --gpus 3-4 --layout 3g.40gb=1,1g.10gb=4")
    assert (f"held by {TRAINING}" in said, said.count("create  1g.10gb")) == (True, 8)
    groups = [{"vendor": "nvidia", "indexes": [4, 5, 6, 7], "migProfiles": {"3g.40gb": 1, "1g.10gb": 4}}]
    week.apply(
        "layout.yaml", "GPUPartitionLayout", "inference", {"nodeSelector": {"pool": "h100"}, "gpus": groups}
    )
    until("the partitions", lambda: sum("-mig-" in name for name in week.h100.devices()) == 20)
    week.submit("vision/serve", 1, "h100.3g.40gb.class.gpuyard.dev")
    week.wait_running("vision/serve")
    week.run("kubectl gpu node node-0", once=lambda said: "[3g.40gb###" in said and "vision/serve" in said)
    assert (week.is_running(TRAINING), GPU[0] in week.h100.devices()) == (True, True)


def test_migrate(week):
    """Thursday: move a node off the device plugin

    The old pod keeps its GPU, which DRA offers only once it has ended. The waits are
    [those of Kubernetes 1.34](device-plugin.md#unedited-pods-under-dra).
    """
    rig = week.l4
    rig.run_plain_pod("old", {NVIDIA_GPU: 1})
    assert "served by the class gpu.nvidia.com" in week.run("kubectl gpu migrate plan -l pool=l4")
    assert "would move" in week.run("kubectl gpu migrate start -l pool=l4 --dry-run", note=False)
    assert week.labels(rig)["gpuyard.dev/mode"] == "dp"
    week.run(
        "kubectl gpu migrate start -l pool=l4 --max-unavailable 1 --timeout 10",
        3,
        once=lambda said: "default/old" in said,
    )
    assert (len(rig.devices()), rig.allocatable(), week.marks(rig), week.is_running("default/old")) == (
        1,
        {},
        (False, []),
        True,
    )

    rig.delete_pod("old")
    week.note("kubectl delete pod old", "")
    assert "served by DRA" in week.run("kubectl gpu migrate start -l pool=l4")
    rig.run_plain_pod("unedited", {NVIDIA_GPU: 1})
    assert "extendedResourceClaimStatus" in rig.pod("unedited")["status"]

    assert "default/unedited" in week.run("kubectl gpu migrate back -l pool=l4", 3, note=False)
    rig.delete_pod("unedited")
    week.run("kubectl gpu migrate back -l pool=l4")
    assert (rig.devices(), week.marks(rig)) == ({}, (False, []))
    rig.run_plain_pod("again", {NVIDIA_GPU: 1})


def test_quota(week):
    """Friday: give the media team Intel cards under a quota

    A layout shares the cards, and a class names them. Kueue is a stand-in here, with its real CRDs.
    """
    shared = {"nodeSelector": {}, "gpus": [{"vendor": "intel", "sharing": {"shares": 4}}]}
    week.apply("shares.yaml", "GPUPartitionLayout", "shares", shared)
    week.apply(
        "transcode.yaml",
        "GPUClass",
        "transcode",
        {"selector": {"matchLabels": {"gpuyard.dev/vendor": "intel"}}},
    )
    week.run("kubectl gpu free --class transcode", once=lambda said: said.count("time-slicing") == 2)
    assert "transcode.time-slicing" in week.kubectl("kubectl get gpuclass transcode")
    assert "device-query  passed" in week.run("kubectl gpu smoke --class transcode -n media", user="admin")

    week.install_crds("kueue*")
    week.api.create("/api/v1/namespaces", {"metadata": {"name": "kueue-system"}})
    path, name = "/api/v1/namespaces/kueue-system/configmaps", "kueue-manager-config"
    week.api.create(
        path,
        {
            "metadata": {"name": name},
            "data": {"controller_manager_config.yaml": mapping_lines({INTEL: "gpuyard.dev/gpu"})},
        },
    )
    kueue = {
        "containers": [{"name": "manager", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}],
        "volumes": [{"name": "config", "configMap": {"name": name}}],
    }
    until(
        "its account",
        lambda: week.api.create(pods("kueue-system"), {"metadata": {"name": "before"}, "spec": kueue}),
    )
    week.wait_running("kueue-system/before")
    started = timestamp()
    until("a later second, which is all that the API server tells apart", lambda: timestamp() > started)
    week.change(
        enableKueue=True,
        kueue={"equalResources": [{"name": "media", "localQueues": [{"name": "gpu", "namespace": "media"}]}]},
    )
    asked = "kubectl gpu doctor --kueue"
    (finding,) = json.loads(
        week.run(f"{asked} -o json", 3, "admin", lambda said: "no ClusterQueue" not in said, note=False)
    )["findings"]
    assert "transcode.time-slicing" in finding["fix"]

    lines = finding["fix"].partition("\n")[2]
    week.api.patch(f"{path}/{name}", {"data": {"controller_manager_config.yaml": lines}})
    week.run(asked, 3, "admin", lambda said: "not been restarted" in said and "no ClusterQueue" not in said)
    week.api.delete(f"{pods('kueue-system')}/before")
    week.api.create(pods("kueue-system"), {"metadata": {"name": "after"}, "spec": kueue})
    week.note("kubectl rollout restart deployment --namespace kueue-system", "")
    week.run(asked, user="admin", once=lambda said: "it counts" in said)


def test_chargeback(week):
    """Friday: chargeback, and idle GPUs

    The hours add up to the fleet's. A MIG instance counts as its part of the card,
    and NVIDIA's driver tells no utilisation for one.
    """
    month = time.strftime("%Y-%m", time.gmtime())
    said = week.run(f"kubectl gpu usage --month {month} --by namespace,model -o csv")
    assert {row["state"] for row in csv.DictReader(complete_part(said))} >= {
        "allocated",
        "free",
        "out-of-service",
    }
    found = json.loads(week.run("kubectl gpu usage --since 1d --by pod -o json", note=False))
    by_pod = {row["pod"]: row for row in found["rows"]}
    assert sum(row["hours"] for row in found["rows"]) == pytest.approx(found["hours"]["fleet"])
    measured = by_pod["train-7"]["hours"] - by_pod["train-7"]["unmeasuredHours"]
    assert 0.5 < by_pod["train-7"]["busyHours"] / measured < 0.9 * 3 / 4 + 0.05
    assert (by_pod["serve"]["busyHours"], by_pod["serve"]["unmeasuredHours"]) == (
        None,
        by_pod["serve"]["hours"],
    )
    assert '"portion": 0.428571' in week.run("kubectl gpu history --pod vision/serve -o json", note=False)

    said = week.run("kubectl gpu idle --for 2m --below 5% -n vision", once=lambda said: "\nidle" in said)
    assert [(line.split()[0], line.split()[4]) for line in complete_part(said)[2:]] == [
        ("idle", SLOTS[3]),
        ("unknown", SLOTS[4]),
    ]
    assert week.run("kubectl gpu top -n vision").count("90%") == 3
