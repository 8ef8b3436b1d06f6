"""An agent beside another stack."""

from e2e.sandbox.cluster_env import of_kind, serials
from e2e.sandbox.names import SLOTS
from e2e.sandbox.waiting import until
from gpuyard.simulator.machine import SETTINGS_FOLDER


def load_driver(host, version):
    """Returns what the kernel says to a driver container, which first unloads the module."""
    (host.root / SETTINGS_FOLDER).mkdir(parents=True, exist_ok=True)
    (request := host.root / SETTINGS_FOLDER / "upgrade.request").write_text(f"load {version}\n")
    host.react()
    return request.with_suffix(".answer").read_text().strip()


def vendor_series(rig):
    return len(rig.values("DCGM_FI_DEV_GPU_TEMP")), len(rig.values("hw_gpu_info"))


def test_a_node_that_becomes_an_observer_frees_the_driver_and_the_vendors_metric_names(site):
    rig = site.node("l4,b60")
    rig.start("--vendor-metrics=intel")
    until("both vendors' names", lambda: vendor_series(rig) == (1, 1))
    assert load_driver(rig.host, "580.105.08") == "the module nvidia is in use"

    rig.set_mode("none")
    until("only the names that were asked for", lambda: vendor_series(rig) == (0, 1))
    until("the module to be unloaded", lambda: load_driver(rig.host, "580.105.08") == "ok")
    until("the new driver", lambda: rig.values("gpuyard_gpu_info", driver_version="580.105.08"))
    assert rig.values("gpuyard_gpu_temperature_celsius", vendor="nvidia") == [35]
    assert rig.values("gpuyard_gpu_xids_watched", vendor="nvidia") == []


def test_a_hung_driver_is_on_no_cards_record_and_another_vendors_card_gets_the_slots_object(site):
    site.open()
    rig = site.node()
    other = rig.simulate("b60").machine.cards[0]
    host = rig.simulate("l4:2")
    rig.start("--driver-timeout=1")
    site.wait_for_phases(rig, "Ready", "Ready")
    with host.change() as machine:
        machine.nvml["hang"], machine.cards[0].faults = 1, ["hang"]
    for status in site.wait_for_phases(rig, "Initializing", "Initializing"):
        reasons = {c["type"]: (c["status"], c["reason"]) for c in status["conditions"]}
        assert (reasons["DriverReady"], reasons["HardwareHealthy"][0]) == (("False", "DriverHung"), "Unknown")

    with host.change() as machine:
        del machine.nvml["hang"]
        machine.cards[0].faults = []
    site.wait_for_phases(rig, "Ready", "Ready")
    with host.change() as machine:
        machine.cards[1].faults = ["lost"]
    entries = site.history(lambda entries: of_kind(entries, "fault", "fault"), gpu=serials(rig)[1])
    assert of_kind(entries, "fault", "slot", "fault") == [(SLOTS[1], "Lost")]

    with host.change() as machine:
        del machine.cards[0]
    site.wait_for_phases(rig, "Lost", "Lost")
    with host.change() as machine:
        machine.cards.insert(0, other)
    until("the new card", lambda: site.physical(rig)[0]["status"]["capabilities"]["vendor"] == "intel")
    status = site.wait_for_phases(rig, "Ready", "Lost")[0]
    assert "gpuUUID" not in status["currentState"]
    assert site.physical(rig)[0]["metadata"]["labels"]["gpuyard.dev/vendor"] == "intel"
