"""The agent keeps the node's ResourceSlices equal to its usable GPUs."""

import json

import pytest

from e2e.sandbox import programs
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.names import FLEX, GPU, SLOTS
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until
from e2e.suites.scenario import Scenario
from gpuyard.simulator import models

POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"


def test_the_api_server_stores_every_model_exactly_as_discover_shows_it(bare_node):
    cards = [f"{name}:15" for name in models.MODELS if name != "uhd770"]
    host = bare_node.simulate(",".join([*cards, "uhd770"]))
    bare_node.start_agent()
    shown = json.loads(
        programs.run(
            GPUYARD, "discover", "--host-root", host.root, "--node-name", bare_node.name, "-o", "slices"
        )
    )
    expected = {item["metadata"]["name"]: item["spec"] for item in shown["items"]}
    until(
        "the slices",
        lambda: {s["metadata"]["name"]: s["spec"] for s in bare_node.api.slices(bare_node.name)} == expected,
    )
    assert len(expected) == 3


class TestSliceRepair(Scenario):
    """The agent does not wait for a rescan."""

    def test_deleted_slices_come_back(self, bare_node):
        bare_node.simulate("h100:2,flex170")
        bare_node.start_agent("--rescan-interval=600")
        bare_node.wait_for_devices([*GPU[:2], FLEX[2]])
        bare_node.delete_slices()
        bare_node.wait_for_devices([*GPU[:2], FLEX[2]])

    def test_an_edited_slice_is_repaired(self, bare_node):
        name = bare_node.api.slices(bare_node.name)[0]["metadata"]["name"]
        bare_node.api.patch(f"{SLICES}/{name}", {"spec": {"devices": [{"name": "made-up"}]}})
        bare_node.wait_for_devices([*GPU[:2], FLEX[2]])


class TestApiRequests(Scenario):
    def test_an_idle_agent_sends_only_watches(self, bare_node, proxy):
        bare_node.simulate("a100,h100,flex170")
        # As in a pod: on a host it would publish its new port.
        self.options = {"kubeconfig": proxy.kubeconfig, "env": {"KUBERNETES_SERVICE_HOST": "unused"}}
        bare_node.start_agent("--api-timeout=1", **self.options)
        bare_node.wait_for_devices([*GPU[:2], FLEX[2]])
        until("a first renewal of the watch", lambda: proxy.count("WATCH") > 1)
        proxy.requests.clear()
        until("another renewal", lambda: proxy.count("WATCH"))
        assert set(proxy.requests) == {"WATCH"}

    def test_a_restart_writes_nothing(self, bare_node, proxy):
        bare_node.restart_agent("--api-timeout=1", **self.options)
        renewals = proxy.count("WATCH")
        until("another renewal", lambda: proxy.count("WATCH") > renewals)
        assert set(proxy.requests) == {"WATCH", "GET"}


def test_slices_follow_a_node_that_is_created_anew(bare_node):
    bare_node.simulate("h100")
    bare_node.start_agent()
    bare_node.wait_for_devices(GPU[:1])
    bare_node.api.delete(bare_node.path)
    bare_node.wait_for_response(f"there is no Node named {bare_node.name}")
    assert bare_node.devices() == {}
    uid = bare_node.api.create("/api/v1/nodes", {"metadata": {"name": bare_node.name}})["metadata"]["uid"]
    bare_node.wait_for_devices(GPU[:1])
    assert bare_node.api.slices(bare_node.name)[0]["metadata"]["ownerReferences"][0]["uid"] == uid


class TestLostGpu(Scenario):
    def test_the_other_seven_stay_advertised(self, bare_node):
        self.host = bare_node.simulate("h100:8")
        self.serial = self.host.machine.cards[3].nvml["serial"]
        bare_node.start_agent()
        bare_node.wait_for_devices(GPU)
        self.host.fault(SLOTS[3], "lost")
        bare_node.wait_for_devices(GPU[:3] + GPU[4:])

    def test_an_event_names_it_by_serial(self, bare_node):
        assert f"GPU {SLOTS[3]} (NVIDIA H100 80GB HBM3, serial {self.serial}" in bare_node.wait_for_event(
            "GPULost"
        )

    def test_a_restarted_agent_still_knows_its_serial(self, bare_node):
        bare_node.agent.process.stop()
        bare_node.delete_slices()
        bare_node.start_agent()
        bare_node.wait_for_devices(GPU[:3] + GPU[4:])
        assert self.serial in bare_node.wait_for_response("is Lost").text

    def test_it_is_advertised_again_when_it_returns(self, bare_node):
        self.host.fault(SLOTS[3], "clear")
        bare_node.wait_for_devices(GPU)


class TestLateDriver(Scenario):
    def test_it_holds_up_no_other_vendor(self, bare_node):
        self.host = bare_node.simulate("h100:2,flex170", driver_root=None)
        bare_node.start_agent()
        bare_node.wait_for_devices([FLEX[2]])
        assert (
            "libnvidia-ml.so.1 is not under"
            in bare_node.wait_for_response("nvidia: 2 on the bus, 0 usable").text
        )

    def test_no_empty_slice_is_published(self, bare_node):
        assert len(bare_node.api.slices(bare_node.name)) == 1

    def test_its_gpus_are_advertised_once_it_is_there(self, bare_node):
        with self.host.change() as machine:
            machine.driver_root = "/run/nvidia/driver"
        bare_node.wait_for_devices([*GPU[:2], FLEX[2]])


def test_a_driver_that_hangs_at_start_fails_readiness_without_holding_up_another_vendor(bare_node):
    bare_node.simulate("h100,flex170", nvml={"hang": 1})
    bare_node.launch_agent("--driver-timeout=0.5")
    bare_node.wait_for_devices([FLEX[1]])
    bare_node.wait_for_response("nvidia: the driver does not answer")
    assert bare_node.agent.get("/healthz").is_success


def test_odd_attribute_values_are_published_in_a_valid_form(bare_node):
    host = bare_node.simulate("h100")
    bare_node.start_agent()
    for raw, version in (
        ("535.54.03", "535.54.3"),
        ("595.84", "595.84.0"),
        ("6.19.14.31400000", "6.19.14"),
        ("", None),
    ):
        with host.change() as machine:
            machine.nvml["driver_version"] = raw
            machine.cards[0].nvml["name"] = "x" * 63 + "é" * 7
            machine.cards[0].bindings += 1

        def published(version=version):
            attributes = bare_node.devices().get(GPU[0], {}).get("attributes")
            return attributes and attributes.get("driverVersion", {}).get("version") == version and attributes

        assert until(f"version {version}", published)["productName"] == {"string": "x" * 63}


def test_a_rejected_slice_fails_readiness_with_the_servers_message(bare_node):
    rule = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE"],
        "resources": ["*"],
    }
    expression = f"!object.metadata.name.startsWith('{bare_node.name}-gpu.nvidia')"
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": expression, "message": "not today"}],
    }
    metadata = {"name": bare_node.name}
    bare_node.api.create(POLICIES, {"metadata": metadata, "spec": policy})
    bare_node.api.create(
        BINDINGS,
        {"metadata": metadata, "spec": {"policyName": bare_node.name, "validationActions": ["Deny"]}},
    )
    trial = {"metadata": {"name": f"{bare_node.name}-gpu.nvidia"}}
    trial["spec"] = {"driver": "a.b", "allNodes": True, "pool": {"name": "a", "resourceSliceCount": 1}}
    until(
        "the policy to act",
        lambda: bare_node.api.send("POST", SLICES, trial, {"dryRun": "All"}, allow=422).is_error,
    )
    bare_node.simulate("h100,flex170")
    bare_node.start_agent()
    assert "cannot publish gpu.nvidia.com" in bare_node.wait_for_response("not today").text
    bare_node.wait_for_devices([FLEX[1]])
    for path in (BINDINGS, POLICIES):
        bare_node.api.delete(f"{path}/{bare_node.name}")
    bare_node.wait_for_devices([GPU[0], FLEX[1]])


@pytest.mark.skipif(bool(why_no_namespaces()), reason="sending a kernel event needs a network namespace")
class TestKernelEvents(Scenario):
    def test_a_hot_plugged_gpu_is_noticed(self, bare_node):
        self.host = bare_node.simulate("h100,flex170")
        with self.host.change() as machine:
            card = machine.cards.pop(0)
        bare_node.start_agent("--rescan-interval=600")
        bare_node.wait_for_devices([FLEX[1]])
        with self.host.change() as machine:
            machine.cards.append(card)
        send_uevent("add", SLOTS[0])
        bare_node.wait_for_devices([GPU[0], FLEX[1]])

    def test_a_rebound_gpu_is_noticed(self, bare_node):
        with self.host.change() as machine:
            machine.cards[0].driver = "pci-stub"
        send_uevent("bind", SLOTS[1])
        bare_node.wait_for_devices([GPU[0]])
