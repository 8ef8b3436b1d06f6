"""What every node's move needs to know about the cluster. It is read once for each command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from gpuyard.api.modes import Mode, labelled_mode
from gpuyard.cli.kubectl.commands.migrate.offer import is_discovered_label
from gpuyard.cli.kubectl.commands.migrate.saved_state import SavedState
from gpuyard.cli.kubectl.shared.cluster import list_required
from gpuyard.cli.kubectl.shared.other_stacks import StackDaemonSet
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import CLUSTER_POLICY, DAEMON_SET
from gpuyard.kube.objects import DaemonSet, Node
from gpuyard.kube.pods import namespaced_name
from gpuyard.kube.scheduling import required_node_terms, selects_node
from gpuyard.vendors.other_stacks import recognize_daemon_set
from gpuyard.vendors.stack_components import Role

ADVERTISING_ROLES = tuple(role for role in Role if role.advertises_gpus)


@dataclass(frozen=True)
class ClusterFacts:
    policy_mode: Mode | None
    """The mode of the nodes that have no mode label. It is None if no policy is in force."""
    stack: Sequence[StackDaemonSet]
    """The DaemonSets of the other GPU stacks."""
    other_daemon_sets: Sequence[DaemonSet] = ()

    @classmethod
    async def read(cls, client: Client) -> Self:
        stack, others = [], []
        for item in await list_required(client, DAEMON_SET):
            if recognized := recognize_daemon_set(item):
                stack.append(StackDaemonSet(recognized, item))
            else:
                others.append(item)
        return cls(await _policy_mode(client), stack, others)

    def mode_of(self, labels: Mapping[str, str]) -> Mode | None:
        return labelled_mode(labels) or self.policy_mode

    def installed(self, *roles: Role) -> list[StackDaemonSet]:
        return [daemon_set for daemon_set in self.stack if daemon_set.recognized.role in roles]

    @property
    def has_operator(self) -> bool:
        return any(daemon_set.recognized.switch_label for daemon_set in self.stack)

    def would_run(self, name: str, labels: Mapping[str, str], *roles: Role) -> bool:
        """Return whether a component with one of these roles selects a node that has these labels."""
        return any(
            selects_node(daemon_set.item["spec"]["template"]["spec"], name, labels)
            for daemon_set in self.installed(*roles)
        )

    def is_served_by_other_stack(self, node: Node) -> bool:
        metadata = node["metadata"]
        return self.would_run(metadata["name"], metadata.get("labels", {}), *ADVERTISING_ROLES)

    def default_target(self, node: Node) -> Mode:
        """Return the mode to which a node moves unless --to is given."""
        if saved := SavedState.of(node):
            return saved.target
        is_observed = self.mode_of(node["metadata"].get("labels", {})) is Mode.NONE
        if self.policy_mode is Mode.DP and (is_observed or self.is_served_by_other_stack(node)):
            return Mode.DP
        return Mode.DRA

    def daemon_sets_selecting_on_gpu_labels(self) -> set[str]:
        """Return the `namespace/name` of each DaemonSet that selects on a label of feature discovery."""
        found = set()
        for daemon_set in self.other_daemon_sets:
            spec = daemon_set["spec"]["template"]["spec"]
            keys = set(spec.get("nodeSelector", ()))
            for term in required_node_terms(spec.get("affinity", {})):
                keys.update(requirement["key"] for requirement in term.get("matchExpressions", ()))
            # The operator sets `gpu.present` itself, so that one stays.
            if any(is_discovered_label(key) and not key.endswith(".present") for key in keys):
                found.add(namespaced_name(daemon_set))
        return found


async def _policy_mode(client: Client) -> Mode | None:
    for policy in await list_required(client, CLUSTER_POLICY):
        if policy.get("status", {}).get("agents"):
            return Mode.__members__.get(policy["spec"]["resourceRegistration"].upper())
    return None
