import json
import signal

import pytest

from e2e.sandbox.kubeapi import LAYOUTS, Refused
from e2e.sandbox.names import FLEX, GPU, I915, INTEL, NVIDIA_GPU, SLOTS
from e2e.sandbox.waiting import until, until_equal
from e2e.suites.partitions.workshop import mig, profile
from gpuyard.simulator.partitions import read_mig, write_mig

both_ways = pytest.mark.parametrize("gates", ["on", "off"])


@both_ways
def test_only_the_difference_is_applied_and_a_busy_partition_is_never_destroyed(site):
    site.open()
    rig = site.node("a100:2")
    write_mig(rig.host.root, SLOTS[0], [(19, 2, [1]), (9, 4, [3])])
    rig.start("--mig-on-demand")
    busy = mig("1g5gb-19-2-2")
    rig.wait_for_offer([busy, mig("3g20gb-9-4-7"), GPU[1]])
    claim, uuid = rig.allocate("busy", busy), rig.uuids()[busy]
    assert {"/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia-caps/nvidia-cap13"} <= rig.granted(
        rig.prepare(claim)
    )
    other = rig.devices()[GPU[1]]

    site.layout({"indexes": [0], "migProfiles": {"1g.5gb": 7}})
    assert site.wait_for_reason("Settled")["gpus"] == [
        {"node": rig.node.name, "slot": SLOTS[0], "step": "Settled"}
    ]
    rig.wait_for_offer([*(mig(f"1g5gb-19-{n}-{n}") for n in range(7)), GPU[1]])
    assert (rig.uuids()[busy], rig.devices()[GPU[1]]) == (uuid, other)

    before = read_mig(rig.host.root, SLOTS[0]), rig.uuids()
    site.layout({"indexes": [0], "migProfiles": {"4g.20gb": 1, "3g.20gb": 1, "1g.5gb": 1}})
    site.wait_for_reason("Impossible", "do not fit")
    assert (read_mig(rig.host.root, SLOTS[0]), rig.uuids()) == before

    site.layout({"indexes": [0], "migProfiles": {"7g.40gb": 1}})
    site.wait_for_reason("Blocked", "in use: 1g.5gb at slice 2")
    asked = "partition", "plan", rig.node.name, "--gpus=0"
    (plan,) = json.loads(site.kubectl_gpu(*asked, "--layout=4g.20gb=1,1g.5gb=2", "-o", "json").stdout)["gpus"]
    assert [len(plan[verb]) for verb in ("keep", "create", "destroy", "blocked")] == [2, 1, 4, 1]
    assert "do not fit" in site.kubectl_gpu(*asked, "--layout=7g.40gb=2", code=3).stdout
    assert read_mig(rig.host.root, SLOTS[0]) == before[0]
    rig.unprepare(claim)
    rig.wait_for_offer([mig("7g40gb-0-0-7"), GPU[1]])


@both_ways
def test_a_layout_converges_past_a_busy_driver_and_restarts_and_comes_back_after_a_reboot(site):
    site.open()
    rig = site.node("h100")
    write_mig(rig.host.root, SLOTS[0], [(0, 0, [7])])
    rig.set_nvml(0, **{"busy.0": 1, "nvmlGpuInstanceCreateComputeInstance": 23})
    site.layout({"migProfiles": {"3g.40gb": 2}})
    rig.start()
    site.wait_for_reason("Failing", "In use")
    site.controller.process.stop(signal.SIGKILL)
    rig.restart()
    site.start()
    rig.unset_nvml(0, "busy.0")
    site.wait_for_reason("Failing", "Insufficient Resources")
    until_equal(lambda: (len(rig.instances()), rig.devices()), (1, {}))
    rig.agent.process.stop(signal.SIGKILL)
    rig.set_nvml(0, nvmlGpuInstanceCreateComputeInstance=0)
    rig.start()
    site.wait_for_reason("Settled")
    rig.agent.process.stop(signal.SIGKILL)
    rig.host.reboot()
    assert rig.instances() == []
    rig.start()
    until("the partitions", lambda: rig.instances() == [(9, 0), (9, 4)])


@both_ways
def test_a_start_changes_nothing_and_a_pending_mode_is_asked_for_once(site):
    site.open()
    rig = site.node("h100,a100")
    write_mig(rig.host.root, SLOTS[0], [(9, 0, [1, 2]), (19, 6, [])])
    before = read_mig(rig.host.root, SLOTS[0])
    rig.set_card(1, faults=["stubborn"])  # As in a virtual machine, only a reboot changes its mode.
    site.layout({"indexes": [1], "migProfiles": {"7g.40gb": 1}})
    rig.start("--mig-on-demand")
    site.wait_for_reason("ModeChangePending", "reboot needed")
    rig.wait_for_offer([mig("3g40gb-9-0-3-c0"), mig("3g40gb-9-0-3-c1")])
    assert sorted(d["attributes"]["profile"]["string"] for d in rig.devices().values()) == [
        "1c.3g.40gb",
        "2c.3g.40gb",
    ]
    rig.set_nvml(1, nvmlDeviceSetMigMode="hang")  # Another try would now show.
    rig.restart("--mig-on-demand")
    site.wait_for_phases(rig, "Ready", "Reconfiguring")
    assert read_mig(rig.host.root, SLOTS[0]) == before
    rig.host.reboot()
    site.wait_for_reason("Settled")
    assert rig.instances(1) == [(0, 0)]


@both_ways
def test_a_waiting_pod_never_gets_a_gpu_that_is_meant_to_be_partitioned(site, real):
    site.open()
    real.simulate("h100,l4")
    real.set_nvml(0, nvmlDeviceSetMigMode="hang")
    site.layout({"migProfiles": {"1g.10gb": 7}})
    for name in ("first", "second"):
        real.create_pod(name)
    real.start("--driver-timeout=60")
    real.wait_for_offer([GPU[1]])
    real.unset_nvml(0, "nvmlDeviceSetMigMode")
    real.run_pod("small", profile("1g.10gb"))
    assert sorted(real.pod(name)["spec"].get("nodeName", "") for name in ("first", "second")) == [
        "",
        real.node.name,
    ]


def test_virtual_functions_follow_a_layout_and_wait_for_their_pods(site):
    site.open()
    rig = site.node("flex170:2")
    rig.start()
    site.layout({"slots": [SLOTS[0].upper()[5:]], "virtualFunctions": 2})
    functions = [f"0000-18-00-{n}-0x56c0" for n in (1, 2)]
    rig.wait_for_offer([*functions, FLEX[1]])
    claim = rig.allocate("vf", rig.result(functions[1], INTEL))
    assert not rig.prepare(claim, INTEL).error
    rig.agent.process.stop(signal.SIGKILL)
    rig.host.reboot()
    rig.start()
    until("the functions to be back", lambda: not rig.prepare(claim, INTEL).error)
    assert "/dev/dri/card4" in rig.granted(rig.prepare(claim, INTEL))
    site.layout({"indexes": [0], "virtualFunctions": 32})
    site.wait_for_reason("Impossible", "31 virtual functions at most")
    site.layout({"whole": True})
    site.wait_for_reason("Blocked")
    assert len(rig.host.machine.cards) == 4
    rig.unprepare(claim, INTEL)
    rig.wait_for_offer(FLEX[:2])


@pytest.mark.parametrize("gates", ["off"])
def test_the_mig_label_serves_the_device_plugins_strategies_and_replicas(site, real, tmp_path):
    site.open("dp")
    real.simulate("h100,flex170")
    entry = {"devices": [0], "mig-enabled": True, "mig-devices": {"3g.40gb": 1, "1g.10gb+me": 1}}
    (file := tmp_path / "config.yaml").write_text(
        json.dumps({"version": "v1", "mig-configs": {"own": [entry]}}), "utf-16"
    )
    site.callback(real.label, {"nvidia.com/mig.config": None})
    real.label({"nvidia.com/mig.config": "all-3g.40gb"})
    site.layout({"vendor": "intel", "sharing": {"shares": 3}})
    real.start("--mode=dp")
    real.wait_for_allocatable({NVIDIA_GPU: 2, I915: 3})
    labels = {
        "mig.config.state": "success",
        "gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-3g.40gb",
        "gpu.count": "2",
    }
    site.wait_for_labels(real, **{f"nvidia.com/{key}": value for key, value in labels.items()})

    site.change(nvidia={"migStrategy": "mixed"})
    real.label({"nvidia.com/mig.config": "own"})
    real.restart("--mode=dp", "--mig-strategy=mixed", f"--mig-config={file}")
    real.wait_for_allocatable({"nvidia.com/mig-3g.40gb": 1, "nvidia.com/mig-1g.10gb.me": 1, I915: 3})
    site.wait_for_labels(
        real, **{"nvidia.com/mig-3g.40gb.memory": "40448", "nvidia.com/mig.strategy": "mixed"}
    )
    real.create_plain_pod("other", {I915: 1})
    real.run_plain_pod("pod", {"nvidia.com/mig-3g.40gb": 1, I915: 2})
    real.wait_running("other")
    assert (real.gpu_nodes("pod"), real.gpu_nodes("other")) == (["dri/card1", "nvidia0"], ["dri/card1"])
    assert len(real.shell("pod", "ls /dev/nvidia-caps").split()) == 2

    for name, state in (("unheard-of", "failed"), ("all-disabled", "pending")):
        real.label({"nvidia.com/mig.config": name})
        site.wait_for_labels(real, **{"nvidia.com/mig.config.state": state})
    real.delete_pod("pod")
    site.wait_for_labels(real, **{"nvidia.com/mig.config.state": "success"})
    site.layout({"sharing": {"shares": 3}})
    real.wait_for_allocatable({NVIDIA_GPU: 3, I915: 3})
    real.run_plain_pod("shared", {NVIDIA_GPU: 1})
    assert real.gpu_nodes("shared") == ["nvidia0"]
    site.wait_for_labels(
        real, **{"nvidia.com/gpu.replicas": "3", "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-SHARED"}
    )


def test_a_layout_that_makes_no_sense_is_refused_at_once(site):
    for group, why in (
        ({}, "set migProfiles"),
        ({"whole": True, "virtualFunctions": 2}, "only one of"),
        ({"migProfiles": {"big": 1}}, "such as 1g.10gb"),
        ({"sharing": {"shares": 2, "memoryMiB": 1}}, "shares or memoryMiB"),
        ({"sharing": {"shares": 2}, "passthrough": True}, "cannot be combined"),
    ):
        with pytest.raises(Refused, match=why):
            site.layout(group)
    assert site.names(LAYOUTS) == []
