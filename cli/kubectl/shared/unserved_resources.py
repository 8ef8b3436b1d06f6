"""Finds the pods that ask for GPUs in `resources.limits` on a cluster where DRA serves no such request."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpuyard.allocator.device_classes import NEUTRAL_CLASS
from gpuyard.allocator.device_plugins import gpu_resources, vendor_of
from gpuyard.api.modes import MODE_LABEL, Mode, labelled_mode
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.feature_gates import EXTENDED_RESOURCE
from gpuyard.cli.kubectl.shared.output import counted, join_names
from gpuyard.cli.kubectl.shared.physicalgpus import PhysicalGpuRow
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import conditions_by_type
from gpuyard.kube.kinds import DEVICE_CLASS, NODE, POD
from gpuyard.kube.objects import DeviceClass, GenericObject, Node, Pod
from gpuyard.kube.pods import extended_resources, namespaced_name
from gpuyard.kube.scheduling import selects_node
from gpuyard.vendors.registry import vendor_profiles

GATE_IS_OFF = f"the feature gate {EXTENDED_RESOURCE} is off"
CURE_INTRODUCTION = "To serve such pods with the device plugin, in place of ResourceClaims, run:"

_DEFAULT_POLICY = "default"


@dataclass(frozen=True)
class UnservedResources:
    resources: Sequence[str]
    """The usual resources of the GPUs that are on nodes in `dra` mode."""
    node_count: int
    pods: Sequence[str]
    """The pods that are Pending for this reason, as far as the user may list pods."""
    cure: str
    """One shell line that moves those nodes to `dp` mode."""

    @property
    def message(self) -> str:
        resources = " or ".join(self.resources)
        cause = f"on {counted(self.node_count, 'node')} in dra mode, because {GATE_IS_OFF}"
        message = f"pods that ask for {resources} stay Pending {cause}"
        return f"{message}; Pending now: {join_names(self.pods)}" if self.pods else message


def is_gate_off(classes: Collection[DeviceClass]) -> bool:
    """The controller's classes show the gate even to a user who may not try a dry run."""
    has_ours = any(item["metadata"]["name"] == NEUTRAL_CLASS for item in classes)
    return has_ours and not any("extendedResourceName" in item.get("spec", {}) for item in classes)


def policy_in_force(policies: Iterable[GenericObject]) -> GenericObject | None:
    for policy in policies:
        if conditions_by_type(policy).get("Ready", {}).get("reason") != "Ignored":
            return policy
    return None


def dp_mode_command(policy: GenericObject | None, node_labels: Iterable[Mapping[str, str]]) -> str:
    """Return one line that moves the nodes with these labels, which are in `dra` mode, to `dp` mode."""
    # A node's own label outranks the policy, so a patch of the policy alone would leave that node as it is.
    values = {labels[MODE_LABEL] if labelled_mode(labels) else "" for labels in node_labels}
    commands = []
    for value in sorted(values):
        if value:
            commands.append(f"kubectl label nodes -l {MODE_LABEL}={value} {MODE_LABEL}={Mode.DP} --overwrite")
        else:
            name = policy["metadata"]["name"] if policy else _DEFAULT_POLICY
            patch = f'{{"spec":{{"resourceRegistration":"{Mode.DP}"}}}}'
            commands.append(f"kubectl patch gpupolicy {name} --type merge -p '{patch}'")
    return " && ".join(commands)


async def find_unserved_resources(
    client: Client, policies: Sequence[GenericObject], gpus: Sequence[PhysicalGpuRow]
) -> UnservedResources | None:
    """Return None if DRA serves extended resources, or if none of these GPUs is on a node in `dra` mode."""
    policy = policy_in_force(policies)
    classes = await if_allowed(client.list_or_none(DEVICE_CLASS.path()))
    if not (policy and classes and is_gate_off(classes)):
        return None
    labelled = await client.list_metadata(NODE.path(), {"labelSelector": MODE_LABEL})
    labels = {metadata["name"]: metadata.get("labels", {}) for metadata in labelled}
    default_mode = policy["spec"].get("resourceRegistration", Mode.DRA)
    managed = policy["spec"].get("vendors", vendor_profiles())
    under_dra = [
        gpu
        for gpu in gpus
        if gpu.vendor in managed and (labelled_mode(labels.get(gpu.node, {})) or default_mode) == Mode.DRA
    ]
    profiles = [
        profile
        for profile in vendor_profiles().values()
        if any(gpu.vendor == profile.vendor for gpu in under_dra)
    ]
    resources = [resource for profile in profiles for resource in profile.upstream.gpu_resources]
    if not resources:
        return None
    nodes = {gpu.node for gpu in under_dra}
    pods = await _pending_pods(client, {profile.vendor for profile in profiles})
    cure = dp_mode_command(policy, (labels.get(node, {}) for node in nodes))
    return UnservedResources(resources, len(nodes), pods, cure)


async def _pending_pods(client: Client, vendors: Collection[str]) -> list[str]:
    query = {"fieldSelector": "status.phase=Pending,spec.nodeName="}
    asking = []
    for pod in await if_allowed(client.list_or_none(POD.path(), query)) or ():
        limits = extended_resources(pod["spec"])
        if resources := {name for name, count in limits.items() if count and vendor_of(name) in vendors}:
            asking.append((pod, resources))
    if not asking:  # Listing a fleet's Nodes is slow.
        return []
    offers = [
        (node, offered)
        for node in await client.list_or_none(NODE.path()) or ()
        if (offered := {name for name, count in gpu_resources(node).items() if count})
    ]
    # A pod that a device plugin could serve only waits for its turn.
    return sorted(
        namespaced_name(pod)
        for pod, resources in asking
        if not any(resources <= offered and _may_use(pod, node) for node, offered in offers)
    )


def _may_use(pod: Pod, node: Node) -> bool:
    return selects_node(pod["spec"], node["metadata"]["name"], node["metadata"].get("labels", {}))
