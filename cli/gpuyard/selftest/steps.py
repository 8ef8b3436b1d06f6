"""The steps of `gpuyard selftest` for one vendor: scan, compare with its tool, test a container's view."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.cli.gpuyard.host_health import current_faults
from gpuyard.cli.gpuyard.selftest import containers
from gpuyard.cli.gpuyard.selftest.compare import Verdict, compare_facts, compare_sensors
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.container_edits import ContainerEdits
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.validation_stages import DRIVER_STAGE, StageSkipped
from gpuyard.kubeletplugin.allocatable import variants
from gpuyard.kubeletplugin.health import fabric
from gpuyard.kubeletplugin.health.rules import Measurements
from gpuyard.vendors import registry
from gpuyard.vendors.hardware.host import Host
from gpuyard.vendors.selftest.inspector import Finding, Outcome, ToolReading

# These are the names of the checks in the output.
SCAN = "scan"
DISCOVERY = "discovery"
SENSORS = "sensors"
CDI = "cdi"
VALIDATOR = "validator"

# A load can swing between any two readings, so a sensor fails only if it differs in this many rounds.
_MAX_ROUNDS = 4
# Power that is computed from an energy counter needs two readings that are this far apart.
_SECONDS_BETWEEN_SCANS = 0.5


class VendorSelftest:
    def __init__(self, vendor: str, host: Host, scratch: Path) -> None:
        self.vendor = vendor
        self.findings: list[Finding] = []
        self.gpus: Sequence[Gpu] = ()
        self.scan_seconds: list[float] = []
        self._host = host
        self._scratch = scratch
        # A backend reads the sensors only if it has a function to report events to.
        self._backend = registry.hardware_backend(vendor, host, lambda _: None)
        self.inspector = registry.inspector(vendor, host, self._backend)
        # Each of these has one entry for each round, by PCI address.
        self._our_rounds: list[Mapping[str, Measurements]] = []
        self._tool_rounds: list[Mapping[str, ToolReading]] = []
        self._current_check = SCAN

    async def run(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._run_steps(rounds_deadline=time.monotonic() + seconds / 2)
        except TimeoutError:
            if not self.findings:
                self._check_drivers()
            message = f"the selftest's {seconds:g} s ran out in this step"
            self._record(self._current_check, [(Outcome.FAILED, message)])
        finally:
            await self._backend.close()

    @property
    def has_tested_a_gpu(self) -> bool:
        return any(not self._reason_to_skip(gpu) for gpu in self.gpus)

    def closest_values(self, address: str) -> dict[str, float]:
        """Return, for each measure, the one of our readings that is nearest to the tool's last reading."""
        tool_readings = self._tool_readings(address)
        tool_values = tool_readings[-1] if tool_readings else {}
        closest: dict[str, float] = {}
        for reading in self._our_readings(address):
            for measure, value in reading.items():
                target = tool_values.get(measure, value)
                if measure not in closest or abs(value - target) <= abs(closest[measure] - target):
                    closest[measure] = value
        return closest

    def partition_values(self, address: str) -> dict[int, dict[str, float]]:
        """Return our last readings of the GPU's partitions."""
        sample = self._backend.samples().get(address)
        return {number: dict(values) for number, values in sample.partitions.items()} if sample else {}

    async def _run_steps(self, rounds_deadline: float) -> None:
        await self._scan()
        tool_failure = await self._alternate_with_tool(rounds_deadline)
        if not (self.gpus or any(self._tool_rounds)):
            return
        self._record(SCAN, [self._scan_verdict()])
        self._check_drivers()
        if tool_failure:
            self._record(DISCOVERY, [tool_failure])
        else:
            self._compare_with_tool()
        await self._test_containers()

    async def _scan(self) -> None:
        self._current_check = SCAN
        started = time.monotonic()
        self.gpus = await self._backend.scan()
        self.scan_seconds.append(time.monotonic() - started)
        self._our_rounds.append(
            {address: sample.values for address, sample in self._backend.samples().items()}
        )

    async def _alternate_with_tool(self, deadline: float) -> Verdict | None:
        """Run the tool and scan in turn until the sensors agree. Return a verdict if the tool did not run."""
        for _ in range(_MAX_ROUNDS):
            self._current_check = DISCOVERY
            next_scan = time.monotonic() + _SECONDS_BETWEEN_SCANS
            try:
                self._tool_rounds.append(await self.inspector.query_tool())
            except GpuyardError as error:
                await self._scan()
                return _verdict_of_error(error)
            await asyncio.sleep(next_scan - time.monotonic())
            await self._scan()
            outcomes = {
                outcome for gpu in self._comparable_gpus() for outcome, _ in self._sensor_verdicts(gpu)
            }
            if Outcome.FAILED not in outcomes or time.monotonic() > deadline:
                break
        return None

    def _scan_verdict(self) -> Verdict:
        fastest_later = min(self.scan_seconds[1:])
        interval = AgentConfig().check_interval_seconds
        message = f"the first scan took {self.scan_seconds[0]:.3f} s, and a later one {fastest_later:.3f} s"
        if fastest_later > interval:
            return Outcome.WARNING, f"{message}, which is more than the {interval:g} s between health checks"
        return Outcome.PASSED, message

    def _check_drivers(self) -> None:
        for gpu in self.gpus:
            self._record(DRIVER_STAGE, self._driver_verdicts(gpu), gpu.address)

    def _driver_verdicts(self, gpu: Gpu) -> list[Verdict]:
        if reason := self._reason_to_skip(gpu):
            return [(Outcome.SKIPPED, reason)]
        with_fabric = fabric.with_fabric_problem(gpu)
        if with_fabric.problem and not with_fabric.responsive:
            return [(Outcome.FAILED, f"{with_fabric.problem.kind}: {with_fabric.problem.message}")]
        if faults := current_faults(gpu, self._our_readings(gpu.address)[-1]):
            return [(Outcome.FAILED, f"{fault.kind}: {fault.message}") for fault in faults]
        return [(Outcome.PASSED, f"{gpu.product_name or 'the GPU'} responds, and has no fault")]

    def _reason_to_skip(self, gpu: Gpu) -> str | None:
        if gpu.pci.on_vfio:
            return "the GPU is bound to VFIO, for a virtual machine"
        if any(gpu.address in readings for readings in self._tool_rounds):
            return None
        return self.inspector.inaccessible_reason(gpu, self.gpus)

    def _compare_with_tool(self) -> None:
        tool = self.inspector.tool
        readings = self._tool_rounds[-1]
        comparable = self._comparable_gpus()
        for address in sorted(readings.keys() - {gpu.address for gpu in self.gpus}):
            self._record(
                DISCOVERY, [(Outcome.FAILED, f"{tool} lists this GPU, and gpuyard does not")], address
            )
        for gpu in self.gpus:
            reading = readings.get(gpu.address)
            if reading and gpu in comparable:
                self._record(DISCOVERY, compare_facts(self.inspector, gpu, reading), gpu.address)
                self._record(SENSORS, self._sensor_verdicts(gpu), gpu.address)
            elif reading:
                if reading.problem:
                    message = f"{tool} cannot read it: {reading.problem}"
                else:
                    message = f"{tool} can read it, and gpuyard cannot use it"
                self._record(DISCOVERY, [(Outcome.FAILED, message)], gpu.address)
            elif gpu.responsive and not self._reason_to_skip(gpu):
                outcome = Outcome.FAILED if self.inspector.reads_same_interface else Outcome.WARNING
                self._record(
                    DISCOVERY, [(outcome, f"gpuyard lists this GPU, and {tool} does not")], gpu.address
                )

    def _comparable_gpus(self) -> list[Gpu]:
        readable = {address for address, reading in self._tool_rounds[-1].items() if not reading.problem}
        # A GPU with a UUID has been read, even if the host lacks something that its containers would need.
        return [gpu for gpu in self.gpus if (gpu.responsive or gpu.uuid) and gpu.address in readable]

    def _sensor_verdicts(self, gpu: Gpu) -> list[Verdict]:
        return compare_sensors(
            self.inspector, self._our_readings(gpu.address), self._tool_readings(gpu.address)
        )

    def _our_readings(self, address: str) -> list[Measurements]:
        return [readings.get(address, {}) for readings in self._our_rounds]

    def _tool_readings(self, address: str) -> list[Measurements]:
        return [readings[address].values for readings in self._tool_rounds if address in readings]

    async def _test_containers(self) -> None:
        devices: list[Gpu] = []
        for gpu in self.gpus:
            if not self._reason_to_skip(gpu):
                devices += variants.existing_devices(gpu)
        if not devices:
            for check in (VALIDATOR, CDI):
                self._record(check, [(Outcome.SKIPPED, "there is no device that a pod could be given")])
            return
        try:
            edits = self._container_edits(devices)
        except GpuyardError as error:
            self._record(CDI, [(Outcome.FAILED, str(error))])
            return
        # One process can use several whole GPUs, but only a single partition.
        tested = [device for device in devices if not device.partition] or devices[:1]
        self._current_check = VALIDATOR
        try:
            self.findings += await containers.run_validator(
                self._host, self.inspector, tested, self._container_edits(tested), self._scratch
            )
        except GpuyardError as error:
            self._record(VALIDATOR, [_verdict_of_error(error)])
        # This comes last, because the driver creates some of its device nodes only when CUDA first starts.
        self._record(CDI, containers.check_files(self.inspector, edits))

    def _container_edits(self, devices: Sequence[Gpu]) -> list[ContainerEdits]:
        return [
            self._backend.shared_edits(),
            *(self._backend.device_edits(device, admin=False) for device in devices),
        ]

    def _record(self, check: str, verdicts: Iterable[Verdict], address: str | None = None) -> None:
        self.findings += [
            Finding(self.vendor, check, address, outcome, message) for outcome, message in verdicts
        ]


def _verdict_of_error(error: GpuyardError) -> Verdict:
    return Outcome.SKIPPED if isinstance(error, StageSkipped) else Outcome.FAILED, str(error)
