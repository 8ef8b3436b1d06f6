"""Plans which driver each node should run, and whether it needs an upgrade to get there.

The controller acts on these plans and `kubectl gpu upgrade plan` prints them, so the two cannot disagree.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, Self

from pydantic import ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.gpudriver.names import OWNER_PREFIX
from gpuyard.api.maintenance import DRIVER_LABEL, HANDED_OVER
from gpuyard.domain.digest import digest
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.unreadable import unreadable_reason

# The kernel module does not load unless it finds a GPU.
_ALL_PASSED_THROUGH = "all of the node's GPUs are bound to vfio-pci, and the driver needs one to load"


class DriverConventions(Protocol):
    """What the planner has to know of the vendor whose driver a GPUDriver installs."""

    vendor: str
    kernel_module: str
    """The name of the kernel driver that the GPUs are bound to once the driver is loaded."""
    deploy_label: str
    """A node gets no driver if it has this label with a value other than `true` or `gpuyard`."""
    skip_upgrade_label: str
    """A node is not upgraded while this label is `true`."""
    restart_annotation: str
    """Setting this to `true` on a node asks for a restart of its driver, even if that is current."""

    def image(self, spec: DriverSpec, os: str | None, kernel: str | None) -> str:
        """Return the image for a node. Raise GpuyardError if the spec cannot work on its OS or kernel."""


@dataclass(frozen=True)
class DriverConfigs:
    """The contents of the ConfigMaps that a GPUDriver names, by file name."""

    repositories: Mapping[str, str] = field(default_factory=dict)
    certificates: Mapping[str, str] = field(default_factory=dict)
    module_parameters: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DriverPool:
    """A GPUDriver, together with the ConfigMaps that it names."""

    name: str
    created: str
    spec: DriverSpec
    configs: DriverConfigs = field(default_factory=DriverConfigs)
    bad_reference: str | None = None
    """Why a ConfigMap cannot be used. The revision is then unknown, and the nodes stay as they are."""
    unreadable: str | None = None
    """Why the spec cannot be parsed. `spec` then has only the node selector, and the nodes stay too."""

    @classmethod
    def from_object(cls, body: Mapping[str, Any]) -> Self:
        name = body["metadata"]["name"]
        created = body["metadata"]["creationTimestamp"]
        try:
            return cls(name, created, DriverSpec.model_validate(body["spec"]))
        except ValidationError as error:  # Only another release's CRD admits such an object.
            selector = body["spec"].get("nodeSelector", {})
            spec = DriverSpec.model_construct(repository="", version="", node_selector=selector)
            return cls(name, created, spec, unreadable=unreadable_reason(error, "spec"))

    @property
    def owner(self) -> str:
        return f"{OWNER_PREFIX}{self.name}"

    @cached_property
    def revision(self) -> str:
        """A digest of only what matters to a loaded driver, which a mirror or a CA does not."""
        spec = self.spec
        image = spec.repository, spec.image, spec.version, spec.use_precompiled
        variables = sorted((variable.name, variable.value) for variable in spec.env)
        parts: list[object] = [image, spec.kernel_module_type, spec.rdma.enabled, variables]
        # Running pods carry this digest. A setting that the first release lacked may count only when it is
        # used, or an upgrade of gpuyard would reinstall every driver.
        if spec.rdma.uses_host_ofed:
            parts.append("useHostMofed")
        if self.configs.module_parameters:
            parts.append(self.configs.module_parameters)
        return digest(*parts)


@dataclass(frozen=True)
class DriverNode:
    """What the planner reads of a node."""

    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    gpus: Sequence[Gpu]
    """The vendor's GPUs that are on the PCI bus. There is at least one."""
    has_complete_inventory: bool
    """Whether the agent has finished writing the node's PhysicalGPUs."""
    os: str | None
    """The ID and the version from os-release, such as `ubuntu 24.04`."""
    kernel: str | None
    pod_revision: str | None
    """The revision that the node's driver pod runs. It is None without a pod, or if that is terminating."""

    @property
    def is_passed_through(self) -> bool:
        return all(gpu.pci.on_vfio for gpu in self.gpus)


@dataclass(frozen=True)
class NodePlan:
    """The driver that one node should run."""

    conventions: DriverConventions
    node: DriverNode
    pool: DriverPool
    group: str = ""
    """Stands for the pool, the OS and the kernel. As the node's label, it selects a DaemonSet."""
    image: str = ""
    left_alone: str | None = None
    """Why the node keeps whatever driver it has. `group` and `image` are then empty."""

    @property
    def is_loaded(self) -> bool:
        return _is_loaded(self.conventions, self.node)

    @property
    def may_have_driver(self) -> bool:
        """GPUs that are passed through hide whether the module is loaded, and need it when they return."""
        return self.is_loaded or self.node.is_passed_through

    @property
    def is_outdated(self) -> bool:
        """Whether the node needs a maintenance to get to its pool's driver."""
        if self.left_alone:
            return False
        if self.node.labels.get(DRIVER_LABEL) != self.group:
            return DRIVER_LABEL in self.node.labels and self.may_have_driver
        if self.node.pod_revision is None:
            return False
        wants_restart = self.node.annotations.get(self.conventions.restart_annotation) == "true"
        return wants_restart or self.node.pod_revision != self.pool.revision

    @property
    def upgrade_obstacle(self) -> str | None:
        """What keeps this node from an upgrade, whatever its pool's upgrade policy is."""
        if self.node.labels.get(self.conventions.skip_upgrade_label) == "true":
            return f"the node has the label {self.conventions.skip_upgrade_label}"
        return _ALL_PASSED_THROUGH if self.node.is_passed_through else None


def plan_nodes(
    conventions: DriverConventions, nodes: Iterable[DriverNode], pools: Iterable[DriverPool]
) -> dict[str, NodePlan]:
    """Return a plan for each node that is in a pool, by the node's name."""
    oldest_first = sorted(pools, key=lambda pool: (pool.created, pool.name))
    plans = {}
    for node in nodes:
        pool = _choose_pool(node, oldest_first)
        if pool and wants_driver(conventions, node.labels):
            plans[node.name] = _plan_node(conventions, node, pool)
    return plans


def wants_driver(conventions: DriverConventions, labels: Mapping[str, str]) -> bool:
    return labels.get(conventions.deploy_label, "true") in ("true", HANDED_OVER)


def pool_name(labels: Mapping[str, str]) -> str:
    """Return the name of the GPUDriver that a node's or a DaemonSet's labels refer to."""
    return labels.get(DRIVER_LABEL, "").partition(".")[0]


def _choose_pool(node: DriverNode, oldest_first: Sequence[DriverPool]) -> DriverPool | None:
    """A node that no pool selects any longer stays in its pool, because a label may only have flapped."""
    current = next((pool for pool in oldest_first if pool.name == pool_name(node.labels)), None)
    if current and current.unreadable:
        return current
    return next(
        (pool for pool in oldest_first if pool.spec.node_selector.items() <= node.labels.items()), current
    )


def _plan_node(conventions: DriverConventions, node: DriverNode, pool: DriverPool) -> NodePlan:
    reason = pool.unreadable or pool.bad_reference or _first_install_obstacle(conventions, node)
    if reason:
        return NodePlan(conventions, node, pool, left_alone=reason)
    try:
        image = conventions.image(pool.spec, node.os, node.kernel)
    except GpuyardError as error:
        return NodePlan(conventions, node, pool, left_alone=str(error))
    group = f"{pool.name}.{digest(node.os, node.kernel if pool.spec.use_precompiled else None)}"
    return NodePlan(conventions, node, pool, group, image)


def _first_install_obstacle(conventions: DriverConventions, node: DriverNode) -> str | None:
    if DRIVER_LABEL in node.labels:
        return None
    if _is_loaded(conventions, node) or any(gpu.host_driver for gpu in node.gpus):
        return "its host already has a driver"
    if not node.has_complete_inventory:
        return "the node's agent has not reported all of its GPUs yet"
    return _ALL_PASSED_THROUGH if node.is_passed_through else None


def _is_loaded(conventions: DriverConventions, node: DriverNode) -> bool:
    return any(gpu.pci.driver == conventions.kernel_module for gpu in node.gpus)
