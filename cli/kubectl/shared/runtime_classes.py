"""Says whether a pod that names a RuntimeClass starts on a node, now and once the GPU Operator has gone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.labels import MANAGED_BY
from gpuyard.cli.kubectl.shared.cluster import if_allowed
from gpuyard.cli.kubectl.shared.other_stacks import list_stack_daemon_sets
from gpuyard.kube.client import Client
from gpuyard.kube.conditions import is_condition_true
from gpuyard.kube.kinds import GPU_OPERATOR_POLICY, NODE, RUNTIME_CLASS
from gpuyard.kube.objects import DaemonSet, Node, PodSpec, RuntimeClass
from gpuyard.kube.pods import extended_resources
from gpuyard.kube.runtime_handlers import STANDARD_HANDLERS, has_standard_handler, reported_handlers
from gpuyard.kube.scheduling import selects_node
from gpuyard.kube.versions import parse_version
from gpuyard.vendors.maintenance_lookup import toolkit_provider
from gpuyard.vendors.registry import vendor_profile
from gpuyard.vendors.runtime_class_handler import NodeRuntime, default_handler
from gpuyard.vendors.stack_components import Role

_CONTAINERD_WITH_CDI_ON = (2,)


class Verdict(NamedTuple):
    starts: bool
    explanation: str


@dataclass(frozen=True)
class RuntimeClasses:
    """What decides the fate of such pods. No method does I/O."""

    spec: PolicySpec
    """gpuyard's policy, or the default one before the install."""
    classes: Mapping[str, RuntimeClass]
    nodes: Sequence[Node]
    """All nodes, because one handler is chosen for the whole cluster."""
    has_operator: bool = False
    operator_toolkits: Sequence[DaemonSet] = ()
    """The operator's DaemonSets whose pods take the toolkit's handlers out of the runtime when they stop."""

    def after_move(self, name: str, node: Node) -> Verdict:
        """Judge a new pod once the node is gpuyard's, while any operator and its toolkit still run."""
        if name in self.classes:
            return self._as_stored(name, node)
        if self.has_operator:
            return Verdict(False, "no such RuntimeClass exists, and gpuyard creates none beside the operator")
        return self._as_created(name, node)

    def after_removal(self, name: str, node: Node) -> Verdict:
        """Judge a new pod once the operator has been uninstalled too."""
        stored = self.classes.get(name)
        if not stored or is_operators(stored):
            return self._as_created(name, node)
        if self.loses_handler(name, node):
            return Verdict(False, f"its handler {stored['handler']} goes with the operator's toolkit")
        return self._as_stored(name, node)

    def loses_handler(self, name: str, node: Node) -> bool:
        """Return whether the class's present handler leaves the node with the operator.

        A running pod keeps the handler that it started with, so its containers cannot restart after that.
        """
        stored = self.classes.get(name)
        if not stored or not self.runs_operators_toolkit(node):
            return False
        if stored["handler"] in toolkit_provider().handlers:
            return self.loses_toolkit(node)
        return is_operators(stored)

    def loses_toolkit(self, node: Node) -> bool:
        """Return whether the node has the operator's toolkit, and gets none from gpuyard in its place."""
        settings = self.spec.runtime
        gets_ours = settings.configure and settings.toolkit_image and self._is_configured(node)
        return self.runs_operators_toolkit(node) and not gets_ours

    def loses_cdi(self, node: Node) -> bool:
        """Return whether CDI may go off with the operator's toolkit, so that no new pod gets a GPU."""
        runtime = node.get("status", {}).get("nodeInfo", {}).get("containerRuntimeVersion", "")
        return (
            runtime.startswith("containerd:")
            and parse_version(runtime) < _CONTAINERD_WITH_CDI_ON
            and self.runs_operators_toolkit(node)
            and not ("containerd" in self.spec.runtime.configure and self._is_configured(node))
        )

    def runs_operators_toolkit(self, node: Node) -> bool:
        name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
        return any(
            selects_node(item["spec"]["template"]["spec"], name, labels) for item in self.operator_toolkits
        )

    def _as_stored(self, name: str, node: Node) -> Verdict:
        stored = self.classes[name]
        handler = stored["handler"]
        selector = stored.get("scheduling", {}).get("nodeSelector", {})
        if not selector.items() <= node["metadata"].get("labels", {}).items():
            return Verdict(False, "its node selector leaves the node out")
        reported = reported_handlers(node)
        is_known = reported or (is_ours(stored) and handler in STANDARD_HANDLERS)
        if is_known and not has_standard_handler(reported, handler):
            return Verdict(False, f"the node's container runtime lacks its handler {handler}")
        return Verdict(True, f"the class stays, with the handler {handler}")

    def _as_created(self, name: str, node: Node) -> Verdict:
        toolkit = toolkit_provider()
        settings = self.spec.runtime
        if settings.configure and settings.toolkit_image and name in toolkit.handlers:
            if not self._is_configured(node):
                return Verdict(False, "runtime.nodeSelector leaves the node out")
            return Verdict(True, "gpuyard creates the class, and installs the toolkit")
        if name not in settings.runtime_classes or toolkit.vendor not in self.spec.vendors:
            return Verdict(False, "gpuyard creates this class only if runtime.runtimeClasses lists it")
        handler = self._default_handler
        goes = handler not in STANDARD_HANDLERS and self.runs_operators_toolkit(node)
        if goes or not has_standard_handler(reported_handlers(node), handler):
            return Verdict(
                False, f"gpuyard creates the class with the handler {handler}, which the node will lack"
            )
        return Verdict(True, f"gpuyard creates the class, with the handler {handler}")

    def _is_configured(self, node: Node) -> bool:
        return self.spec.runtime.node_selector.items() <= node["metadata"].get("labels", {}).items()

    @cached_property
    def _default_handler(self) -> str:
        return default_handler(
            NodeRuntime(
                node["metadata"].get("labels", {}), is_condition_true(node, "Ready"), reported_handlers(node)
            )
            for node in self.nodes
        )


async def read_runtime_classes(
    client: Client, spec: PolicySpec, all_nodes: Sequence[Node] | None = None
) -> RuntimeClasses:
    if all_nodes is None:
        all_nodes = await client.list_or_none(NODE.path()) or ()
    classes = await client.list_or_none(RUNTIME_CLASS.path()) or ()
    stack = await list_stack_daemon_sets(client)
    toolkits = [found.item for found in stack if found.recognized.role is Role.TOOLKIT]
    # gpuyard's roles may not read the operator's policy, whose variables can hold credentials.
    policies = await if_allowed(client.list_or_none(GPU_OPERATOR_POLICY.path()))
    return RuntimeClasses(
        spec,
        {item["metadata"]["name"]: item for item in classes},
        all_nodes,
        has_operator=bool(policies or toolkits) or any(map(is_operators, classes)),
        operator_toolkits=toolkits,
    )


def is_ours(runtime_class: RuntimeClass) -> bool:
    return MANAGED_BY.items() <= runtime_class["metadata"].get("labels", {}).items()


def is_operators(runtime_class: RuntimeClass) -> bool:
    """Return whether Kubernetes deletes the class together with the operator's ClusterPolicy."""
    return any(
        (owner["apiVersion"], owner["kind"]) == (GPU_OPERATOR_POLICY.api_version, GPU_OPERATOR_POLICY.name)
        for owner in runtime_class["metadata"].get("ownerReferences", ())
    )


def needs_toolkit(pod: PodSpec) -> bool:
    """Return whether a container asks for GPUs only through the toolkit's variable, and so gets none by CDI.

    An image can set the variable too, which the pod's spec does not show.
    """
    toolkit = toolkit_provider()
    upstream = vendor_profile(toolkit.vendor).upstream
    for container in (*pod.get("initContainers", ()), *pod.get("containers", ())):
        requests = extended_resources({"containers": [container]})
        if container.get("resources", {}).get("claims") or any(
            count and upstream.is_gpu_resource(name) for name, count in requests.items()
        ):
            continue
        for variable in container.get("env", ()):
            if variable["name"] == toolkit.devices_variable and (
                "valueFrom" in variable or variable.get("value", "") not in toolkit.no_devices
            ):
                return True
    return False
