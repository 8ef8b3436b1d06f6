"""The Module through which Kernel Module Management loads an out-of-tree Intel driver."""

from gpuyard.controller.components import placement
from gpuyard.controller.components.agent_pod import pull_secrets
from gpuyard.controller.components.daemons import ACCOUNT
from gpuyard.controller.plan import NOT_YET, Component, Plan, Verdict
from gpuyard.controller.snapshot import Snapshot
from gpuyard.kube import kinds
from gpuyard.kube.client import Json
from gpuyard.kube.kinds import is_deleted
from gpuyard.vendors.intel.models import VENDOR
from gpuyard.vendors.intel.pods import module_container
from gpuyard.vendors.intel.stack import DRIVER, PCI_LABEL

NAME = "gpuyard-gpu"


def plan(snapshot: Snapshot) -> Plan:
    """Deleting a Module unloads its driver, and it cannot gain or lose a `version` in place."""
    wanted, stored = _wanted(snapshot), _stored(snapshot)
    if wanted and not snapshot.serves(kinds.MODULE):
        return Plan(
            verdict=Verdict("False", "NotInstalled", "KMM is not installed; the Module is made once it is")
        )
    if stored and (state := status(snapshot)) in ("Removing", "Recreating"):
        if snapshot.claimed_drivers is None:
            return NOT_YET
        in_use = DRIVER in snapshot.claimed_drivers
        message = (
            "unloading the driver waits for the claims that have Intel GPUs"
            if in_use
            else "the driver is being unloaded"
        )
        return Plan(verdict=Verdict("False", state, message, expected=not in_use), frozen=in_use)
    if not wanted:
        return Plan()
    available, desired = _counts(stored)
    message = f"the module is loaded on {available} of {desired} nodes"
    return Plan(
        [wanted],
        Verdict("True", "Loaded", message) if available >= desired else Verdict("False", "Loading", message),
    )


def status(snapshot: Snapshot) -> str:
    wanted, stored = _wanted(snapshot), _stored(snapshot)
    if not wanted:
        return "Removing" if stored else "N/A"
    if stored and (is_deleted(stored) or _is_versioned(stored) != _is_versioned(wanted)):
        return "Recreating"
    return "{}/{}".format(*_counts(stored))


def _stored(snapshot: Snapshot) -> Json | None:
    return next(iter(snapshot.made.get(kinds.MODULE, ())), None)


def _wanted(snapshot: Snapshot) -> Json | None:
    if not ((module := snapshot.spec.kernel_module) and VENDOR in snapshot.spec.vendors):
        return None
    agent, secrets = placement.wanted(snapshot), pull_secrets(snapshot.spec, snapshot.installation)
    spec = {
        "selector": agent["nodeSelector"] | {PCI_LABEL: "true"},
        "tolerations": agent["tolerations"],
        "imageRepoSecret": secrets[-1] if secrets else None,
        "moduleLoader": {"serviceAccountName": ACCOUNT, "container": module_container(module)},
    }
    return kinds.MODULE.new(NAME, snapshot.installation.namespace, spec)


def _is_versioned(module: Json) -> bool:
    return bool(module["spec"]["moduleLoader"]["container"].get("version"))


def _counts(stored: Json | None) -> tuple[int, int]:
    loader = (stored or {}).get("status", {}).get("moduleLoader", {})
    return loader.get("availableNumber", 0), loader.get("desiredNumber", 0)


COMPONENT = Component("KernelModuleReady", [kinds.MODULE], plan)
