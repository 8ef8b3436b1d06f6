"""The steps of `gpuyard selftest` for one vendor."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from gpuyard.vendors.selftest.inspector import Finding, Outcome, ToolReading, inspector_of

SCAN, DISCOVERY, SENSORS, CDI, VALIDATOR = "scan", "discovery", "sensors", "cdi", "validator"

# A load can swing between any two readings, so a sensor differs only if it does in this many rounds.
_ROUNDS = 4
# Power that follows from an energy counter needs two readings that are this far apart.
_PAUSE_SECONDS = 0.5


class VendorSelftest:
    def __init__(self, vendor: str, host: Host, scratch: Path) -> None:
        self.vendor = vendor
        self.findings: list[Finding] = []
        self.gpus: Sequence[Gpu] = ()
        self.scan_seconds: list[float] = []
        self._host = host
        self._scratch = scratch
        # An adapter measures only if it has somewhere to report to.
        self._adapter = registry.hardware_backend(vendor, host, lambda _: None)
        self.inspector = inspector_of(vendor, host, self._adapter)
        self._our_values: list[Mapping[str, Measurements]] = []
        self._tool_answers: list[Mapping[str, ToolReading]] = []
        self._step = SCAN

    async def run(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                await self._run(last_round_by=time.monotonic() + seconds / 2)
        except TimeoutError:
            if not self.findings:
                self._judge_cards()
            self._note(self._step, [(Outcome.FAILED, f"the selftest's {seconds:g} s ran out in this step")])
        finally:
            await self._adapter.close()

    @property
    def has_tested_a_gpu(self) -> bool:
        return any(not self._reason_to_skip(gpu) for gpu in self.gpus)

    def closest_values(self, address: str) -> dict[str, float]:
        """Of our readings of each measure, the one that is nearest to the tool's last."""
        theirs = (self._their_values(address) or [{}])[-1]
        closest: dict[str, float] = {}
        for values in self._values(address):
            for name, value in values.items():
                aim = theirs.get(name, value)
                closest[name] = min(value, closest.get(name, value), key=lambda ours: abs(ours - aim))
        return closest

    async def _run(self, last_round_by: float) -> None:
        await self._scan()
        no_answer = await self._ask_in_turns(last_round_by)
        if not (self.gpus or any(self._tool_answers)):
            return
        self._note(SCAN, [self._scan_verdict()])
        self._judge_cards()
        if no_answer:
            self._note(DISCOVERY, [no_answer])
        else:
            self._compare()
        await self._test_containers()

    async def _scan(self) -> None:
        self._step, began = SCAN, time.monotonic()
        self.gpus = await self._adapter.scan()
        self.scan_seconds.append(time.monotonic() - began)
        self._our_values.append({at: sample.values for at, sample in self._adapter.samples().items()})

    async def _ask_in_turns(self, last_round_by: float) -> Verdict | None:
        """Each answer of the tool gets a scan before and after it. Returns why the tool gave none."""
        for _ in range(_ROUNDS):
            self._step, next_scan = DISCOVERY, time.monotonic() + _PAUSE_SECONDS
            try:
                self._tool_answers.append(await self.inspector.query_tool())
            except GpuyardError as error:
                await self._scan()
                return Outcome.SKIPPED if isinstance(error, StageSkipped) else Outcome.FAILED, str(error)
            await asyncio.sleep(next_scan - time.monotonic())
            await self._scan()
            outcomes = {outcome for gpu in self._comparable() for outcome, _ in self._sensor_verdicts(gpu)}
            if Outcome.FAILED not in outcomes or time.monotonic() > last_round_by:
                break
        return None

    def _scan_verdict(self) -> Verdict:
        first, later, interval = (
            self.scan_seconds[0],
            min(self.scan_seconds[1:]),
            AgentConfig().check_interval_seconds,
        )
        message = f"the first scan took {first:.3f} s, and a later one {later:.3f} s"
        if later > interval:
            return Outcome.WARNING, f"{message}, which is more than the {interval:g} s between health checks"
        return Outcome.PASSED, message

    def _judge_cards(self) -> None:
        for gpu in self.gpus:
            self._note(DRIVER_STAGE, self._driver_verdicts(gpu), gpu.address)

    def _driver_verdicts(self, gpu: Gpu) -> Iterator[Verdict]:
        if reason := self._reason_to_skip(gpu):
            yield Outcome.SKIPPED, reason
        elif (gated := fabric.with_fabric_problem(gpu)).problem and not gated.responsive:
            yield Outcome.FAILED, f"{gated.problem.kind}: {gated.problem.message}"
        elif faults := current_faults(gpu, self._values(gpu.address)[-1]):
            yield from ((Outcome.FAILED, f"{fault.kind}: {fault.message}") for fault in faults)
        else:
            yield Outcome.PASSED, f"{gpu.product_name or 'it'} answers, and has no fault"

    def _reason_to_skip(self, gpu: Gpu) -> str | None:
        if gpu.pci.on_vfio:
            return "it is bound to VFIO, for a virtual machine"
        is_listed = any(gpu.address in answer for answer in self._tool_answers)
        return None if is_listed else self.inspector.inaccessible_reason(gpu, self.gpus)

    def _compare(self) -> None:
        tool, listed, comparable = self.inspector.tool, self._tool_answers[-1], self._comparable()
        for address in sorted(listed.keys() - {gpu.address for gpu in self.gpus}):
            self._note(DISCOVERY, [(Outcome.FAILED, f"{tool} lists this GPU, and gpuyard does not")], address)
        for gpu in self.gpus:
            theirs = listed.get(gpu.address)
            if theirs and gpu in comparable:
                self._note(DISCOVERY, compare_facts(self.inspector, gpu, theirs), gpu.address)
                self._note(SENSORS, self._sensor_verdicts(gpu), gpu.address)
            elif theirs:
                said = f"{tool} cannot read it: {theirs.problem}" if theirs.problem else None
                self._note(
                    DISCOVERY,
                    [(Outcome.FAILED, said or f"{tool} can read it, and gpuyard cannot use it")],
                    gpu.address,
                )
            elif gpu.responsive and not self._reason_to_skip(gpu):
                outcome = Outcome.FAILED if self.inspector.reads_same_interface else Outcome.WARNING
                self._note(
                    DISCOVERY, [(outcome, f"gpuyard lists this GPU, and {tool} does not")], gpu.address
                )

    def _comparable(self) -> list[Gpu]:
        listed = {address for address, card in self._tool_answers[-1].items() if not card.problem}
        # A card that we have read is compared even if the host lacks something that its containers need.
        return [gpu for gpu in self.gpus if (gpu.responsive or gpu.uuid) and gpu.address in listed]

    def _sensor_verdicts(self, gpu: Gpu) -> list[Verdict]:
        return compare_sensors(self.inspector, self._values(gpu.address), self._their_values(gpu.address))

    def _values(self, address: str) -> list[Measurements]:
        return [scan.get(address, {}) for scan in self._our_values]

    def _their_values(self, address: str) -> list[Measurements]:
        return [answer[address].values for answer in self._tool_answers if address in answer]

    async def _test_containers(self) -> None:
        devices = [
            d for gpu in self.gpus if not self._reason_to_skip(gpu) for d in variants.existing_devices(gpu)
        ]
        if not devices:
            for step in (VALIDATOR, CDI):
                self._note(step, [(Outcome.SKIPPED, "there is no device that a pod could be given")])
            return
        try:
            edits = self._edits(devices)
        except GpuyardError as error:
            self._note(CDI, [(Outcome.FAILED, str(error))])
            return
        # One process can use whole GPUs, or else a single partition.
        tested = [device for device in devices if not device.partition] or devices[:1]
        self._step = VALIDATOR
        try:
            self.findings += await containers.validate(
                self._host, self.inspector, tested, self._edits(tested), self._scratch
            )
        except GpuyardError as error:
            self._note(
                VALIDATOR,
                [(Outcome.SKIPPED if isinstance(error, StageSkipped) else Outcome.FAILED, str(error))],
            )
        # This comes last, since the driver makes some of its nodes only when CUDA first starts.
        self._note(CDI, containers.check_files(self.inspector, edits))

    def _edits(self, devices: Sequence[Gpu]) -> list[ContainerEdits]:
        return [self._adapter.shared_edits(), *(self._adapter.device_edits(d, admin=False) for d in devices)]

    def _note(self, check: str, verdicts: Iterable[Verdict], address: str | None = None) -> None:
        self.findings += [Finding(self.vendor, check, address, *verdict) for verdict in verdicts]
