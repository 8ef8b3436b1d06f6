import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from e2e.sandbox.kubeapi import claims, pods
from e2e.sandbox.names import GPU, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.partitions.workshop import mig, profile
from gpuyard.simulator.partitions import read_mig, write_mig

both_ways = pytest.mark.parametrize("gates", ["on", "off"])
FLAG = "--mig-on-demand"
SMALL, LARGE = mig("1g10gb-19-0-0"), mig("3g40gb-9-0-3")


@both_ways
def test_a_gpu_and_its_partition_are_never_both_had_even_across_damage_a_force_delete_and_a_reboot(
    site, real, gates
):
    site.open()
    real.simulate("h100")
    if gates == "off":
        site.layout({"migProfiles": {"1g.10gb": 1, "4g.40gb": 1}})
    real.start(FLAG)
    real.run_pod("small", profile("1g.10gb"))
    real.create_pod("whole")
    real.run_pod("large", profile("4g.40gb"))  # The small one has left it room.
    real.wait_unschedulable("whole")
    made = read_mig(real.host.root, SLOTS[0])

    real.agent.process.stop(signal.SIGKILL)
    real.checkpoint.write_text('{"vers')
    real.start(FLAG)
    real.wait_for_event("CheckpointRebuilt")
    intruder = real.allocate(
        "intruder", mig("2g20gb-14-0-1") if gates == "on" else real.allocated("large")[0]
    )
    assert "still held" in real.prepare(intruder).error
    assert (read_mig(real.host.root, SLOTS[0]), len(real.held())) == (made, 2)
    real.api.delete(f"{claims('default')}/intruder")

    real.agent.process.stop(signal.SIGKILL)
    real.node.reboot_with_kubelet_stopped()
    real.host.reboot()
    real.launch(FLAG)
    real.node.start_kubelet()
    for name in ("small", "large"):
        real.wait_running(name, restarts=1)
        assert len(real.shell(name, "ls /dev/nvidia-caps").split()) == 2
    assert real.instances() == [(5, 0), (19, 6)]

    real.api.delete(f"{pods('default')}/small", gracePeriodSeconds="0")
    real.delete_pod("large")
    if gates == "on":
        real.wait_running_despite_a_refusal("whole")
        assert (real.instances(), real.gpu_nodes("whole")) == ([], ["nvidia0"])


def test_a_half_made_partition_is_finished_or_cleared_and_a_busy_one_goes_later(site):
    rig = site.node("h100")
    rig.start(FLAG)
    small, large = rig.allocate("small", SMALL), rig.allocate("large", LARGE)
    rig.set_nvml(0, nvmlGpuInstanceCreateComputeInstance=23)
    assert "Insufficient Resources" in rig.prepare(small).error
    assert rig.instances() == [(19, 0)]
    rig.unprepare(small)
    assert rig.instances() == []

    rig.set_nvml(0, nvmlGpuInstanceCreateComputeInstance="hang")
    with ThreadPoolExecutor() as pool:
        pool.submit(rig.prepare, small)
        until("the GPU instance", rig.instances)
        rig.agent.process.stop(signal.SIGKILL)
    rig.unset_nvml(0, "nvmlGpuInstanceCreateComputeInstance")
    rig.start(FLAG)
    assert "/dev/nvidia-caps/nvidia-cap13" in rig.granted(rig.prepare(small))
    until_equal(lambda: (rig.instances(), len(rig.devices())), ([(19, 0)], 26))

    rig.set_nvml(0, **{"busy.0": 1})
    rig.unprepare(small)
    assert "cannot be undone" in rig.prepare(large).error
    assert "cannot be undone" in rig.prepare(rig.allocate("same", SMALL)).error
    assert SMALL in rig.wait_for_event("GPUCleanupFailed")
    rig.unset_nvml(0, "busy.0")
    until("it to go", lambda: not rig.instances())


@both_ways
def test_counters_are_only_where_they_apply_and_a_large_node_is_published_whole(site, gates):
    rig = site.node("l4,h100:16,a100")
    write_mig(rig.host.root, SLOTS[1], [(0, 0, [7])])
    rig.start(FLAG)
    count = 3 + 15 * (26 if gates == "on" else 1)
    until("every device", lambda: len(rig.devices()) == count)
    specs = [item["spec"] for item in rig.api.slices(rig.node.name)]
    assert {(s["pool"]["generation"], s["pool"]["resourceSliceCount"]) for s in specs} == {(1, len(specs))}
    assert not any("consumesCounters" in rig.devices()[name] for name in (GPU[0], mig("7g80gb-0-0-7", 1)))
    if gates == "off":
        assert "DRAPartitionableDevices" in rig.wait_for_event("SharedCountersUnavailable")
    else:
        assert not rig.prepare(rig.allocate("one", mig("1g10gb-19-0-0", 2))).error
        until("the agent to have seen it", lambda: "'inUse': True" in str(site.physical(rig)))
        assert [item["spec"] for item in rig.api.slices(rig.node.name)] == specs
