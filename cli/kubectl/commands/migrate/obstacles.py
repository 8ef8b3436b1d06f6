"""Says why a node must not be moved now. Each reason is a clause that names its cure."""

import re
from collections.abc import Iterable, Iterator, Mapping

from gpuyard.allocator.device_plugins import gpu_resources
from gpuyard.api.gpudriver.names import DriverStep
from gpuyard.api.maintenance import DRIVER_LABEL
from gpuyard.cli.kubectl.commands.migrate.cluster_facts import ADVERTISING_ROLES, ClusterFacts
from gpuyard.cli.kubectl.commands.migrate.node_facts import NodeFacts
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState, Source
from gpuyard.cli.kubectl.shared.output import join_names
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.pods import extended_resources, namespaced_name
from gpuyard.kube.scheduling import runs_kubelet_1_34
from gpuyard.vendors.maintenance_lookup import driver_provider
from gpuyard.vendors.registry import vendor_profile, vendor_profiles
from gpuyard.vendors.stack_components import Role

# A pod that uses what one of these provides does not outlive it.
_NEEDED_BY_RUNNING_PODS = (
    Role.MPS_DAEMON,
    Role.SANDBOX_DEVICE_PLUGIN,
    Role.VFIO_MANAGER,
    Role.VGPU_DEVICE_MANAGER,
)
_UNFINISHED_LAYOUT_STATES = ("pending", "rebooting")
_COMPUTE_DOMAIN_DRIVER_PREFIX = "compute-domain."


def general_obstacles(facts: NodeFacts, cluster: ClusterFacts) -> Iterator[str]:
    """The driver manager and the MIG manager end by writing back the switch labels that they first saw."""
    if not is_condition_true(facts.node, "Ready"):
        yield "the node is not ready"
    provider = driver_provider()
    state = facts.labels.get(provider.upgrade_state_label)
    at_rest = (provider.upgrade_states[step] for step in (DriverStep.WAITING, DriverStep.DONE))
    # An operator that has been removed can leave any of these labels behind.
    if state and state not in at_rest and (cluster.has_operator or DRIVER_LABEL in facts.labels):
        yield f"its driver is being upgraded ({provider.upgrade_state_label}={state}), so let that end first"
    for upstream in (profile.upstream for profile in vendor_profiles().values()):
        labels = (f"{key}={value}" for key, value in sorted(facts.labels.items()))
        paused = [label for label in labels if re.fullmatch(upstream.pause_label_pattern, label)]
        if paused and cluster.has_operator:
            yield f"the operator is changing its driver or MIG layout ({paused[0]}), so let that end first"
        key = f"{upstream.layout_label}.state"
        if facts.labels.get(key) in _UNFINISHED_LAYOUT_STATES and facts.components(Role.MIG_MANAGER):
            yield f"its MIG layout is being changed ({key}={facts.labels[key]}), so let that end first"


def takeover_obstacles(facts: NodeFacts, cluster: ClusterFacts, *, force: bool) -> Iterator[str]:
    yield from general_obstacles(facts, cluster)
    for part in facts.components(*_NEEDED_BY_RUNNING_PODS).values():
        prefixes = tuple(vendor_profile(part.vendor).upstream.node_label_prefixes)
        users = [
            namespaced_name(pod)
            for pod in facts.pods
            if any(resource.startswith(prefixes) for resource in extended_resources(pod["spec"]))
        ]
        if users:
            yield _end_first(f"these pods would lose their GPUs with the {part.role}", users)
    if facts.components(Role.DRA_DRIVER):
        users = [item.pod for item in facts.claimed if item.driver.startswith(_COMPUTE_DOMAIN_DRIVER_PREFIX)]
        if users:
            yield _end_first("the DRA driver's pod also serves the compute domains of these pods", users)
    if not force and _labels_go_with_feature_discovery(facts):
        owners = {
            f"{pod['metadata']['namespace']}/{owner['name']}"
            for pod in facts.pods
            for owner in pod["metadata"].get("ownerReferences", ())
            if owner["kind"] == "DaemonSet"
        }
        if restarted := owners & cluster.daemon_sets_selecting_on_gpu_labels():
            yield (
                "feature discovery's labels go for a moment when it stops, which can restart the pods of "
                f"the DaemonSets that select on them ({join_names(restarted)}); --force accepts that"
            )


def return_obstacles(
    facts: NodeFacts,
    cluster: ClusterFacts,
    saved: SavedState,
    restored_labels: Mapping[str, str],
    *,
    to_other_stack: bool,
    force: bool,
) -> Iterator[str]:
    """`restored_labels` are all the labels that the node would have afterwards."""
    yield from general_obstacles(facts, cluster)
    if saved.source is not Source.UNSPECIFIED and not cluster.installed(*ADVERTISING_ROLES):
        yield "the stack that served the node is no longer installed, so nothing would advertise its GPUs"
    if saved.source is Source.DRA_DRIVER:
        if unseen := facts.pods_with_our_claims() | facts.plugin_pods():
            yield _end_first("the vendor's DRA driver would give the GPUs of these pods to others", unseen)
    elif to_other_stack and facts.claim_pods():
        reason = "the vendor's device plugin would give the GPUs of these pods to others"
        yield _end_first(reason, facts.claim_pods())
    elif runs_kubelet_1_34(facts.node):
        counted_twice = [pod for pod in facts.pods if pod["status"].get("extendedResourceClaimStatus")]
        if counted_twice:
            reason = "Kubernetes 1.34 would count the GPUs of these pods twice"
            yield _end_first(reason, map(namespaced_name, counted_twice))

    gpu_pods = facts.plugin_pods() | facts.claim_pods()
    is_repartitioned = saved.partitions not in ("", facts.partitions_digest())
    if gpu_pods and is_repartitioned and cluster.would_run(facts.name, restored_labels, Role.MIG_MANAGER):
        reason = "the MIG layout has changed since the move, and the MIG manager may redo it under these pods"
        yield _end_first(reason, gpu_pods)
    # The kubelet knows a share by an ID of its own, and would take the whole GPU for free.
    before = saved.offer.resources
    offers_more = any(count > before.get(name, 0) for name, count in gpu_resources(facts.node).items())
    if to_other_stack and before and offers_more and facts.plugin_pods() and not force:
        reason = "the node offers more than before, so the vendor's plugin may not know these pods' devices"
        yield f"{_end_first(reason, facts.plugin_pods())}; --force goes back all the same"


def _labels_go_with_feature_discovery(facts: NodeFacts) -> bool:
    """It deletes its file of labels when it stops. By default it has a NodeFeature instead, which stays."""
    discovering = facts.components(Role.FEATURE_DISCOVERY)
    return any(
        variable["name"].endswith("USE_NODE_FEATURE_API") and variable.get("value") == "false"
        for pod in facts.pods
        if namespaced_name(pod) in discovering
        for container in pod["spec"]["containers"]
        for variable in container.get("env", ())
    )


def _end_first(reason: str, pods: Iterable[str]) -> str:
    return f"{reason}, so end them first: {join_names(pods)}"
