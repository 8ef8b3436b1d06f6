"""What the agent records, where the sandbox cannot bring the case about."""

import asyncio
import json
import time
from contextlib import closing
from dataclasses import replace

import pytest

from e2e.sandbox.names import GPU, I915, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.health import FaultKind
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu, Unavailability, UnavailableReason
from gpuyard.domain.health import DriverEvent
from gpuyard.domain.journal import HOUR, EntryKind
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.pci import PciDevice
from gpuyard.inventory.history import journal_page, queries
from gpuyard.inventory.history import usage as accounts
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.writer import HistoryWriter
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.journal.recorder import JournalRecorder, open_entries
from gpuyard.kubeletplugin.journal.store import JournalStore
from gpuyard.kubeletplugin.journal.utilization import UtilizationTracker
from gpuyard.kubeletplugin.pods import attribution as usage
from gpuyard.kubeletplugin.state import NodeState, StateStore
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors import registry

GPUS = [
    Gpu("nvidia", PciDevice(SLOTS[n], 0x10DE), uuid=f"GPU-{n}", nodes=(f"/dev/nvidia{n}",)) for n in range(2)
]


def attribution():
    return usage.GpuAttribution(registry.vendor_profiles().values())


def test_a_pod_of_nvidias_own_driver_keeps_its_gpu_when_that_is_lost_and_nothing_is_guessed():
    uses = frozenset({PodDevice("a/p", NVIDIA, "gpu-1"), PodDevice("a/unclear", NVIDIA, "gpu-9")})
    state, remembering = (
        NodeState(AgentConfig(["nvidia"]), gpus={"nvidia": GPUS}, usage=KubeletUsage(uses)),
        attribution(),
    )
    lost = replace(GPUS[1], nodes=(), problem=Unavailability(UnavailableReason.LOST, ""))
    for each in (state, replace(state, gpus={"nvidia": [GPUS[0], lost]})):
        assert usage.devices_annotations(each, remembering) == {
            "a/p": '{"devices":{"gpu.nvidia.com":["GPU-1"]}}'
        }


def test_a_card_that_was_swapped_while_the_node_was_off_left_then_and_not_when_the_driver_came(tmp_path):
    journal = JournalStore(tmp_path / "journal", "node")
    remembered = replace(GPUS[0], problem=Unavailability(UnavailableReason.NO_DRIVER, ""))

    async def agent(*gpus):
        node, kubelet = StateStore("node", AgentConfig(["nvidia"])), ControlLoop("kubelet", None, None)
        kubelet.problem = None
        recorder = JournalRecorder(journal, node, kubelet, attribution(), "host/node", UtilizationTracker(5))
        running = asyncio.create_task(recorder.loop.run())
        for gpu in gpus:
            node.update(is_leader=True, usage=KubeletUsage(), gpus={"nvidia": [gpu], "intel": []})
            await recorder.loop.run_and_wait()
        running.cancel()

    asyncio.run(agent(GPUS[0]))
    off = time.time()
    asyncio.run(agent(remembered, replace(GPUS[0], uuid="GPU-new")))
    old, new = (span for span in journal.read("", 0, 0)["spans"] if span["kind"] == "placement")
    assert old["ended"] <= off <= new["started"]


def troubled(gpu, kind):
    return replace(gpu, problem=kind and Unavailability(kind, ""))


def recorded(tmp_path, database, hourly):
    """Put into the history what `hourly` has for each hour: the node's GPUs, or the spans themselves."""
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
    ("troubles", "entry"),
    [
        ([UnavailableReason.NO_DRIVER] * 2, "cordon"),
        ([UnavailableReason.DRIVER_UNUSABLE] * 2, "cordon"),
        ([UnavailableReason.DRIVER_HUNG] * 2, "cordon"),
        ([UnavailableReason.NO_DRIVER, None], "cordon"),
        ([UnavailableReason.DRIVER_UNUSABLE, None], "fault"),
        ([UnavailableReason.LOST] * 2, "fault"),
    ],
)
def test_trouble_with_the_nodes_driver_is_no_fault_of_a_card(tmp_path, database, troubles, entry):
    recorded(tmp_path, database, [GPUS, list(map(troubled, GPUS, troubles)), GPUS])
    entries = queries.history(database, "gpu", "GPU-0", 0, 3 * HOUR)["entries"]
    assert [each["kind"] for each in entries if each["kind"] != "placement"] == [entry]
    reported = queries.report(database, "GPU-0", 3 * HOUR)["history"]
    assert any("fault" in each for each in reported) == (entry == "fault")
    hours = accounts.gpu_hours(database, 0, 3 * HOUR, [], 3 * HOUR)["hours"]
    assert hours["out-of-service"] == sum(map(bool, troubles))


def test_a_report_leaves_out_the_missing_driver_that_the_last_release_recorded(tmp_path, database):
    fault = {"slot": SLOTS[0], "uuid": "GPU-0", "fault": "NoDriver"}
    recorded(tmp_path, database, [GPUS, {EntryKind.FAULT: {SLOTS[0]: fault}}, GPUS])
    assert [each["kind"] for each in queries.report(database, "GPU-0", 3 * HOUR)["history"]] == ["placement"]


def test_a_card_that_had_left_its_slot_has_no_entry_for_that_slots_missing_driver(tmp_path, database):
    remembered = troubled(GPUS[0], UnavailableReason.NO_DRIVER)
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
    journal, held = JournalStore(tmp_path / "journal", "node"), (PreparedDevice(device, portion=consumed),)
    state = NodeState(
        AgentConfig(["nvidia", "intel"]),
        Mode.DRA if resource == NVIDIA else Mode.DP,
        {"nvidia": GPUS, "intel": [INTEL_GPU]},
        usage=KubeletUsage(frozenset({PodDevice("a/p", resource, device)})),
        claims=[PreparedClaim(NVIDIA, "uid", "a", "claim", held, pods=("p",))] * (resource == NVIDIA),
    )
    shared = [Layout("a", 1, "", {}, [{"sharing": {"shares": 10}}])]
    for now, layouts in enumerate((shared, [], shared)):
        journal.record(open_entries(replace(state, layouts=layouts), attribution(), "host/node", 0), now)
    holds = [span for span in journal.read("", 0, 0)["spans"] if span["kind"] == "hold"]
    assert [(hold["data"]["portion"], hold["ended"]) for hold in holds] == [(portion, None)]


def faults_after(tmp_path, gpus, uses, incidents):
    journal = JournalStore(tmp_path / "journal", "node")

    async def agent():
        node, kubelet = StateStore("node", AgentConfig(["nvidia"])), ControlLoop("kubelet", None, None)
        kubelet.problem = None
        recorder = JournalRecorder(journal, node, kubelet, attribution(), "host/node", UtilizationTracker(5))
        running = asyncio.create_task(recorder.loop.run())
        node.update(is_leader=True, usage=KubeletUsage(frozenset(uses)), gpus={"nvidia": gpus, "intel": []})
        for incident in incidents:
            recorder.record_application_fault(incident)
            await recorder.loop.run_and_wait()
        running.cancel()

    asyncio.run(agent())
    return [span["data"] for span in journal.read("", 0, 0)["spans"] if span["kind"] == "fault"]


def test_an_applications_xid_is_one_entry_however_many_pods_and_repeats_it_has(tmp_path):
    uses = [PodDevice(f"a/p{n:02}", NVIDIA_GPU, f"GPU-0::{n}") for n in range(48)]
    incidents = [DriverEvent(SLOTS[0], FaultKind.XID, "", xid) for xid in (13, 13, 13, 31)]
    pods = [use.pod for use in uses]
    faults = faults_after(tmp_path, GPUS, uses, incidents)
    assert [(f["xid"], f["count"], f["pods"]) for f in faults] == [(13, 3, pods), (31, 1, pods)]


def test_an_applications_xid_in_one_mig_instance_names_only_its_pod(tmp_path, simulate, scanner):
    write_mig((host := simulate("h100")).root, SLOTS[0], [(19, 0, [1]), (19, 1, [1])])
    (card,) = scanner("nvidia", host).scan()
    first, second = variants.existing_devices(card)
    uses = [
        PodDevice("a/first", NVIDIA_GPU, first.partition.uuid),
        PodDevice("a/second", NVIDIA_GPU, second.partition.uuid),
    ]
    device = registry.vendor_profiles()["nvidia"].device_name(second)
    (fault,) = faults_after(
        tmp_path, [card], uses, [DriverEvent(SLOTS[0], FaultKind.XID, "", 13, device=device)]
    )
    assert (fault["pod"], fault["pods"], fault["device"]) == ("a/second", ["a/second"], device)
