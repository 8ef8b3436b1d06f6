import json

import pytest

from e2e.sandbox import programs
from e2e.sandbox.daemon import GPUYARD
from e2e.sandbox.kubeapi import SLICES
from e2e.sandbox.names import FLEX, GPU, SLOTS
from e2e.sandbox.processes import why_no_namespaces
from e2e.sandbox.uevents import send_uevent
from e2e.sandbox.waiting import until
from gpuyard.simulator import models

POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"


def test_the_api_server_stores_every_model_exactly_as_discover_shows_it(bare):
    cards = [f"{name}:15" for name in models.MODELS if name != "uhd770"]
    host = bare.simulate(",".join([*cards, "uhd770"]))
    bare.start()
    shown = json.loads(
        programs.run(
            GPUYARD, "discover", "--host-root", host.root, "--node-name", bare.node.name, "-o", "slices"
        )
    )
    expected = {item["metadata"]["name"]: item["spec"] for item in shown["items"]}
    until(
        "the slices",
        lambda: {s["metadata"]["name"]: s["spec"] for s in bare.api.slices(bare.node.name)} == expected,
    )
    assert len(expected) == 3


def test_deleted_and_edited_slices_are_repaired_without_waiting_for_a_rescan(bare):
    bare.simulate("h100:2,flex170")
    bare.start("--rescan-interval=600")
    bare.wait_for_offer([*GPU[:2], FLEX[2]])
    bare.delete_slices()
    bare.wait_for_offer([*GPU[:2], FLEX[2]])
    name = bare.api.slices(bare.node.name)[0]["metadata"]["name"]
    bare.api.patch(f"{SLICES}/{name}", {"spec": {"devices": [{"name": "made-up"}]}})
    bare.wait_for_offer([*GPU[:2], FLEX[2]])


def test_an_idle_agent_sends_only_watches_and_a_restart_writes_nothing(bare, proxy):
    bare.simulate("a100,h100,flex170")
    # As in a pod: on a host it would publish its new port.
    options = {"kubeconfig": proxy.kubeconfig, "env": {"KUBERNETES_SERVICE_HOST": "unused"}}
    bare.start("--api-timeout=1", **options)
    bare.wait_for_offer([*GPU[:2], FLEX[2]])
    until("a first renewal of the watch", lambda: proxy.count("WATCH") > 1)
    proxy.requests.clear()
    until("another renewal", lambda: proxy.count("WATCH"))
    assert set(proxy.requests) == {"WATCH"}
    bare.restart("--api-timeout=1", **options)
    renewals = proxy.count("WATCH")
    until("another renewal", lambda: proxy.count("WATCH") > renewals)
    assert set(proxy.requests) == {"WATCH", "GET"}


def test_slices_belong_to_the_node_and_follow_it_when_it_is_made_anew(bare):
    bare.simulate("h100")
    bare.start()
    bare.wait_for_offer(GPU[:1])
    bare.api.delete(f"/api/v1/nodes/{bare.node.name}")
    bare.wait_until_it_says(f"there is no Node named {bare.node.name}")
    assert bare.devices() == {}
    uid = bare.api.create("/api/v1/nodes", {"metadata": {"name": bare.node.name}})["metadata"]["uid"]
    bare.wait_for_offer(GPU[:1])
    assert bare.api.slices(bare.node.name)[0]["metadata"]["ownerReferences"][0]["uid"] == uid


def test_a_lost_gpu_leaves_seven_on_offer_and_is_named_by_serial_even_after_a_restart(bare):
    host = bare.simulate("h100:8")
    serial = host.machine.cards[3].nvml["serial"]
    bare.start()
    bare.wait_for_offer(GPU)
    host.fault(SLOTS[3], "lost")
    bare.wait_for_offer(GPU[:3] + GPU[4:])
    assert f"GPU {SLOTS[3]} (NVIDIA H100 80GB HBM3, serial {serial}" in bare.wait_for_event("GPULost")
    bare.agent.process.stop()
    bare.delete_slices()
    bare.start()
    bare.wait_for_offer(GPU[:3] + GPU[4:])
    assert serial in bare.wait_until_it_says("is Lost").text
    host.fault(SLOTS[3], "clear")
    bare.wait_for_offer(GPU)


def test_a_driver_that_comes_late_holds_up_no_other_vendor_and_no_empty_slice_is_published(bare):
    host = bare.simulate("h100:2,flex170", driver_root=None)
    bare.start()
    bare.wait_for_offer([FLEX[2]])
    assert "libnvidia-ml.so.1 is not under" in bare.wait_until_it_says("nvidia: 2 on the bus, 0 usable").text
    assert len(bare.api.slices(bare.node.name)) == 1
    with host.change() as machine:
        machine.driver_root = "/run/nvidia/driver"
    bare.wait_for_offer([*GPU[:2], FLEX[2]])


def test_a_driver_that_hangs_at_start_holds_up_no_other_vendor_and_fails_readiness(bare):
    bare.simulate("h100,flex170", nvml={"hang": 1})
    bare.launch("--driver-timeout=0.5")
    bare.wait_for_offer([FLEX[1]])
    bare.wait_until_it_says("nvidia: the driver does not answer")
    assert bare.agent.get("/healthz").is_success


def test_odd_versions_and_long_names_are_published(bare):
    host = bare.simulate("h100")
    bare.start()
    for raw, version in (
        ("535.54.03", "535.54.3"),
        ("595.84", "595.84.0"),
        ("6.19.14.31400000", "6.19.14"),
        ("", None),
    ):
        with host.change() as machine:
            machine.nvml["driver_version"], machine.cards[0].nvml["name"] = raw, "x" * 63 + "é" * 7
            machine.cards[0].bindings += 1

        def published(version=version):
            attributes = bare.devices().get(GPU[0], {}).get("attributes")
            return attributes and attributes.get("driverVersion", {}).get("version") == version and attributes

        assert until(f"version {version}", published)["productName"] == {"string": "x" * 63}


def test_a_rejected_slice_fails_readiness_with_the_servers_message(bare):
    rule = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE"],
        "resources": ["*"],
    }
    expression = f"!object.metadata.name.startsWith('{bare.node.name}-gpu.nvidia')"
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": expression, "message": "not today"}],
    }
    metadata = {"name": bare.node.name}
    bare.api.create(POLICIES, {"metadata": metadata, "spec": policy})
    bare.api.create(
        BINDINGS,
        {"metadata": metadata, "spec": {"policyName": bare.node.name, "validationActions": ["Deny"]}},
    )
    trial = {"metadata": {"name": f"{bare.node.name}-gpu.nvidia"}}
    trial["spec"] = {"driver": "a.b", "allNodes": True, "pool": {"name": "a", "resourceSliceCount": 1}}
    until(
        "the policy to act",
        lambda: bare.api.send("POST", SLICES, trial, {"dryRun": "All"}, allow=422).is_error,
    )
    bare.simulate("h100,flex170")
    bare.start()
    assert "cannot publish gpu.nvidia.com" in bare.wait_until_it_says("not today").text
    bare.wait_for_offer([FLEX[1]])
    for path in (BINDINGS, POLICIES):
        bare.api.delete(f"{path}/{bare.node.name}")
    bare.wait_for_offer([GPU[0], FLEX[1]])


@pytest.mark.skipif(bool(why_no_namespaces()), reason="sending a kernel event needs a network namespace")
def test_hot_plug_and_rebinding_are_noticed_from_kernel_events(bare):
    host = bare.simulate("h100,flex170")
    with host.change() as machine:
        card = machine.cards.pop(0)
    bare.start("--rescan-interval=600")
    bare.wait_for_offer([FLEX[1]])
    with host.change() as machine:
        machine.cards.append(card)
    send_uevent("add", SLOTS[0])
    bare.wait_for_offer([GPU[0], FLEX[1]])
    with host.change() as machine:
        machine.cards[0].driver = "pci-stub"
    send_uevent("bind", SLOTS[1])
    bare.wait_for_offer([GPU[0]])
