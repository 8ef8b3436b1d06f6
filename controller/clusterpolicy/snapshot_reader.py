"""Takes the snapshot that the policy's components see, mostly from the cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpuyard.allocator.kueue.config import KueueConfig
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.cache.managed_kinds import MANAGED_KINDS
from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.snapshot import Snapshot
from gpuyard.controller.framework.apply import is_ours, managed_objects
from gpuyard.controller.framework.context import Context
from gpuyard.controller.gpuclass.extended_resource_gate import ExtendedResourceGate
from gpuyard.controller.gpuclass.resolver import GpuClassResolver
from gpuyard.controller.maintenance.runtime_rollout import RuntimeRollouts
from gpuyard.controller.otherstacks.watcher import OtherStacks
from gpuyard.kube import kinds
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import KubeObject

# A rollout changes pods for minutes on end, and nothing waits for each of those changes.
_ROLLOUT_DEBOUNCE = 5


class SnapshotReader:
    def __init__(self, context: Context, trigger: Callable[..., None]) -> None:
        """`trigger` is called, with an optional debounce factor, when a new snapshot could differ."""
        self._context = context
        self._cache = cache = context.cache
        self._gpu_classes = context.get(GpuClassResolver)
        self._extended_resources = context.get(ExtendedResourceGate)
        self._runtime_rollouts = context.get(RuntimeRollouts)
        self._other_stacks = context.get(OtherStacks)
        namespace, name = context.installation.kueue_config.split("/")
        self._kueue_config = cache.watch(
            kinds.CONFIG_MAP, KueueConfig.of, namespace=namespace, fields=f"metadata.name={name}"
        )
        self._operator_policies = cache.watch(kinds.GPU_OPERATOR_POLICY, lambda item: item["metadata"]["uid"])
        self._operator_policies.on_change(trigger)
        self._operator_policies.on_sync(trigger)
        self._required = (
            cache.crds,
            cache.nodes,
            cache.slices,
            cache.taint_rules,
            cache.objects(kinds.NAMESPACE),
            self._kueue_config,
            self._other_stacks,
        )
        for source in (*self._required, cache.objects(kinds.KMM_MODULE), self._gpu_classes):
            source.on_change(trigger)
        # A LocalQueue can be created only once its namespace exists.
        cache.watch(kinds.NAMESPACE, lambda namespace: namespace["metadata"]["uid"]).on_change(trigger)
        for kind in MANAGED_KINDS:
            cache.on_spec_change(kind, trigger)
        for rolling in (cache.agent_pods, cache.runtime_pods, cache.objects(kinds.DAEMON_SET)):
            rolling.on_change(partial(trigger, _ROLLOUT_DEBOUNCE))
        self._runtime_rollouts.on_delay_change(trigger)

        # PhysicalGPUs and claims change with every pod, so only these parts of them cause a trigger.
        self._notices = cache.physical_gpus.add_index(lambda gpu: gpu.notices, lambda _: trigger())
        cache.physical_gpus.add_index(lambda gpu: [_reported_state(gpu)], lambda _: trigger())
        self._mps_claims = cache.claims.add_index(lambda claim: claim.mps, lambda _: trigger())
        cache.physical_gpus.on_sync(trigger)
        cache.claims.on_sync(trigger)

    @property
    def has_synced(self) -> bool:
        """A managed kind that cannot be listed counts too: Kueue being broken must not hold up the agent."""
        synced = all(source.has_synced for source in (*self._required, self._cache.agent_pods))
        return synced and all(map(self._cache.has_answer, MANAGED_KINDS))

    @property
    def namespace(self) -> KubeObject | None:
        return self._cache.objects(kinds.NAMESPACE).get(self._context.installation.namespace)

    async def read(self, spec: PolicySpec) -> Snapshot:
        cache = self._cache
        installation = self._context.installation
        # These two may wait for the API server. The rest is read afterwards, so that it is of one moment.
        referenced = await references.read(self._context.client, installation.namespace, spec)
        extended_resources = await self._extended_resources.is_on()
        namespace = self.namespace
        return Snapshot(
            spec=spec,
            installation=installation,
            managed={kind: managed_objects(cache, kind) for kind in MANAGED_KINDS if cache.serves(kind)},
            unreadable=self._list_errors(),
            nodes={node.name: node for node in cache.nodes.values()},
            slices=cache.slices.values(),
            taint_rules=cache.taint_rules.listing,
            agents=cache.agent_pods.values(),
            runtime_pods=cache.runtime_pods.values(),
            runtime_holdup=self._runtime_rollouts.delay,
            crds={crd.name: crd for crd in cache.crds.values()},
            namespace_labels=namespace["metadata"].get("labels", {}) if namespace else {},
            kueue_config=next(iter(self._kueue_config.values()), None),
            extended_resources=extended_resources,
            foreign_classes=self._foreign_classes(),
            foreign_runtime_classes=frozenset(
                item["metadata"]["name"]
                for item in cache.objects(kinds.RUNTIME_CLASS).values()
                if not is_ours(item)
            ),
            has_gpu_operator=self._has_gpu_operator(),
            operators=self._other_stacks.operators(spec.vendors),
            physical_gpus=cache.physical_gpus.values() if cache.physical_gpus.has_synced else None,
            references=referenced,
            gpu_classes=self._gpu_classes.resolved() if self._gpu_classes.has_synced else None,
            mps_claims=frozenset(self._mps_claims) if cache.claims.has_synced else None,
            notices=self._notices_by_reason() if cache.physical_gpus.has_synced else None,
        )

    def _list_errors(self) -> dict[Kind[Any], str]:
        errors = {kind: self._cache.list_error(kind) for kind in MANAGED_KINDS}
        return {kind: error for kind, error in errors.items() if error}

    def _foreign_classes(self) -> dict[str, str | None]:
        return {
            item["metadata"]["name"]: item.get("spec", {}).get("extendedResourceName")
            for item in self._cache.objects(kinds.DEVICE_CLASS).values()
            if not is_ours(item)
        }

    def _has_gpu_operator(self) -> bool | None:
        if self._cache.lacks_crd(kinds.GPU_OPERATOR_POLICY):
            return False
        # Just after the CRD has come, the store is still the empty one of a kind that is not served.
        return (
            bool(self._operator_policies.values()) if self._cache.serves(kinds.GPU_OPERATOR_POLICY) else None
        )

    def _notices_by_reason(self) -> dict[str, dict[str, str]]:
        notices: dict[str, dict[str, str]] = {}
        for reason, node, message in sorted(self._notices):
            notices.setdefault(reason, {})[node] = message
        return notices


def _reported_state(gpu: PhysicalGpuView) -> tuple[object, ...]:
    """Return what the policy's `Ready` condition quotes of a GPU while no GPU is usable."""
    return gpu.item["status"].get("phase"), gpu.item["status"].get("message"), gpu.faults
