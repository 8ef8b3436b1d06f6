"""PhysicalGPUs, from a real agent and a real controller."""

import json

import pytest

from e2e.sandbox.cluster_env import of_kind, serials
from e2e.sandbox.kubeapi import PHYSICAL_GPUS, KubeApi, Refused, claims, pods
from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.inventory.gpuid_labels import serial_labels
from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, object_name
from gpuyard.api.physicalgpu.status import PhysicalGpuStatus


def test_each_slot_is_described_and_each_daemon_owns_only_its_fields(site):
    site.open()
    rig = site.node("h100,flex170")
    rig.start()
    h100, flex = site.wait_for_phases(rig, "Ready", "Ready")
    card = rig.host.machine.cards[0]
    profiles = h100["capabilities"]["partitionSupport"].pop("profiles")
    assert [p["name"] for p in profiles] == [
        *("1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb", "1g.10gb+me", "1g.20gb")
    ]
    assert (
        profiles[0]["profileID"],
        profiles[0]["maxInstances"],
        profiles[0]["resources"]["multiprocessors"],
    ) == (19, 7, 16)
    assert {key: h100[key] for key in h100.keys() - {"conditions", "nodeInfo"}} == {
        "phase": "Ready",
        "identity": {"of": "Card", "serial": card.nvml["serial"]},
        "pciInfo": {
            "address": SLOTS[0],
            "class": {"code": "0302"},
            "vendor": {"id": "10de"},
            "device": {"id": "2330"},
            "root": "pci0000:17",
            "numaNode": 0,
        },
        "capabilities": {
            "vendor": "nvidia",
            "productName": "NVIDIA H100 80GB HBM3",
            "architecture": "Hopper",
            "computeAPI": "CUDA",
            "computeCapability": "9.0",
            "memoryMiB": 81559,
            "powerLimitMinW": 200,
            "powerLimitMaxW": 700,
            "partitionSupport": {
                "supported": True,
                "technology": "MIG",
                "totalSlices": 7,
                "switchable": True,
            },
        },
        "currentState": {
            "gpuUUID": card.nvml["uuid"],
            "driverVersion": "570.86.15",
            "computeAPIVersion": "12.8",
            "powerLimitCurrentW": 700,
            "powerLimitEnforcedW": 700,
            "partition": {"mode": "None"},
            "firmware": {"vbios": "96.00.A5.00.01", "inforom": "G520.0200.00.05", "gsp": "570.86.15"},
            "hostDriver": True,
            "virtual": False,
        },
        "driverBinding": {"driver": "nvidia", "mode": "Compute", "managementState": "Unclaimed"},
    }
    assert (h100["nodeInfo"]["nodeName"], h100["nodeInfo"]["bareMetal"]) == (rig.node.name, True)
    assert (flex["identity"], flex["capabilities"]["partitionSupport"]["technology"]) == (
        {"of": "Slot"},
        "SR-IOV",
    )
    assert not PhysicalGpuStatus.model_validate(flex).model_extra

    before = site.physical(rig)
    metadata = before[0]["metadata"]
    assert (metadata["name"], before[0]["spec"]) == (f"{rig.node.name}-0000-18-00-0", {})
    assert metadata["labels"]["gpuyard.dev/device"] == "nvidia-h100-80gb-hbm3"
    owned = {
        entry["manager"]: entry["fieldsV1"]["f:status"]
        for entry in metadata["managedFields"]
        if (entry["operation"], entry.get("subresource")) == ("Apply", "status")
    }
    assert set(owned["gpu-controller"]) == {"f:phase", "f:conditions", "f:driverBinding"}
    assert list(owned["gpu-controller"]["f:conditions"]) == ['k:{"type":"Managed"}']
    assert {name: sorted(fields["f:driverBinding"]) for name, fields in owned.items()} == {
        "gpu-controller": ["f:managementState"],
        "gpu-node-agent": ["f:driver", "f:mode"],
    }
    row = site.cluster.kubectl(
        "get", "pgpu", f"--field-selector=status.identity.serial={card.nvml['serial']}"
    )
    assert row.split()[:7] == ["NAME", "NODE", "MODEL", "SERIAL", "PHASE", "STATE", "CORDONED"]
    assert row.split()[-5:-1] == [card.nvml["serial"], "Ready", "Unclaimed", "False"]

    rig.restart()
    site.api.delete(f"{PHYSICAL_GPUS}/{before[1]['metadata']['name']}")
    site.wait_for_phases(rig, "Ready", "Ready")
    assert site.physical(rig)[0]["status"] == before[0]["status"]


def test_the_state_follows_claims_filters_and_drivers_and_names_no_consumer(site):
    site.open()
    rig = site.node("h100:2,l4:2")
    rig.start("--deny-ids=nvidia:0x27b8")
    rig.allocate("secret-project", GPU[0], GPU[2])
    rig.allocate("monitor", rig.result(GPU[1], adminAccess=False) | {"driver": "nic.example.com"})
    found = site.wait_for_phases(rig, "Managed", "Unclaimed", "Managed", "Excluded", key="managementState")
    reasons = [c["reason"] for status in found for c in status["conditions"] if c["type"] == "Managed"]
    assert reasons == ["BackingAllocation", "NoBackingAllocation", "ExcludedReleasePending", "Excluded"]
    assert "secret-project" not in json.dumps(site.physical(rig))

    site.api.delete(claims("default"))
    with rig.host.change() as machine:
        machine.cards[0].nvml["mig_pending"] = 1
        machine.cards[1].driver, machine.cards[2].driver, machine.cards[3].driver = (
            "vfio-pci",
            None,
            "nouveau",
        )
    found = site.wait_for_phases(rig, "Reconfiguring", "Passthrough", "Pending", "Pending")
    assert [(s["driverBinding"]["driver"], s["driverBinding"]["mode"]) for s in found[1:]] == [
        *(("vfio-pci", "Passthrough"), ("", "Unbound"), ("nouveau", "Unknown"))
    ]
    site.wait_for_phases(rig, "Unclaimed", "Unknown", "Excluded", "Excluded", key="managementState")


def test_labels_that_people_set_outlive_the_objects_and_can_still_be_removed(site):
    rig = site.node("h100:2")
    rig.start()
    path, labels = (
        f"{PHYSICAL_GPUS}/{object_name(rig.node.name, SLOTS[0])}",
        {EXCLUDE_LABEL: "true", "tier": "gold"},
    )
    until("the object", lambda: site.api.exists(path))
    site.api.patch(path, {"metadata": {"labels": labels}})
    rig.wait_for_offer(GPU[1:2])
    until("the labels to be saved", (rig.state_dir / "labels.json").exists)
    (before,) = site.api.slices(rig.node.name)

    def restored():
        items = site.physical(rig)
        return len(items) == 2 and labels.items() <= items[0]["metadata"]["labels"].items()

    site.api.delete(PHYSICAL_GPUS)  # The garbage collector does that when the Node is deleted.
    until("the labels to be back", restored)
    rig.agent.process.stop()
    site.api.delete(PHYSICAL_GPUS)  # The controller does that once the policy's agents have gone.
    rig.start()
    until("the labels to be back", restored)
    # The card was not on offer for a moment.
    assert site.api.slices(rig.node.name) == [before]

    site.api.patch(path, {"metadata": {"labels": dict.fromkeys(labels)}})
    rig.wait_for_offer(GPU[:2])
    until("that to be saved", lambda: "gold" not in (rig.state_dir / "labels.json").read_text())


def test_a_card_that_dies_or_vanishes_is_lost_with_its_serial_and_slot(site):
    """First the bus shows eight and the driver seven. Then both show seven, after a restart."""
    site.open()
    rig = site.node("h100:8")
    rig.start()
    serial, phases = serials(rig)[3], (*["Ready"] * 3, "Lost", *["Ready"] * 4)
    healthy = site.wait_for_phases(rig, *["Ready"] * 8)[3]
    labels = site.wait_for_labels(rig, **{"nvidia.com/gpu.count": "8"})

    rig.host.fault(SLOTS[3], "lost")
    site.wait_for_phases(rig, *phases)
    rig.restart()
    rig.wait_for_offer([*GPU[:3], *GPU[4:]])
    lost = site.wait_for_phases(rig, *phases)[3]
    assert f"{SLOTS[3]} (serial {serial}): NVML cannot read it" in lost["message"]
    assert all(lost[key] == healthy[key] for key in ("identity", "pciInfo", "capabilities", "currentState"))
    assert site.labels(rig) == labels

    rig.agent.process.stop()
    with rig.host.change() as machine:
        del machine.cards[3]
    rig.start()
    assert serial not in serial_labels(site.wait_for_labels(rig, **{"nvidia.com/gpu.count": "7"})).values()
    gone = until(
        "the message", lambda: "no longer" in (s := site.physical(rig)[3]["status"]).get("message", "") and s
    )
    assert (gone["phase"], gone["message"]) == (
        "Lost",
        f"{SLOTS[3]} (serial {serial}): it is no longer on the PCI bus",
    )
    assert all(gone[key] == healthy[key] for key in ("identity", "pciInfo", "capabilities"))
    entries = site.history(lambda found: len(of_kind(found, "fault")) == 2, gpu=serial)
    assert of_kind(entries, "fault", "fault", "slot") == [("Lost", SLOTS[3])] * 2
    site.wait_for_patches(rig, 2)

    site.api.delete(f"{PHYSICAL_GPUS}/{rig.node.name}-0000-3c-00-0")
    until(
        "the slot to be forgotten",
        lambda: {i["status"]["nodeInfo"]["gpuCount"] for i in site.physical(rig)} == {7},
    )
    until("that to be saved", lambda: serial not in (rig.state_dir / "cards.json").read_text())


def test_an_agent_may_write_only_its_own_gpus_and_one_annotation_of_its_own_pods(site):
    rig, other = site.node("l4"), site.node("l4")
    for each in (rig, other):
        each.start()
        until("its object", lambda: site.physical(each))  # noqa: B023
        spec = {"nodeName": each.node.name, "containers": [{"name": "main", "image": "none"}]}
        metadata = {"name": each.node.name, "annotations": {"kept": "yes"}}
        site.api.create(
            pods("default"), {"metadata": metadata, "spec": spec | {"terminationGracePeriodSeconds": 0}}
        )
    agent = KubeApi(site.cluster.space, site.cluster.server, site.cluster.ca_file, rig.token)
    own, theirs = (f"{PHYSICAL_GPUS}/{each.node.name}-0000-18-00-0" for each in (rig, other))
    own_pod, their_pod = (f"{pods('default')}/{each.node.name}" for each in (rig, other))
    devices = {"metadata": {"annotations": {"dgxc.nvidia.com/devices": "{}"}}}
    agent.patch(own_pod, devices)
    squatter = {
        "apiVersion": "gpuyard.dev/v1alpha1",
        "kind": "PhysicalGPU",
        "metadata": {
            "name": f"{rig.node.name}-b-0000-19-00-0",
            "annotations": {"gpuyard.dev/node": rig.node.name},
        },
    }
    for method, path, body in (
        ("PATCH", f"{theirs}/status", {"status": {"identity": {"serial": "1"}}}),
        ("PATCH", theirs, {"metadata": {"annotations": {"gpuyard.dev/node": rig.node.name}}}),
        ("PATCH", own, {"metadata": {"annotations": {"gpuyard.dev/node": other.node.name}}}),
        ("PATCH", f"{own}/status", {"status": {"nodeInfo": {"nodeName": other.node.name}}}),
        ("DELETE", theirs, None),
        ("POST", PHYSICAL_GPUS, squatter),
        ("PATCH", their_pod, devices),
        ("PATCH", own_pod, {"metadata": {"annotations": {"more": "x"}}}),
        ("PATCH", own_pod, {"metadata": {"annotations": {"kept": None}}}),
        ("PATCH", own_pod, {"metadata": {"labels": {"a": "b"}}}),
        ("PATCH", own_pod, {"metadata": {"finalizers": ["example.com/stay"]}}),
        ("PATCH", own_pod, {"spec": {"activeDeadlineSeconds": 1}}),
    ):
        with pytest.raises(Refused, match=f"403.*the agent on {rig.node.name} may write only"):
            agent.send(method, path, body)
