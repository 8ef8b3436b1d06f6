"""The parts of a validation's result that follow from the PhysicalGPUs, and need no pod."""

from collections.abc import Iterator, Sequence

from gpuyard.api.clusterpolicy.validation import Validation
from gpuyard.controller.maintenance.gpu_readiness import is_expected_to_work, unready_reason
from gpuyard.controller.maintenance.snapshot import FleetSnapshot
from gpuyard.domain.digest import digest
from gpuyard.domain.validation_stages import (
    DRIVER_STAGE,
    INJECTION_STAGE,
    MAX_MESSAGE,
    StageResult,
    ValidationStage,
)
from gpuyard.vendors.registry import vendor_profiles


def hardware_digest(snapshot: FleetSnapshot, node: str) -> str:
    """Return a digest that changes when the node should be validated again. A fault alone is no reason."""
    views = sorted(snapshot.gpus(node), key=lambda view: view.name)
    gpus = [(view.gpu.address, view.gpu.uuid, view.gpu.driver_version) for view in views if view.gpu]
    unready = [view.name for view in views if is_expected_to_work(view) and unready_reason(view)]
    return digest(snapshot.nodes[node].boot_id, gpus, unready)


def driver_stages(snapshot: FleetSnapshot, node: str) -> Iterator[ValidationStage]:
    """Judge the stage `driver` of each vendor that the node has, from what its agent reports."""
    for vendor in vendor_profiles():
        views = snapshot.vendor_gpus(node, vendor)
        if not views:
            continue
        expected = [
            (view.gpu, unready_reason(view)) for view in views if view.gpu and is_expected_to_work(view)
        ]
        problems = [f"{gpu.address}: {problem}" for gpu, problem in expected if problem]
        if problems:
            yield ValidationStage(vendor, DRIVER_STAGE, StageResult.FAILED, "; ".join(problems)[:MAX_MESSAGE])
        elif expected:
            first_gpu, _ = expected[0]
            message = f"{first_gpu.driver_version} serves {len(expected)} of {len(views)} GPUs"
            yield ValidationStage(vendor, DRIVER_STAGE, StageResult.PASSED, message)
        else:
            message = "each GPU is out of service, passed through or not managed by gpuyard"
            yield ValidationStage(vendor, DRIVER_STAGE, StageResult.SKIPPED, message)


def all_stages(
    settings: Validation,
    drivers: Sequence[ValidationStage],
    reported: Sequence[ValidationStage],
    skip_reason: str,
) -> list[ValidationStage]:
    """Return every stage of each vendor. Those that the pod has not reported are skipped."""
    known = {(stage.vendor, stage.name): stage for stage in (*reported, *drivers)}
    stages = []
    for driver in drivers:
        vendor = driver.vendor
        reason = skip_reason if driver.result is StageResult.PASSED else f"{DRIVER_STAGE} {driver.result}"
        built_in = vendor_profiles()[vendor].upstream.validation_stages
        custom = [stage.name for stage in settings.stages if stage.vendor in (None, vendor)]
        for name in (DRIVER_STAGE, INJECTION_STAGE, *built_in, *custom):
            skipped = ValidationStage(vendor, name, StageResult.SKIPPED, reason[:MAX_MESSAGE])
            stages.append(known.get((vendor, name), skipped))
    return stages
