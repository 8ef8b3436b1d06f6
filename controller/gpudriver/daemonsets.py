"""Which driver each node should run, as data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.json_types import Json
from gpuyard.api.labels import PART_LABEL
from gpuyard.api.maintenance import DRIVER_LABEL
from gpuyard.controller.cache.physicalgpu import complete_gpu_list
from gpuyard.controller.cache.views import (
    DRIVER_DIGEST_ANNOTATION,
    DRIVER_POD_NAME,
    DRIVER_TEMPLATE_ANNOTATION,
    DriverPod,
    NodeView,
)
from gpuyard.controller.gpudriver import configmaps
from gpuyard.controller.maintenance.rollout import FleetSnapshot
from gpuyard.controller.maintenance.unreadable import unreadable_reason
from gpuyard.controller.workloads.pods import NO_ACCESS_ACCOUNT
from gpuyard.domain.digest import digest
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.vendors.nvidia.maintenance import driver, driver_mounts
from gpuyard.vendors.nvidia.maintenance.driver_mounts import DriverConfigs
from gpuyard.vendors.nvidia.maintenance.driver_pod import driver_pod
from gpuyard.vendors.nvidia.profile.readings import VENDOR

PART = {PART_LABEL: "driver"}
PASSED_THROUGH = "all of its NVIDIA GPUs are bound to vfio-pci, and the driver needs one to load"


@dataclass(frozen=True)
class DriverPool:
    item: Json
    spec: DriverSpec
    configs: DriverConfigs = field(default_factory=DriverConfigs)
    bad_reference: str | None = None
    """Why its ConfigMaps cannot be used. Its revision is then unknown, and its nodes stay as they are."""
    unreadable: str | None = None
    """Why its spec cannot be parsed. `spec` then has only the node selector, and its nodes stay too."""

    @classmethod
    def of(cls, body: Json) -> "DriverPool":
        try:
            return cls(body, DriverSpec.model_validate(body["spec"]))
        except ValidationError as error:  # Only another release's CRD lets that in.
            selector = body["spec"].get("nodeSelector", {})
            spec = DriverSpec.model_construct(repository="", version="", node_selector=selector)
            return cls(body, spec, unreadable=unreadable_reason(error, "spec"))

    async def with_configs(self, client: Client, namespace: str) -> "DriverPool":
        if self.unreadable:
            return self
        try:
            return replace(self, configs=await configmaps.read(client, namespace, self.spec))
        except configmaps.BadReference as error:
            return replace(self, bad_reference=str(error))

    @property
    def name(self) -> str:
        return str(self.item["metadata"]["name"])

    @property
    def owner(self) -> str:
        return f"driver/{self.name}"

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
class DriverAssignment:
    pool: DriverPool
    group: str = ""
    """Names the pool, OS and kernel. It is the node's label, and so chooses its DaemonSet."""
    image: str = ""
    os_id: str = ""
    left_alone: str | None = None


def placements(view: FleetSnapshot, pools: Sequence[DriverPool]) -> Iterator[tuple[str, DriverAssignment]]:
    """A node that no pool selects any longer stays in the one that it has: a label may only have flapped."""
    oldest_first = sorted(pools, key=lambda pool: (pool.item["metadata"]["creationTimestamp"], pool.name))
    for name, node in view.nodes.items():
        present = next((pool for pool in pools if pool.name == pool_name(node.labels)), None)
        selecting = (pool for pool in oldest_first if pool.spec.node_selector.items() <= node.labels.items())
        pool = present if present and present.unreadable else next(selecting, present)
        if pool and view.vendor_gpus(name, VENDOR) and node.labels.get(driver.DEPLOY_LABEL, "true") == "true":
            yield name, _place(view, node, pool)


def pool_name(labels: Mapping[str, str]) -> str:
    """The labels may be a node's or a DaemonSet's."""
    return labels.get(DRIVER_LABEL, "").partition(".")[0]


def pods_by_node(driver_pods: Iterable[DriverPod]) -> dict[str, DriverPod]:
    """A pod that is ending counts only until its successor is there."""
    return {pod.node: pod for pod in sorted(driver_pods, key=lambda pod: not pod.terminating)}


def is_outdated(
    view: FleetSnapshot, node: NodeView, placement: DriverAssignment, pod: DriverPod | None
) -> bool:
    """Whether the node needs a maintenance to get to its pool's driver."""
    if placement.left_alone:
        return False
    if node.labels.get(DRIVER_LABEL) != placement.group:
        return DRIVER_LABEL in node.labels and may_have_driver(view, node.name)
    requested = node.annotations.get(driver.REQUESTED_ANNOTATION) == "true"
    return bool(pod and not pod.terminating and (pod.digest != placement.pool.revision or requested))


def upgrade_obstacle(view: FleetSnapshot, node: str) -> str | None:
    """What keeps this one node from an upgrade, whatever its pool's policy is."""
    if view.nodes[node].labels.get(driver.SKIP_LABEL) == "true":
        return f"it has the label {driver.SKIP_LABEL}"
    return PASSED_THROUGH if is_passed_through(view, node) else None


def may_have_driver(view: FleetSnapshot, node: str) -> bool:
    """Cards that are passed through hide whether the module is loaded, and will need it when they return."""
    return is_loaded(view, node) or is_passed_through(view, node)


def is_loaded(view: FleetSnapshot, node: str) -> bool:
    return any(slot.gpu and slot.gpu.pci.driver == driver.MODULE for slot in view.vendor_gpus(node, VENDOR))


def is_passed_through(view: FleetSnapshot, node: str) -> bool:
    """Whether VFIO has every card of the node. The module does not load unless it finds a card."""
    return all(slot.gpu and slot.gpu.pci.on_vfio for slot in view.vendor_gpus(node, VENDOR))


def daemon_sets(view: FleetSnapshot, placed: Mapping[str, DriverAssignment]) -> list[Json]:
    groups = {own.group: own for own in placed.values() if not own.left_alone}
    return [_daemon_set(view, own) for _, own in sorted(groups.items())]


def template_digest(daemon_set: Json) -> str:
    return str(daemon_set["spec"]["template"]["metadata"]["annotations"][DRIVER_TEMPLATE_ANNOTATION])


def set_name(group: str) -> str:
    return f"{DRIVER_POD_NAME}-{group.replace('.', '-')}"


def _place(view: FleetSnapshot, node: NodeView, pool: DriverPool) -> DriverAssignment:
    cards = view.vendor_gpus(node.name, VENDOR)
    if why := pool.unreadable or pool.bad_reference:
        return DriverAssignment(pool, left_alone=why)
    if DRIVER_LABEL not in node.labels:
        if is_loaded(view, node.name) or any(slot.gpu and slot.gpu.host_driver for slot in cards):
            return DriverAssignment(pool, left_alone="its host already has a driver")
        if not complete_gpu_list(view.gpus_by_node[node.name]):
            return DriverAssignment(pool, left_alone="its agent is still describing it")
        if is_passed_through(view, node.name):
            return DriverAssignment(pool, left_alone=PASSED_THROUGH)
    os, kernel = (cards[0].node_info.get(key) for key in ("os", "kernel"))
    os_id = (os or "").partition(" ")[0]
    try:
        image = driver.driver_image(pool.spec, os, kernel)
        driver_mounts.check_os(pool.spec, os_id)
    except GpuyardError as error:
        return DriverAssignment(pool, left_alone=str(error))
    group = f"{pool.name}.{digest(os, kernel if pool.spec.use_precompiled else None)}"
    return DriverAssignment(pool, group, image, os_id)


def _daemon_set(view: FleetSnapshot, placement: DriverAssignment) -> Json:
    spec, configs, installation = placement.pool.spec, placement.pool.configs, view.installation
    selector = {"app.kubernetes.io/name": DRIVER_POD_NAME, DRIVER_LABEL: placement.group}
    labels = selector | driver.COMPONENT_LABEL | {"nvidia.com/precompiled": str(spec.use_precompiled).lower()}
    # In any namespace, so that it also keeps clear of NVIDIA's operator.
    rival = {
        "labelSelector": {"matchLabels": driver.COMPONENT_LABEL},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod = driver_pod(spec, configs, placement.image, placement.os_id, installation.host_root) | {
        "serviceAccountName": NO_ACCESS_ACCOUNT,
        "automountServiceAccountToken": False,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": [{"name": name} for name in spec.image_pull_secrets],
        "nodeSelector": {DRIVER_LABEL: placement.group},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [rival]}},
    }
    annotations = driver_mounts.parameter_annotations(configs) | {
        DRIVER_DIGEST_ANNOTATION: placement.pool.revision,
        DRIVER_TEMPLATE_ANNOTATION: digest(pod, configs.repositories, configs.certificates),
    }
    metadata = {"labels": labels, "annotations": annotations}
    body = {
        "selector": {"matchLabels": selector},
        "updateStrategy": {"type": "OnDelete"},
        "template": {"metadata": metadata, "spec": pod},
    }
    return kinds.DAEMON_SET.manifest(set_name(placement.group), installation.namespace, body, selector | PART)
