"""Which driver each node should run, as data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from pydantic import ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.lifecycle.driver import DriverSpec
from gpuyard.api.lifecycle.names import DRIVER_LABEL, digest
from gpuyard.controller.components.daemons import ACCOUNT
from gpuyard.controller.inventory.slots import whole
from gpuyard.controller.lifecycle.work import View
from gpuyard.controller.plan import PART_LABEL
from gpuyard.controller.summaries import DRIVER_DIGEST, DRIVER_NAME, Node
from gpuyard.kube import kinds
from gpuyard.kube.client import Json
from gpuyard.vendors.nvidia.dialect import pods
from gpuyard.vendors.nvidia.readings import VENDOR

PART = {PART_LABEL: "driver"}


@dataclass(frozen=True)
class Pool:
    item: Json
    spec: DriverSpec

    @classmethod
    def of(cls, body: Json) -> "Pool | None":
        try:
            return cls(body, DriverSpec.model_validate(body["spec"]))
        except ValidationError:  # Only another release's CRD lets that in.
            return None

    @property
    def name(self) -> str:
        return str(self.item["metadata"]["name"])

    @property
    def owner(self) -> str:
        return f"driver/{self.name}"

    @cached_property
    def revision(self) -> str:
        """Of only those fields that matter to the driver."""
        spec = self.spec
        image = spec.repository, spec.image, spec.version, spec.use_precompiled
        return digest(
            image, spec.kernel_module_type, spec.rdma.enabled, sorted((e.name, e.value) for e in spec.env)
        )


@dataclass(frozen=True)
class Placement:
    pool: Pool
    group: str = ""
    """Names the pool, OS and kernel. It is the node's label, and so chooses its DaemonSet."""
    image: str = ""
    left_alone: str | None = None


def placements(view: View, pools: Sequence[Pool]) -> Iterator[tuple[str, Placement]]:
    """A node that no pool selects any longer stays in the one that it has: a label may only have flapped."""
    oldest_first = sorted(pools, key=lambda pool: (pool.item["metadata"]["creationTimestamp"], pool.name))
    for name, node in view.nodes.items():
        own = node.labels.get(DRIVER_LABEL, "")
        selecting = (pool for pool in oldest_first if pool.spec.node_selector.items() <= node.labels.items())
        pool = next(selecting, None) or next(
            (pool for pool in pools if pool.name == own.partition(".")[0]), None
        )
        if pool and view.cards(name, VENDOR) and node.labels.get(pods.DEPLOY_LABEL, "true") == "true":
            yield name, _place(view, node, pool)


def is_loaded(view: View, node: str) -> bool:
    return any(slot.gpu and slot.gpu.pci.driver == pods.MODULE for slot in view.cards(node, VENDOR))


def daemon_sets(view: View, placed: Mapping[str, Placement]) -> list[Json]:
    groups = {own.group: own for own in placed.values() if not own.left_alone}
    return [_daemon_set(view, own) for _, own in sorted(groups.items())]


def set_name(group: str) -> str:
    return f"{DRIVER_NAME}-{group.replace('.', '-')}"


def _place(view: View, node: Node, pool: Pool) -> Placement:
    cards = view.cards(node.name, VENDOR)
    if DRIVER_LABEL not in node.labels:
        if is_loaded(view, node.name) or any(slot.gpu and slot.gpu.host_driver for slot in cards):
            return Placement(pool, left_alone="its host already has a driver")
        if not whole(view.slots[node.name]):
            return Placement(pool, left_alone="its agent is still describing it")
    os, kernel = (cards[0].node_info.get(key) for key in ("os", "kernel"))
    try:
        image = pods.driver_image(pool.spec, os, kernel)
    except GpuyardError as error:
        return Placement(pool, left_alone=str(error))
    return Placement(pool, f"{pool.name}.{digest(os, kernel if pool.spec.use_precompiled else None)}", image)


def _daemon_set(view: View, placement: Placement) -> Json:
    spec, installation = placement.pool.spec, view.installation
    selector = {"app.kubernetes.io/name": DRIVER_NAME, DRIVER_LABEL: placement.group}
    labels = selector | pods.COMPONENT_LABEL | {"nvidia.com/precompiled": str(spec.use_precompiled).lower()}
    # In any namespace, so that it also keeps clear of NVIDIA's operator.
    rival = {
        "labelSelector": {"matchLabels": pods.COMPONENT_LABEL},
        "namespaceSelector": {},
        "topologyKey": "kubernetes.io/hostname",
    }
    pod = pods.driver_pod(spec, placement.image, installation.host_root) | {
        "serviceAccountName": ACCOUNT,
        "automountServiceAccountToken": False,
        "priorityClassName": installation.priority_class,
        "imagePullSecrets": [{"name": name} for name in spec.image_pull_secrets],
        "nodeSelector": {DRIVER_LABEL: placement.group},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [rival]}},
    }
    metadata = {"labels": labels, "annotations": {DRIVER_DIGEST: placement.pool.revision}}
    body = {
        "selector": {"matchLabels": selector},
        "updateStrategy": {"type": "OnDelete"},
        "template": {"metadata": metadata, "spec": pod},
    }
    return kinds.DAEMON_SET.new(set_name(placement.group), installation.namespace, body, selector | PART)
