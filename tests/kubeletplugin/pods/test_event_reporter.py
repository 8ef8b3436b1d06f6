"""Which pods get which Events for a GPU's faults and errors."""

import asyncio
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pytest

from e2e.sandbox.names import GPU, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.health import Action, FaultKind, XidClass
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import OFF_BUS, Gpu
from gpuyard.domain.health import DriverEvent, GpuProcess, HealthFault
from gpuyard.domain.pci import PciDevice
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice, PodInfo
from gpuyard.kubeletplugin.pods import event_reporter
from gpuyard.kubeletplugin.pods.attribution import GpuAttribution, health_readings
from gpuyard.kubeletplugin.pods.error_events import SETTLE_SECONDS
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime.events import EventRecorder
from gpuyard.vendors import registry
from tests.kubeletplugin.pods.test_process_owner import add_process, make_host

GPUS = [Gpu("nvidia", PciDevice(SLOTS[n], 0x10DE), uuid=f"GPU-{n}") for n in range(2)]
SHARED = {"a/one": f"{GPU[0]}-share-0", "b/two": f"{GPU[0]}-share-1"}
INSTANCES = {"a/one": f"{GPU[0]}-mig-1g10gb-19-0-0", "b/two": f"{GPU[0]}-mig-1g10gb-19-1-1"}


def uid(pod):
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, pod))


class Node:
    """An agent's reporter with a clock that the test sets, and an API server that has only Events."""

    def __init__(self, folder):
        self.now = 1000.0
        self.host = make_host(folder)
        self.folder = folder
        self.stored = {}
        self.requests = 0
        self.error = None
        self.state = {"is_leader": True, "gpus": {"nvidia": GPUS, "intel": []}}

    async def create(self, path, event):
        self.requests += 1
        key = path, event["metadata"]["name"]
        if self.error or key in self.stored:
            raise self.error or ApiError(409, "it exists")
        self.stored[key] = event

    async def start(self):
        self.store = StateStore("node", AgentConfig(["nvidia"]))
        self.attribution = GpuAttribution(registry.vendor_profiles().values())
        self.reporter = event_reporter.PodEventReporter(
            SimpleNamespace(host=self.host, state_dir=self.folder, scan_interval=5, api_timeout=1),
            self.store,
            EventRecorder(SimpleNamespace(timeout=1, create=self.create), {"component": "agent"}),
            self.attribution,
            SimpleNamespace(longest_wait=0, trigger=lambda: None, run_and_wait=lambda: asyncio.sleep(0)),
        )
        self.store.update(is_leader=self.state["is_leader"])
        await self.reconcile(0)  # A new agent runs before it knows the GPUs and the pods.
        self.store.update(**self.state)

    def update(self, **changes):
        self.state |= changes
        self.store.update(**changes)

    def run(self, devices):
        pod_devices = frozenset(
            PodDevice(pod, NVIDIA_GPU if device.startswith("GPU-") else NVIDIA, device)
            for pod, device in devices.items()
        )
        self.update(usage=KubeletUsage(pod_devices, pod_uids=frozenset(map(uid, devices))), pods={})
        self.update(pods={pod: PodInfo(uid(pod)) for pod in devices})

    def fault(self, device=None, xid=48):
        fault = HealthFault("f1", FaultKind.XID, "it broke", self.now, "", xid, device)
        self.update(faults={SLOTS[0]: [fault]})

    def xid(self, xid, pid=None, xid_class=XidClass.APPLICATION, **fields):
        process = GpuProcess(pid, "secret") if pid else None
        event = DriverEvent(SLOTS[0], FaultKind.XID, f"Xid {xid}", xid, xid_class, process=process, **fields)
        self.reporter.on_driver_event(event)

    def add_process(self, pid, pod):
        add_process(self.host, pid, f"0::/kubepods/pod{uid(pod)}/a", "secret")

    async def reconcile(self, after=SETTLE_SECONDS):
        """Return each Event's pod and reason."""
        self.now += after
        await self.reporter._reconcile()
        return sorted((event["involvedObject"]["name"], event["reason"]) for event in self.stored.values())

    @property
    def text(self):
        return " ".join(event["message"] for event in self.stored.values())


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    """Return a decorator that runs a coroutine on a node whose pods have these devices."""
    node = Node(tmp_path)
    monkeypatch.setattr(event_reporter, "time", SimpleNamespace(time=lambda: node.now))

    async def run(devices, steps):
        await node.start()
        node.run(devices)
        await steps(node)

    return lambda devices: lambda steps: asyncio.run(run(devices, steps))


@pytest.mark.parametrize("device", [GPU[0], "GPU-0"])
def test_a_fault_reaches_only_the_pod_on_that_gpu(scenario, device):
    @scenario({"a/one": device, "b/two": GPU[1]})
    async def _(node):
        node.fault()
        assert await node.reconcile() == [("one", "GPUFault")]
        (((path, _), event),) = node.stored.items()
        assert path == "/api/v1/namespaces/a/events"
        assert (event["type"], event["involvedObject"]["uid"]) == ("Warning", uid("a/one"))
        assert event["message"].startswith(
            f"GPU {SLOTS[0]} of node has a fault: it broke. The GPU is at fault, and not the pod's program."
        )


def test_an_instances_fault_or_error_concerns_only_its_pods(scenario):
    @scenario(INSTANCES)
    async def _(node):
        node.fault(INSTANCES["a/one"])
        node.xid(31, device=INSTANCES["b/two"])
        assert await node.reconcile() == [("one", "GPUFault"), ("two", "GPUApplicationError")]
        state = node.store.state
        assert health_readings(state, GPUS[0], node.attribution.gpus_in_use(state)) == {
            "faults": ["Xid"],
            "warnings": [],
            "affectedPods": ["a/one"],
        }


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_restarted_agent_repeats_nothing_although_the_event_has_expired(scenario, is_lost):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        if is_lost:
            node.update(gpus={"nvidia": [replace(GPUS[0], problem=OFF_BUS)], "intel": []})
        else:
            node.fault()
        assert await node.reconcile() == [("one", "GPUFault")]
        node.stored.clear()
        await node.start()
        assert await node.reconcile(7200) == []


def test_a_gpu_that_falls_off_the_bus_makes_one_event(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        fault = HealthFault("f1", FaultKind.XID, "Xid 79", node.now, "", 79, action=Action.REBOOT)
        node.update(faults={SLOTS[0]: [fault]}, gpus={"nvidia": [replace(GPUS[0], problem=OFF_BUS)]})
        assert await node.reconcile() == [("one", "GPUFault")]


def test_an_agent_that_was_killed_before_it_saved_makes_no_second_event(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.fault()
        await node.reconcile()
        (node.folder / event_reporter.FILE_NAME).write_text("{")
        await node.start()
        assert await node.reconcile() == [("one", "GPUFault")]


def test_an_outage_of_the_api_server_loses_no_event(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.error = ApiError(503, "it is down")
        node.xid(31)
        with pytest.raises(ApiError):
            await node.reconcile()
        node.fault()
        node.error = None
        assert await node.reconcile() == [("one", "GPUApplicationError"), ("one", "GPUFault")]


def test_only_the_leading_agent_records(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.update(is_leader=False)
        node.fault()
        assert await node.reconcile() == []


@pytest.mark.parametrize(("seconds", "xid", "told"), [(3, None, True), (3, 48, False), (60, None, False)])
def test_a_pod_that_ended_before_a_check_could_find_the_fault_is_told(scenario, seconds, xid, told):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.run({})
        node.now += seconds
        node.fault(xid=xid)
        assert await node.reconcile() == [("one", "GPUFault")] * told
        assert ("The pod ended at about that time" in node.text) is told


def test_a_pod_that_its_error_ends_at_once_is_still_told(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.xid(31, pid=42)
        node.run({})
        assert await node.reconcile() == [("one", "GPUApplicationError")]


def test_on_a_shared_gpu_only_the_pod_of_the_process_is_told(scenario):
    @scenario(SHARED)
    async def _(node):
        node.add_process(42, "b/two")
        node.xid(31)
        assert await node.reconcile(SETTLE_SECONDS / 2) == []
        node.xid(31, pid=42, is_duplicate=True)
        assert await node.reconcile() == [("two", "GPUApplicationError")]
        assert "process secret" in node.text


@pytest.mark.parametrize("pid", [None, 7, 42], ids=["unnamed", "ended", "in a third pod"])
def test_without_a_known_owner_nobody_on_a_shared_gpu_is_blamed(scenario, pid):
    @scenario(SHARED)
    async def _(node):
        node.add_process(42, "c/three")
        node.xid(31, pid=pid)
        assert await node.reconcile() == [("one", "GPUUnattributedError"), ("two", "GPUUnattributedError")]
        assert not any(name in node.text for name in ("secret", "a/one", "b/two", "three"))


def test_a_gpus_only_pod_is_not_blamed_for_another_process(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        add_process(node.host, 42, "0::/system.slice/monitor.service", "secret")
        node.xid(31, pid=42)
        assert await node.reconcile() == [("one", "GPUUnattributedError")]


def test_a_pod_that_has_not_been_looked_up_still_shares_the_gpu(scenario):
    @scenario({"a/one": SHARED["a/one"]})
    async def _(node):
        usage = node.store.state.usage
        devices = usage.pod_devices | {PodDevice("b/two", NVIDIA, SHARED["b/two"])}
        node.update(usage=replace(usage, pod_devices=devices), pods={})
        node.xid(31)
        assert await node.reconcile() == [("one", "GPUUnattributedError")]


def test_the_next_pod_is_not_blamed_for_an_earlier_error(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.xid(31)
        node.xid(13, occurred=node.now - 600)
        node.run({"b/two": GPU[0]})
        assert await node.reconcile() == [("one", "GPUUnattributedError"), ("two", "GPUUnattributedError")]
        assert "Xid 13" not in node.text


def test_a_contained_ecc_error_and_what_follows_it_blame_no_program(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        for xid in (43, 94, 45):
            node.xid(xid)
        assert await node.reconcile() == [("one", "GPUTransientError")]
        node.now += 600
        node.xid(45)
        node.xid(13, evidence="Xid 13 caused by previous Xid 31")
        node.xid(13, is_duplicate=True)
        assert await node.reconcile() == [("one", "GPUTransientError")]
        node.xid(43)
        assert ("one", "GPUApplicationError") in await node.reconcile()


def test_errors_around_a_hardware_xid_blame_no_program(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        node.xid(31)
        node.xid(48, xid_class=XidClass.HARDWARE)
        node.fault()
        node.xid(45)
        assert await node.reconcile() == [("one", "GPUFault")]


def test_a_storm_makes_few_requests_and_is_reported_again_after_an_hour(scenario):
    @scenario({"a/one": GPU[0]})
    async def _(node):
        for _ in range(5):
            for number in range(400):
                node.xid(100 + number % 40, pid=number + 1)
            await node.reconcile()
        assert node.requests == event_reporter.MAX_ERROR_EVENTS_PER_POD
        node.stored.clear()
        node.now += 3600
        node.xid(100)
        assert await node.reconcile() == [("one", "GPUApplicationError")]
