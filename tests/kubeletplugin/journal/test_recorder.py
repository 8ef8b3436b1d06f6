"""What the agent records in its journal, in cases that the sandbox cannot bring about."""

import asyncio
import json
import time
from contextlib import closing
from dataclasses import replace

import pytest

from e2e.sandbox.names import GPU, I915, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.health import FaultKind, XidClass
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.health import DriverEvent, GpuProcess, HealthFault
from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.pci import PciDevice
from gpuyard.inventory.history import journal_page, queries
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.usage import gpu_hours
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice, PodInfo, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.journal.entries import open_entries
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution
from gpuyard.kubeletplugin.pods.process_owner import ProcessOwner
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors import registry
from gpuyard.vendors.nvidia.profile.xids import incident

GPUS = [
    Gpu("nvidia", PciDevice(SLOTS[n], 0x10DE), uuid=f"GPU-{n}", nodes=(f"/dev/nvidia{n}",)) for n in range(2)
]


def attribution():
    return GpuAttribution(registry.vendor_profiles().values())


def new_recorder(journal, *find_owner):
    """Return a node's state store, and a recorder that follows it."""
    node = StateStore("node", AgentConfig(["nvidia"]))
    kubelet = ControlLoop("kubelet", None, None)
    kubelet.problem = None
    return node, JournalRecorder(
        journal, node, kubelet, attribution(), "host/node", UtilizationTracker(5), *find_owner
    )


def test_a_gpu_that_was_swapped_while_the_node_was_off_left_when_the_node_went_off(tmp_path):
    journal = JournalStore(tmp_path / "journal", "node")
    remembered = replace(GPUS[0], problem=Unavailability(UnavailableReason.NO_DRIVER, ""))

    async def agent(*gpus):
        node, recorder = new_recorder(journal)
        running = asyncio.create_task(recorder.loop.run())
        for gpu in gpus:
            node.update(is_leader=True, usage=KubeletUsage(), gpus={"nvidia": [gpu], "intel": []})
            await recorder.loop.run_and_wait()
        running.cancel()

    asyncio.run(agent(GPUS[0]))
    off = time.time()
    asyncio.run(agent(remembered, replace(GPUS[0], uuid="GPU-new")))
    old, new = (entry for entry in journal.read("", 0, 0)["spans"] if entry["kind"] == "placement")
    assert old["ended"] <= off <= new["started"]


def unavailable(gpu, kind):
    return replace(gpu, problem=kind and Unavailability(kind, ""))


def recorded(tmp_path, database, hourly):
    """Put into the history what `hourly` has for each hour: the node's GPUs, or the open entries."""
    journal = JournalStore(tmp_path / "journal", "node")
    for hour, wanted in enumerate(hourly):
        if isinstance(wanted, list):
            gpus = {"nvidia": wanted, "intel": []}
            state = NodeState(AgentConfig(["nvidia"]), gpus=gpus, usage=KubeletUsage(), cordons=[])
            wanted = open_entries(state, attribution(), "host/node", 0)
        journal.record(wanted, hour * HOUR)
    read = journal_page.parse(json.dumps(journal.read("", 0, 0)).encode())
    HistoryWriter(database, "id", "east").ingest("node", ("", 0), read, len(hourly) * HOUR)


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "store")) as opened:
        yield opened


@pytest.mark.parametrize(
    ("reasons", "entry"),
    [
        ([UnavailableReason.NO_DRIVER] * 2, "cordon"),
        ([UnavailableReason.DRIVER_UNUSABLE] * 2, "cordon"),
        ([UnavailableReason.DRIVER_HUNG] * 2, "cordon"),
        ([UnavailableReason.NO_DRIVER, None], "cordon"),
        ([UnavailableReason.DRIVER_UNUSABLE, None], "fault"),
        ([UnavailableReason.LOST] * 2, "fault"),
    ],
)
def test_a_problem_with_the_nodes_driver_is_no_fault_of_a_gpu(tmp_path, database, reasons, entry):
    recorded(tmp_path, database, [GPUS, list(map(unavailable, GPUS, reasons)), GPUS])
    entries = queries.history(database, "gpu", "GPU-0", 0, 3 * HOUR)["entries"]
    assert [each["kind"] for each in entries if each["kind"] != "placement"] == [entry]
    reported = queries.report(database, "GPU-0", 3 * HOUR)["history"]
    assert any("fault" in each for each in reported) == (entry == "fault")
    hours = gpu_hours(database, 0, 3 * HOUR, [], 3 * HOUR)["hours"]
    assert hours["out-of-service"] == sum(map(bool, reasons))


def test_a_report_leaves_out_the_missing_driver_that_the_last_release_recorded(tmp_path, database):
    fault = {"slot": SLOTS[0], "uuid": "GPU-0", "fault": "NoDriver"}
    recorded(tmp_path, database, [GPUS, {EntryKind.FAULT: {SLOTS[0]: fault}}, GPUS])
    assert [each["kind"] for each in queries.report(database, "GPU-0", 3 * HOUR)["history"]] == ["placement"]


def test_a_gpu_that_had_left_its_slot_has_no_entry_for_that_slots_missing_driver(tmp_path, database):
    remembered = unavailable(GPUS[0], UnavailableReason.NO_DRIVER)
    state = NodeState(AgentConfig(["nvidia"]), gpus={"nvidia": [remembered], "intel": []}, cordons=[])
    waiting = open_entries(state, attribution(), "host/node", 0) | {EntryKind.PLACEMENT: {}}
    swapped = [replace(GPUS[0], uuid="GPU-new")]
    recorded(tmp_path, database, [GPUS[:1], {EntryKind.PLACEMENT: {}}, waiting, swapped])
    entries = queries.history(database, "gpu", "GPU-0", 0, 4 * HOUR)["entries"]
    assert [each["kind"] for each in entries] == ["placement", "replacement"]


INTEL_GPU = Gpu("intel", PciDevice(SLOTS[2], 0x8086, driver="i915"), nodes=("/dev/dri/card1",))


@pytest.mark.parametrize(
    ("resource", "device", "consumed", "portion"),
    [
        (NVIDIA_GPU, "GPU-0", None, 1),
        (NVIDIA_GPU, "GPU-0::7", None, 0.1),
        (I915, "card1-0", None, 1),
        (I915, "card1-8", None, 0.1),
        (NVIDIA, GPU[0], None, 1),
        (NVIDIA, GPU[0], 0.3, 0.3),
        (NVIDIA, f"{GPU[0]}-share-7", None, 0.1),
    ],
)
def test_a_pod_is_billed_for_what_it_was_given_whatever_layout_comes_or_goes(
    tmp_path, resource, device, consumed, portion
):
    journal = JournalStore(tmp_path / "journal", "node")
    claim = PreparedClaim(
        NVIDIA, "uid", "a", "claim", (PreparedDevice(device, portion=consumed),), pods=("p",)
    )
    state = NodeState(
        AgentConfig(["nvidia", "intel"]),
        Mode.DRA if resource == NVIDIA else Mode.DP,
        {"nvidia": GPUS, "intel": [INTEL_GPU]},
        usage=KubeletUsage(frozenset({PodDevice("a/p", resource, device)})),
        claims=[claim] if resource == NVIDIA else [],
    )
    shared = [Layout("a", 1, "", {}, [{"sharing": {"shares": 10}}])]
    for now, layouts in enumerate((shared, [], shared)):
        journal.record(open_entries(replace(state, layouts=layouts), attribution(), "host/node", 0), now)
    holds = [entry for entry in journal.read("", 0, 0)["spans"] if entry["kind"] == "hold"]
    assert [(hold["data"]["portion"], hold["ended"]) for hold in holds] == [(portion, None)]


def faults_after(tmp_path, gpus, devices, events, **state):
    """Process 1 is in the pod whose UID is `uid-1`, and so on. Process 99 has ended."""
    journal = JournalStore(tmp_path / "journal", "node")

    def find_owner(process):
        return ProcessOwner(f"uid-{process.pid}") if process and process.pid != 99 else None

    async def agent():
        node, recorder = new_recorder(journal, find_owner)
        running = asyncio.create_task(recorder.loop.run())
        usage = KubeletUsage(frozenset(devices))
        node.update(is_leader=True, usage=usage, gpus={"nvidia": gpus, "intel": []}, **state)
        await recorder.loop.run_and_wait()
        for event in events:
            recorder.record_driver_event(event)
            await recorder.loop.run_and_wait()
        running.cancel()

    asyncio.run(agent())
    return [entry["data"] for entry in journal.read("", 0, 0)["spans"] if entry["kind"] == "fault"]


def test_an_applications_xid_is_one_entry_however_many_pods_and_repeats_it_has(tmp_path):
    devices = [PodDevice(f"a/p{n:02}", NVIDIA_GPU, f"GPU-0::{n}") for n in range(48)]
    events = [incident(SLOTS[0], xid) for xid in (13, 13, 13, 31)]
    pods = [device.pod for device in devices]
    faults = faults_after(tmp_path, GPUS, devices, events)
    assert [(f["xid"], f["count"], f["pods"]) for f in faults] == [(13, 3, pods), (31, 1, pods)]


def test_an_applications_xid_in_one_mig_instance_names_only_its_pod(tmp_path, simulate, scanner):
    host = simulate("h100")
    write_mig(host.root, SLOTS[0], [(19, 0, [1]), (19, 1, [1])])
    (gpu,) = scanner("nvidia", host).scan()
    first, second = variants.existing_devices(gpu)
    devices = [
        PodDevice("a/first", NVIDIA_GPU, first.partition.uuid),
        PodDevice("a/second", NVIDIA_GPU, second.partition.uuid),
    ]
    device = registry.vendor_profiles()["nvidia"].device_name(second)
    (fault,) = faults_after(tmp_path, [gpu], devices, [replace(incident(SLOTS[0], 13), device=device)])
    assert fault["pod"] == "a/second"
    assert fault["pods"] == ["a/second"]
    assert fault["device"] == device


def logged(xid, pid, **changes):
    return replace(incident(SLOTS[0], xid), evidence="the line", process=GpuProcess(pid, "train"), **changes)


def faults_of_two_pods(tmp_path, *events):
    devices = [PodDevice(f"a/p{n}", NVIDIA_GPU, f"GPU-0::{n}") for n in (1, 2)]
    pods = {f"a/p{n}": PodInfo(uid=f"uid-{n}") for n in (1, 2)}
    return faults_after(tmp_path, GPUS, devices, events, pods=pods)


def test_an_applications_error_blames_only_the_pod_of_its_process_where_that_is_known(tmp_path):
    faults = faults_of_two_pods(tmp_path, logged(13, 2, count=3), logged(13, 99), logged(31, 1, occurred=5))
    assert [(f["pods"], f["count"], f["process"], f["pid"], f["evidence"]) for f in faults] == [
        (["a/p2"], 3, "train", 2, "the line"),
        (["a/p1", "a/p2"], 1, "train", 99, "the line"),
    ]


def test_a_line_that_follows_nvmls_event_completes_its_entry(tmp_path):
    (fault,) = faults_of_two_pods(tmp_path, incident(SLOTS[0], 13), logged(13, 2, is_duplicate=True))
    assert (fault["pod"], fault["pods"], fault["count"], fault["process"]) == ("a/p2", ["a/p2"], 1, "train")


def test_an_applications_error_with_no_xid_is_recorded_under_its_own_kind(tmp_path):
    hang = DriverEvent(SLOTS[0], FaultKind.ENGINE_HANG, "", xid_class=XidClass.APPLICATION)
    (fault,) = faults_of_two_pods(tmp_path, hang)
    assert (fault["fault"], fault.get("xid")) == ("EngineHang", None)


def test_a_fault_is_one_entry_that_keeps_its_first_process_through_a_restart(tmp_path):
    faults = {SLOTS[0]: [HealthFault("id", FaultKind.XID, "", 1, "boot", 48, evidence="the line")]}
    faults_after(tmp_path, GPUS, [], [logged(48, 1, is_duplicate=True), logged(48, 2)], faults=faults)
    (fault,) = faults_after(tmp_path, GPUS, [], [logged(48, 3)], faults=faults)
    assert (fault["process"], fault["pid"], fault["evidence"]) == ("train", 1, "the line")
