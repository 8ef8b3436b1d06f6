from uuid import uuid4

import pytest

from e2e.sandbox.daemon import FORKED
from e2e.sandbox.kubeapi import claims
from e2e.sandbox.names import FLEX, GPU, INTEL, SLOTS
from e2e.sandbox.node_env import request
from e2e.sandbox.waiting import until
from e2e.suites.partitions.workshop import from_claim, mig, opaque
from tests.support.claim_configs import mps, nvidia_config, time_slicing


def test_the_time_slice_is_the_claims_over_the_classs_and_is_undone(site):
    rig = site.node("l4:2")
    rig.start()
    card, of_class = (
        rig.host.machine.cards[0],
        opaque(time_slicing("Short"), source="FromClass", requests=["gpu"]),
    )
    for_others = from_claim(nvidia_config("VfioDeviceConfig"))
    for name, config, interval in (
        ("a", [*from_claim(time_slicing("Long")), of_class], "3"),
        ("b", [of_class, *for_others], "1"),
    ):
        claim = rig.allocate(name, GPU[0], config=config)
        assert (rig.prepare(claim).error, rig.host.setting(card, "timeslice")) == ("", interval)
        rig.unprepare(claim)
        assert rig.host.setting(card, "timeslice") == "0"

    bad = rig.allocate("bad", GPU[0], config=from_claim(mps("MigDeviceConfig"), requests=["gpu"]))
    good = rig.allocate("good", GPU[1], config=from_claim(time_slicing("Medium")))
    answers = rig.agent.plugin("gpu.nvidia.com").prepare(bad, good)
    assert ("kind is 'MigDeviceConfig'" in answers[bad["uid"]].error, answers[good["uid"]].error) == (
        True,
        "",
    )

    (refusal := rig.host.root / ".simulator/refuse-settings").touch()
    rig.unprepare(good)
    assert "Insufficient Permissions" in rig.prepare(rig.allocate("next", GPU[1])).error
    rig.checkpoint.unlink()
    rig.restart()
    refusal.unlink()
    until("the reset", lambda: rig.host.setting(rig.host.machine.cards[1], "timeslice") == "0")


def test_mps_serves_a_gpu_and_an_on_demand_partition_and_is_undone(site):
    rig = site.node("h100:2")
    rig.start("--mig-on-demand")
    card = rig.host.machine.cards[0]
    limits = {"defaultPinnedDeviceMemoryLimit": "1Gi", "defaultPerDevicePinnedMemoryLimit": {"0": "2Gi"}}
    config = from_claim(mps(defaultActiveThreadPercentage=25, multiUser=True, **limits)) + from_claim(
        mps("MigDeviceConfig")
    )
    claim = rig.allocate("mps", GPU[0], mig("1g10gb-19-0-0", 1), config=config)
    assert "an administrator can set nvidia.allowMPS" in rig.prepare(claim).error
    assert (rig.held(), rig.instances(1), rig.specs()) == (set(), [], [])
    rig.restart("--mig-on-demand", "--driver-timeout=3", "--allow-mps")
    assert "does not run yet" in rig.prepare(claim).error
    folder = rig.host.root / "dev/shm/gpuyard-mps" / claim["uid"]
    pod = rig.node.space.start(f"mps-{claim['uid']}", FORKED, "mps", folder, f"--host-root={rig.host.root}")
    site.callback(pod.stop)
    until("the daemons", lambda: not rig.prepare(claim).error)
    whole, part = (folder / group / "pipe/control" for group in "01")
    assert whole.read_text().splitlines() == [
        f"devices {card.nvml['uuid']} -M",
        "set_default_active_thread_percentage 25",
        f"set_default_device_pinned_mem_limit {card.nvml['uuid']} 2048M",
    ]
    assert (part.read_text().startswith("devices MIG-"), rig.host.setting(card, "mode")) == (
        True,
        "EXCLUSIVE_PROCESS",
    )

    specs = rig.specs()
    rig.checkpoint.unlink()
    rig.restart("--mig-on-demand")
    whole.write_text("")
    until("the daemon to come back", whole.read_text)
    assert rig.specs() == specs
    assert not rig.prepare(claim).error  # It keeps MPS, although this agent does not allow it.
    rig.unprepare(claim)
    assert (whole.read_text(), part.read_text(), rig.host.setting(card, "mode"), rig.instances(1)) == (
        "",
        "",
        "DEFAULT",
        [],
    )
    assert pod.stop() == 0
    until("its folder to go", lambda: not folder.exists())

    rig.restart("--allow-mps")
    stray = from_claim(mps(defaultPerDevicePinnedMemoryLimit={"0\nquit": "1Gi"}))
    assert "defaultPerDevicePinnedMemoryLimit" in rig.prepare(rig.allocate("bad", GPU[0], config=stray)).error


@pytest.mark.parametrize("gates", ["off"])
def test_both_vendors_gpus_are_shared_by_count_or_memory_up_to_the_limit(site, real, gates):
    site.open()
    real.simulate("l4,flex170")
    site.layout({"vendor": "nvidia", "sharing": {"shares": 2}}, {"sharing": {"memoryMiB": 6144}})
    real.start()
    site.wait_for_reason("Settled")
    for name in ("one", "two"):
        real.run_pod(name, request(), request(INTEL, "video"))
        assert real.gpu_nodes(name) == ["dri/card1", "nvidia0"]
    for name, wanted in (("third-share", request()), ("more-memory", request(INTEL))):
        real.create_pod(name, wanted)
        real.wait_unschedulable(name)
    assert real.devices()[f"{FLEX[1]}-share-1"]["capacity"]["memory"] == {"value": "6Gi"}
    assert "replicas" in real.wait_for_event("ConsumableCapacityUnavailable")
    assert "still held" in real.prepare(real.allocate("alone", GPU[0])).error
    rude = real.allocate("rude", f"{GPU[0]}-share-0", config=from_claim(time_slicing("Long")))
    assert "interval would change a GPU that other claims share" in real.prepare(rude).error
    for name in ("alone", "rude"):
        real.api.delete(f"{claims('default')}/{name}")
    real.delete_pod("one")
    real.wait_running_despite_a_refusal("third-share")


def test_with_consumable_capacity_this_scheduler_gives_out_every_share_of_every_gpu(site, real):
    """The first GPU is not shared, and a claim still has the amount of the second that it got earlier."""
    site.open()
    real.simulate("l4:4")
    site.layout({"slots": SLOTS[1:4], "sharing": {"shares": 2}})
    real.start()
    site.wait_for_reason("Settled")
    amount = {"shareID": str(uuid4()), "consumedCapacity": {"shares": "1", "memory": "0"}}
    earlier = real.allocate("earlier", real.result(GPU[1]) | amount)
    assert real.prepare(earlier).error == ""
    every = [f"{gpu}-share-{number}" for gpu in GPU[1:4] for number in range(2)]
    left = [name for name in every if name != f"{GPU[1]}-share-1"]
    until("its share to be withheld", lambda: real.devices().keys() == {GPU[0], *left})

    one_share = {"capacity": {"requests": {"shares": "1"}}}
    for name, count in (("two", 2), ("three", 3)):
        real.run_pod(name, request(count=count, **one_share))
    assert sorted(real.allocated("two") + real.allocated("three")) == left
    real.create_pod("last", request(**one_share))
    real.wait_unschedulable("last")
    assert real.prepare(earlier).error == "", "the kubelet repeats a prepare after its restart"

    real.unprepare(earlier)
    real.wait_running("last")
    assert real.allocated("last") == [f"{GPU[1]}-share-1"]
    assert "Kubernetes 1.35" in real.wait_for_event("ConsumableCapacityUnavailable")
