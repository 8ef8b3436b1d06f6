"""PhysicalGPUs, from a real agent and a real controller."""

import json

import pytest

from e2e.sandbox.controller_env import entries_of_kind
from e2e.sandbox.kubeapi import PHYSICAL_GPUS, KubeApi, Refused, claims, pods
from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until
from e2e.suites.inventory.gpuid_labels import serial_labels
from e2e.suites.scenario import Scenario
from gpuyard.api.physicalgpu.names import EXCLUDE_LABEL, object_name
from gpuyard.api.physicalgpu.status import PhysicalGpuStatus


class TestPhysicalGpuObjects(Scenario):
    def test_each_slot_is_described(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100,flex170")
        self.node.start_agent()
        h100, flex = self.node.wait_for_phases("Ready", "Ready")
        self.gpu = self.node.host.machine.cards[0]
        profiles = h100["capabilities"]["partitionSupport"].pop("profiles")
        assert [p["name"] for p in profiles] == [
            *("1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb", "7g.80gb", "1g.10gb+me", "1g.20gb")
        ]
        assert profiles[0]["profileID"] == 19
        assert profiles[0]["maxInstances"] == 7
        assert profiles[0]["resources"]["multiprocessors"] == 16
        assert {key: h100[key] for key in h100.keys() - {"conditions", "nodeInfo"}} == {
            "phase": "Ready",
            "identity": {"of": "Card", "serial": self.gpu.nvml["serial"]},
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
                "gpuUUID": self.gpu.nvml["uuid"],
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
        assert h100["nodeInfo"]["nodeName"] == self.node.name
        assert h100["nodeInfo"]["bareMetal"] is True
        assert flex["identity"] == {"of": "Slot"}
        assert flex["capabilities"]["partitionSupport"]["technology"] == "SR-IOV"
        assert not PhysicalGpuStatus.model_validate(flex).model_extra

    def test_each_daemon_owns_only_its_fields(self):
        self.before = self.node.physical_gpus()
        metadata = self.before[0]["metadata"]
        assert metadata["name"] == f"{self.node.name}-0000-18-00-0"
        assert self.before[0]["spec"] == {}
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

    def test_kubectl_can_select_one_by_serial(self, env):
        row = env.cluster.kubectl(
            "get", "pgpu", f"--field-selector=status.identity.serial={self.gpu.nvml['serial']}"
        )
        assert row.split()[:7] == ["NAME", "NODE", "MODEL", "SERIAL", "PHASE", "STATE", "CORDONED"]
        assert row.split()[-5:-1] == [self.gpu.nvml["serial"], "Ready", "Unclaimed", "False"]

    def test_a_restart_changes_nothing(self, env):
        self.node.restart_agent()
        env.api.delete(f"{PHYSICAL_GPUS}/{self.before[1]['metadata']['name']}")
        self.node.wait_for_phases("Ready", "Ready")
        assert self.node.physical_gpus()[0]["status"] == self.before[0]["status"]


class TestManagementState(Scenario):
    def test_it_follows_claims_without_naming_them(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100:2,l4:2")
        self.node.start_agent("--deny-ids=nvidia:0x27b8")
        self.node.allocate("secret-project", GPU[0], GPU[2])
        self.node.allocate(
            "monitor", self.node.allocation_result(GPU[1], adminAccess=False) | {"driver": "nic.example.com"}
        )
        found = self.node.wait_for_management_states("Managed", "Unclaimed", "Managed", "Excluded")
        reasons = [c["reason"] for status in found for c in status["conditions"] if c["type"] == "Managed"]
        assert reasons == ["BackingAllocation", "NoBackingAllocation", "ExcludedReleasePending", "Excluded"]
        assert "secret-project" not in json.dumps(self.node.physical_gpus())

    def test_it_follows_the_kernel_driver(self, env):
        env.api.delete(claims("default"))
        with self.node.host.change() as machine:
            machine.cards[0].nvml["mig_pending"] = 1
            machine.cards[1].driver, machine.cards[2].driver, machine.cards[3].driver = (
                "vfio-pci",
                None,
                "nouveau",
            )
        found = self.node.wait_for_phases("Reconfiguring", "Passthrough", "Pending", "Pending")
        assert [(s["driverBinding"]["driver"], s["driverBinding"]["mode"]) for s in found[1:]] == [
            *(("vfio-pci", "Passthrough"), ("", "Unbound"), ("nouveau", "Unknown"))
        ]
        self.node.wait_for_management_states("Unclaimed", "Unknown", "Excluded", "Excluded")


class TestLabelsSetByPeople(Scenario):
    def test_they_outlive_the_object(self, env):
        self.node = env.add_node("h100:2")
        self.node.start_agent()
        self.path = f"{PHYSICAL_GPUS}/{object_name(self.node.name, SLOTS[0])}"
        self.labels = {EXCLUDE_LABEL: "true", "tier": "gold"}
        until("the object", lambda: env.api.exists(self.path))
        env.api.patch(self.path, {"metadata": {"labels": self.labels}})
        self.node.wait_for_devices(GPU[1:2])
        until("the labels to be saved", (self.node.state_dir / "labels.json").exists)
        (before,) = env.api.slices(self.node.name)

        def restored():
            items = self.node.physical_gpus()
            return len(items) == 2 and self.labels.items() <= items[0]["metadata"]["labels"].items()

        env.api.delete(PHYSICAL_GPUS)  # The garbage collector does that when the Node is deleted.
        until("the labels to be back", restored)
        self.node.agent.process.stop()
        env.api.delete(PHYSICAL_GPUS)  # The controller does that once the policy's agents have gone.
        self.node.start_agent()
        until("the labels to be back", restored)
        # The GPU was not advertised for a moment.
        assert env.api.slices(self.node.name) == [before]

    def test_they_can_still_be_removed(self, env):
        env.api.patch(self.path, {"metadata": {"labels": dict.fromkeys(self.labels)}})
        self.node.wait_for_devices(GPU[:2])
        until("that to be saved", lambda: "gold" not in (self.node.state_dir / "labels.json").read_text())


class TestLostGpu(Scenario):
    """First the bus shows eight and the driver seven. Then both show seven, after a restart."""

    def test_a_gpu_that_the_driver_has_lost_keeps_its_identity(self, env):
        env.controller.start_with_policy()
        self.node = env.add_node("h100:8")
        self.node.start_agent()
        self.serial = self.node.serials()[3]
        phases = (*["Ready"] * 3, "Lost", *["Ready"] * 4)
        self.healthy = self.node.wait_for_phases(*["Ready"] * 8)[3]
        labels = self.node.wait_for_labels({"nvidia.com/gpu.count": "8"})

        self.node.host.fault(SLOTS[3], "lost,silent")
        self.node.wait_for_phases(*phases)
        self.node.restart_agent()
        self.node.wait_for_devices([*GPU[:3], *GPU[4:]])
        lost = self.node.wait_for_phases(*phases)[3]
        assert f"{SLOTS[3]} (serial {self.serial}): NVML cannot read it" in lost["message"]
        assert all(
            lost[key] == self.healthy[key] for key in ("identity", "pciInfo", "capabilities", "currentState")
        )
        assert self.node.labels() == labels

    def test_a_gpu_that_has_left_the_bus_keeps_its_identity(self, env):
        self.node.agent.process.stop()
        with self.node.host.change() as machine:
            del machine.cards[3]
        self.node.start_agent()
        assert (
            self.serial
            not in serial_labels(self.node.wait_for_labels({"nvidia.com/gpu.count": "7"})).values()
        )
        gone = until(
            "the message",
            lambda: "no longer" in (s := self.node.physical_gpus()[3]["status"]).get("message", "") and s,
        )
        assert gone["phase"] == "Lost"
        assert gone["message"] == f"{SLOTS[3]} (serial {self.serial}): it is no longer on the PCI bus"
        assert all(gone[key] == self.healthy[key] for key in ("identity", "pciInfo", "capabilities"))
        entries = env.controller.history(
            lambda found: len(entries_of_kind(found, "fault")) == 2, gpu=self.serial
        )
        assert entries_of_kind(entries, "fault", "fault", "slot") == [("Lost", SLOTS[3])] * 2
        env.controller.wait_for_label_patches(self.node.name, 2)

    def test_deleting_its_object_forgets_the_slot(self, env):
        env.api.delete(f"{PHYSICAL_GPUS}/{self.node.name}-0000-3c-00-0")
        until(
            "the slot to be forgotten",
            lambda: {i["status"]["nodeInfo"]["gpuCount"] for i in self.node.physical_gpus()} == {7},
        )
        until("that to be saved", lambda: self.serial not in (self.node.state_dir / "cards.json").read_text())


def test_an_agent_may_write_only_what_belongs_to_its_node(env):
    node = env.add_node("l4")
    other = env.add_node("l4")
    for each in (node, other):
        each.start_agent()
        until("its object", lambda: each.physical_gpus())  # noqa: B023
        spec = {"nodeName": each.name, "containers": [{"name": "main", "image": "none"}]}
        metadata = {"name": each.name, "annotations": {"kept": "yes"}}
        env.api.create(
            pods("default"), {"metadata": metadata, "spec": spec | {"terminationGracePeriodSeconds": 0}}
        )
    agent = KubeApi(env.cluster.space, env.cluster.server, env.cluster.ca_file, node.token)
    ours, theirs = (f"{PHYSICAL_GPUS}/{each.name}-0000-18-00-0" for each in (node, other))
    own_pod, their_pod = (f"{pods('default')}/{each.name}" for each in (node, other))
    devices = {"metadata": {"annotations": {"dgxc.nvidia.com/devices": "{}"}}}
    agent.patch(own_pod, devices)
    squatter = {
        "apiVersion": "gpuyard.dev/v1alpha1",
        "kind": "PhysicalGPU",
        "metadata": {
            "name": f"{node.name}-b-0000-19-00-0",
            "annotations": {"gpuyard.dev/node": node.name},
        },
    }
    for method, path, body in (
        ("PATCH", f"{theirs}/status", {"status": {"identity": {"serial": "1"}}}),
        ("PATCH", theirs, {"metadata": {"annotations": {"gpuyard.dev/node": node.name}}}),
        ("PATCH", ours, {"metadata": {"annotations": {"gpuyard.dev/node": other.name}}}),
        ("PATCH", f"{ours}/status", {"status": {"nodeInfo": {"nodeName": other.name}}}),
        ("DELETE", theirs, None),
        ("POST", PHYSICAL_GPUS, squatter),
        ("PATCH", their_pod, devices),
        ("PATCH", own_pod, {"metadata": {"annotations": {"more": "x"}}}),
        ("PATCH", own_pod, {"metadata": {"annotations": {"kept": None}}}),
        ("PATCH", own_pod, {"metadata": {"labels": {"a": "b"}}}),
        ("PATCH", own_pod, {"metadata": {"finalizers": ["example.com/stay"]}}),
        ("PATCH", own_pod, {"spec": {"activeDeadlineSeconds": 1}}),
    ):
        with pytest.raises(Refused, match=f"403.*the agent on {node.name} may write only"):
            agent.send(method, path, body)
