"""Node labels, from a real agent and a real controller."""

import signal

from e2e.sandbox.kubeapi import PHYSICAL_GPUS, POLICIES
from e2e.sandbox.waiting import until
from e2e.suites.inventory.gpuid_labels import SERIAL_LABELS, serial_labels
from gpuyard.simulator import replay_capture

COUNT, DRIVER, PRODUCT = "gpuyard.dev/gpu.count", "nvidia.com/cuda.driver-version", "nvidia.com/gpu.product"


def label(site, rig, labels):
    site.api.patch(f"/api/v1/nodes/{rig.node.name}", {"metadata": {"labels": labels}})


def test_real_captures_give_the_labels_of_gpuid_and_of_discover_in_one_patch(
    site, real_capture, discover, tmp_path
):
    captures = {name: real_capture(name) for name in SERIAL_LABELS}
    site.open()
    for name, capture in captures.items():
        rig = site.node()
        rig.host = replay_capture.create(tmp_path / name, capture)
        rig.start()
        labels = until("labels", lambda: site.labels(rig))  # noqa: B023
        assert serial_labels(labels) == SERIAL_LABELS[name]
        assert labels == discover("--nvidia-smi-xml", capture, output="labels")
        site.wait_for_phases(rig, *["Ready"] * int(labels[COUNT]))
        site.wait_for_patches(rig, 1)


def test_odd_names_and_serials_give_valid_labels_and_stay_whole_in_the_inventory(site, discover):
    site.open()
    for name, value in (("TITAN X (Pascal)", "TITAN-X-Pascal"), ("N" * 80, "N" * 63)):
        rig = site.node("l4:3,flex170")
        with rig.host.change() as machine:
            for card, serial in zip(machine.cards, ("N/A", "a b/ü", "7"), strict=False):
                card.nvml |= {"name": name, "serial": serial}
        rig.start()
        labels = site.wait_for_labels(rig, **{PRODUCT: value, "gpu.intel.com/product": "Flex_170"})
        assert serial_labels(labels) == {"gpu-0": "7", "gpu-1": "na", "gpu-2": "a-b"}
        assert labels == discover("--host-root", rig.host.root, output="labels")
        status = site.physical(rig)[1]["status"]
        assert (status["capabilities"]["productName"], status["identity"]["serial"]) == (name, "a b/ü")


def test_no_label_flaps_and_a_change_is_one_patch_that_spares_the_others(site):
    site.open()
    rig = site.node("h100:4")
    others = {"team": "vision", "nvidia.com/gpu.deploy.driver": "true", "gpuid.github.com.example/x": "y"}
    nfd = "gpuyard.feature.node.kubernetes.io/gpu-pci"
    label(site, rig, others | {nfd: "true", "gpuid.github.com/gpu-7": "left-by-gpuid"})
    rig.start()
    labels = site.wait_for_labels(rig, **{COUNT: "4", "gpuid.github.com/gpu-7": None})
    assert others.items() <= labels.items()
    site.wait_for_phases(rig, *["Ready"] * 4)
    version = site.api.get(f"/api/v1/nodes/{rig.node.name}")["metadata"]["resourceVersion"]

    # A reboot, after which the driver is late; a new controller; and the objects are deleted.
    site.controller.process.stop(signal.SIGKILL)
    rig.agent.process.stop(signal.SIGKILL)
    with rig.host.change() as machine:
        machine.driver_root = None
    site.start()
    rig.start()
    site.wait_for_phases(rig, *["Initializing"] * 4)
    with rig.host.change() as machine:
        machine.driver_root = "/"
    site.wait_for_phases(rig, *["Ready"] * 4)
    site.api.delete(PHYSICAL_GPUS)
    site.wait_for_phases(rig, *["Ready"] * 4)
    assert site.api.get(f"/api/v1/nodes/{rig.node.name}")["metadata"]["resourceVersion"] == version

    # NFD's label goes, and the agent with it.
    label(site, rig, {nfd: None})
    rig.agent.process.stop()
    with rig.host.change() as machine:
        machine.driver_version = machine.nvml["driver_version"] = "580.105.08"
    rig.start()
    assert site.wait_for_labels(rig, **{DRIVER: "580.105.08"}).keys() == labels.keys() - {nfd}
    site.wait_for_patches(rig, 1)

    label(site, rig, {COUNT: "9", PRODUCT: None})
    site.wait_for_labels(rig, **{COUNT: "4", PRODUCT: labels[PRODUCT]})
    site.change(inventory={"nodeLabels": False})
    until("ours to go", lambda: site.labels(rig) == others)


def test_when_observing_another_stacks_labels_are_left_alone_and_a_teardown_takes_only_ours(site):
    site.open("none")
    beside, alone = site.node("h100:2"), site.node("h100:2")
    theirs = {
        PRODUCT: "NVIDIA-H100-80GB-HBM3-SHARED",
        "nvidia.com/gpu.count": "2",
        "gpuid.github.com/gpu-5": "x",
    }
    label(site, beside, theirs)
    for rig in (beside, alone):
        rig.start("--mode=none")
    labels = site.wait_for_labels(beside, **{COUNT: "2"})
    assert {key: value for key, value in labels.items() if not key.startswith("gpuyard.dev/")} == theirs
    assert {key.partition("/")[0] for key in site.wait_for_labels(alone, **{COUNT: "2"})} == {
        "gpuyard.dev",
        "gpuid.github.com",
    }

    alone.set_mode("dra")
    site.wait_for_labels(alone, **{PRODUCT: "NVIDIA-H100-80GB-HBM3"})
    for rig in (beside, alone):
        rig.agent.process.stop()
    site.api.delete(POLICIES)
    until("the policy to go", lambda: not site.api.get(POLICIES)["items"])
    assert (site.labels(beside), site.labels(alone)) == (theirs, {"gpuyard.dev/mode": "dra"})
    assert site.api.get(PHYSICAL_GPUS)["items"] == []
