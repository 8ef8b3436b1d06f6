"""Reads the cluster. What grows with the fleet comes from the indexes.

The policy and our own objects are listed afresh, so that no write is repeated because a watch lags.
"""

import asyncio
from functools import partial
from typing import Any, NamedTuple

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.json_types import Json
from gpuyard.api.labels import MANAGED_BY
from gpuyard.controller.cache import managed_kinds, physicalgpu, views
from gpuyard.controller.cache.index import Index
from gpuyard.controller.cache.taint_rules import TaintRules
from gpuyard.controller.cache.views import AgentPod, CrdView, NodeView, SliceView
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.config import AGENT_NAME, Installation
from gpuyard.controller.framework.apply import is_ours
from gpuyard.controller.gpuclass.reconciler import GpuClassReconciler
from gpuyard.controller.kueue.config import KueueConfig
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.taint_rules import TaintRuleListing

# The least pause between two passes that each look at the whole fleet. Every pod in it may wake them.
_PAUSE_SECONDS, _SECONDS_A_NODE = 0.05, 0.0004


class ClusterCache:
    def __init__(self, client: Client, installation: Installation, reconcile: ControlLoop) -> None:
        changed = partial(self.nudge, reconcile)
        rolled = partial(changed, leisure=5)  # A rollout changes pods for minutes on end.
        self._client = client
        self._installation = installation
        here, ours = f"metadata.namespace={installation.namespace}", label_selector(MANAGED_BY)
        kueue = "metadata.namespace={},metadata.name={}".format(*installation.kueue_config.split("/"))
        self.crds = Index(kinds.CRD, CrdView.from_object, changed)
        self.nodes = Index(kinds.NODE, NodeView.from_object, changed)
        self.slices = Index(kinds.RESOURCE_SLICE, SliceView.from_object, changed)
        names = AGENT_NAME, views.DRIVER_POD_NAME, views.RUNTIME_POD_NAME
        pods = f"app.kubernetes.io/name in ({','.join(names)})"  # A kind has one watch.
        self.agent_pods = Index(kinds.POD, AgentPod.from_object, rolled, labels=pods, fields=here)
        self.driver_pods = Index(kinds.POD, views.DriverPod.from_object, labels=pods, fields=here)
        self.runtime_pods = Index(kinds.POD, views.RuntimePod.from_object, rolled, labels=pods, fields=here)
        self.drivers = Index(kinds.GPU_DRIVER, _itself)
        self.firmware = Index(kinds.GPU_FIRMWARE_UPDATE, _itself)
        self.recovery = Index(kinds.GPU_RECOVERY_PLAN, _itself)
        self.kmm_modules = Index(kinds.KMM_MODULE, _itself, changed, fields=here)
        self._kueue = Index(kinds.CONFIG_MAP, KueueConfig.of, changed, fields=kueue)
        self._classes = Index(kinds.DEVICE_CLASS, _class_summary, changed)
        self.physical_gpus = Index(kinds.PHYSICAL_GPU, physicalgpu.PhysicalGpuView.from_object)
        self.claims = Index(kinds.RESOURCE_CLAIM, physicalgpu.ClaimView.from_object)
        self.cordons = Index(kinds.GPU_CORDON, _itself)
        self.layouts = Index(kinds.GPU_PARTITION_LAYOUT, _itself)
        self._gpu_classes = Index(kinds.GPU_CLASS, _itself, changed)
        self.daemon_sets = Index(kinds.DAEMON_SET, views.version, rolled, fields=here)
        self.essential: list[Index[Any]] = [self.crds, self.nodes, self.agent_pods, self._kueue]
        """No pass runs until these have been listed."""
        others = (
            kinds.CLUSTER_POLICY,
            kinds.RUNTIME_CLASS,
            kinds.NAMESPACE,
            kinds.NODE_FEATURE_RULE,
            kinds.RESOURCE_FLAVOR,
            kinds.CLUSTER_QUEUE,
        )
        self.indexes: list[Index[Any]] = [
            *(
                *self.essential,
                self.slices,
                self._classes,
                self.physical_gpus,
                self.claims,
                self.cordons,
                self.layouts,
                self._gpu_classes,
                self.daemon_sets,
            ),
            *(self.driver_pods, self.runtime_pods, self.drivers, self.firmware, self.recovery),
            self.kmm_modules,
            *(Index(kind, views.intent, changed) for kind in others),
            Index(kinds.RESOURCE_CLAIM_TEMPLATE, views.intent, changed, fields=here),
            Index(kinds.SERVICE, views.intent, changed, fields=here),
            Index(kinds.SERVICE_MONITOR, views.intent, changed, fields=here),
            Index(kinds.PROMETHEUS_RULE, views.intent, changed, fields=here),
            Index(kinds.LOCAL_QUEUE, views.intent, changed, labels=ours),
        ]
        self.taint_rules = TaintRules(client, changed)
        self._probed: tuple[int, bool] | None = None
        self._defined = self.crds.add_index(lambda definition: [definition.name])
        self.gpus_by_node = self.physical_gpus.add_index(lambda slot: [slot.node])
        self.nodes_by_name = self.nodes.add_index(lambda node: [node.name])
        self.claimed_gpus = self.claims.add_index(lambda claim: claim.gpus)
        # Slots and claims change with every pod, so only these parts of them wake a pass.
        self.roster = GpuClassReconciler(client, self._gpu_classes, self.physical_gpus, changed)
        self._notices = self.physical_gpus.add_index(lambda slot: slot.notices, lambda _: changed())
        self.physical_gpus.add_index(lambda slot: [_phase(slot)], lambda _: changed())
        self._mps = self.claims.add_index(lambda claim: claim.mps, lambda _: changed())
        for index in (self.physical_gpus, self.claims):
            index.when_listed = changed

    def nudge(self, chore: ControlLoop, leisure: float = 1) -> None:
        """With more `leisure` for a chore that nobody waits for."""
        chore.trigger_debounced(leisure * (_PAUSE_SECONDS + self.nodes.size * _SECONDS_A_NODE))

    def node(self, name: str) -> NodeView | None:
        return next(iter(self.nodes_by_name.get(name, {}).values()), None)

    def knows(self, index: Index[Any]) -> bool:
        """Whether it has been listed, or has no CRD to be listed from."""
        return bool(index.sync_count or self.lacks(index.kind))

    def lacks(self, kind: Kind) -> bool:
        """Whether its CRD is known to be absent."""
        return bool(self.crds.sync_count) and f"{kind.plural}.{kind.group}" not in self._defined

    async def snapshot(self, spec: PolicySpec, namespace: Json) -> Snapshot:
        listed = dict(
            zip(
                managed_kinds.MANAGED_KINDS,
                await asyncio.gather(*map(self._made, managed_kinds.MANAGED_KINDS)),
                strict=True,
            )
        )
        made = {kind: items for kind, items in listed.items() if isinstance(items, list)}
        has_dra = listed[kinds.DEVICE_CLASS] is not None
        taint_rules = await self.taint_rules.read() if has_dra else TaintRuleListing()
        notices: dict[str, dict[str, str]] = {}
        for reason, node, message in sorted(self._notices):
            notices.setdefault(reason, {})[node] = message
        return Snapshot(
            gpu_classes=() if self.lacks(kinds.GPU_CLASS) else self.roster.resolved(),
            mps_claims=frozenset(self._mps) if self.claims.sync_count else None,
            notices=notices if self.physical_gpus.sync_count else None,
            physical_gpus=self.physical_gpus.values() if self.knows(self.physical_gpus) else None,
            foreign_classes={c.name: c.resource for c in self._classes.values() if not c.ours},
            spec=spec,
            installation=self._installation,
            managed=made,
            unreadable={kind: error for kind, error in listed.items() if isinstance(error, str)},
            slices=await self._current_slices() if has_dra else (),
            taint_rules=taint_rules,
            extended_resources=has_dra and await self._keeps_extended_resources(made),
            nodes={node.name: node for node in self.nodes.values()},
            agents=self.agent_pods.values(),
            runtime_pods=self.runtime_pods.values(),
            crds={definition.name: definition for definition in self.crds.values()},
            namespace_labels=namespace["metadata"].get("labels", {}),
            references=await references.read(self._client, self._installation.namespace, spec),
            kueue_config=next(iter(self._kueue.values()), None),
        )

    async def _made(self, kind: Kind) -> list[Json] | str | None:
        """An error is returned: Kueue's webhook being down must not hold up the agent."""
        if kind in managed_kinds.OPTIONAL_KINDS and self.lacks(kind):
            return None
        path = kind.path(self._installation.namespace if kind in managed_kinds.NAMESPACED_KINDS else None)
        try:
            items = await self._client.list_or_none(path, {"labelSelector": label_selector(MANAGED_BY)})
        except ApiError as error:
            return str(error)
        return None if items is None else [item for item in items if is_ours(item)]

    async def _current_slices(self) -> list[SliceView]:
        """kopf does not notice a built-in API that is turned on after it has started."""
        return self.slices.values() if self.slices.sync_count else await list_slices(self._client)

    async def _keeps_extended_resources(self, made: dict[Kind, list[Json]]) -> bool:
        """With its gate off, the server drops the field in silence. Its restart shows as a new listing."""
        if any("extendedResourceName" in item["spec"] for item in made.get(kinds.DEVICE_CLASS, ())):
            return True
        if not self._probed or self._probed[0] != self._classes.sync_count:
            listings, spec = self._classes.sync_count, {"extendedResourceName": "gpuyard.dev/probe"}
            body = kinds.DEVICE_CLASS.manifest("probe.gpuyard.dev", None, spec)
            try:
                kept = await self._client.create(kinds.DEVICE_CLASS.path(), body, dry_run=True)
            except ApiError as error:
                if error.retryable:
                    raise
                kept = body  # An admission policy refused the probe, and the real classes will tell.
            self._probed = listings, "extendedResourceName" in kept["spec"]
        return self._probed[1]


async def list_slices(client: Client) -> list[SliceView]:
    return [
        summary
        for item in await client.list_or_none(kinds.RESOURCE_SLICE.path()) or ()
        if (summary := SliceView.from_object(item))
    ]


class _ClassSummary(NamedTuple):
    name: str
    ours: bool
    resource: str | None
    intent: object


def _class_summary(body: Json) -> _ClassSummary:
    resource = body.get("spec", {}).get("extendedResourceName")
    return _ClassSummary(body["metadata"]["name"], is_ours(body), resource, views.intent(body))


def _phase(slot: physicalgpu.PhysicalGpuView) -> tuple[object, ...]:
    """The policy's `Ready` condition quotes these while no GPU is usable."""
    return slot.item["status"].get("phase"), slot.item["status"].get("message"), slot.faults


def _itself(body: Json) -> Json:
    return body
