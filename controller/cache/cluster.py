"""ClusterCache, from which every reconciler reads.

A watch lags behind our own writes. The one rule for that: whoever writes an object gives the server's answer
to `record_write`, and the store then ignores older events. So no reconcile repeats a write.
"""

import asyncio
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

from gpuyard.api.labels import MANAGED_BY
from gpuyard.api.names import DOMAIN
from gpuyard.controller.cache import views
from gpuyard.controller.cache.kopf_source import CustomResourceFeed, KopfSource
from gpuyard.controller.cache.managed_kinds import (
    MANAGED_KINDS,
    NAMESPACED_KINDS,
    OTHER_PROJECTS_KINDS,
    SELECTED_BY_LABEL,
)
from gpuyard.controller.cache.physicalgpu import ClaimView, PhysicalGpuView
from gpuyard.controller.cache.policy import ActivePolicy
from gpuyard.controller.cache.taint_rules import TaintRules
from gpuyard.controller.config import AGENT_NAME
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, label_selector
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import Kind
from gpuyard.kube.objects import KubeObject, ObjectT
from gpuyard.kube.store import Store

ViewT = TypeVar("ViewT")

# The API server starts or stops serving a kind a moment after its CRD has changed.
_CRD_LAG_SECONDS = 1


class _Selection(NamedTuple):
    kind: Kind[Any]
    namespace: str | None = None
    labels: str = ""
    fields: str = ""


class ClusterCache:
    """Numerous kinds are kept as small views, and the others as whole objects.

    A kind that the cluster does not serve has stores that are synced and empty. Ask for every store before
    `run` is called, which in practice means in a reconciler's constructor.
    """

    def __init__(self, client: Client, namespace: str, kubeconfig: str | None) -> None:
        self._client = client
        self._namespace = namespace
        self._kopf = KopfSource(client, kubeconfig)
        self._stores: dict[_Selection, list[Store[Any, Any]]] = {}
        self._sources: dict[_Selection, Informer[Any] | CustomResourceFeed] = {}
        self._objects: dict[Kind[Any], Store[Any, Any]] = {}

        self.crds = self.watch(kinds.CRD, views.CrdView.from_object)
        self.nodes = self.watch(kinds.NODE, views.NodeView.from_object)
        self.slices = self.watch(kinds.RESOURCE_SLICE, views.SliceView.from_object)
        self.claims = self.watch(kinds.RESOURCE_CLAIM, ClaimView.from_claim)
        self.physical_gpus = self.watch(kinds.PHYSICAL_GPU, PhysicalGpuView.from_object)
        pods = f"{views.NAME_LABEL} in ({AGENT_NAME},{views.DRIVER_POD_NAME},{views.RUNTIME_POD_NAME})"
        self.agent_pods = self.watch(kinds.POD, views.AgentPod.from_object, namespace=namespace, labels=pods)
        self.driver_pods = self.watch(
            kinds.POD, views.DriverPod.from_object, namespace=namespace, labels=pods
        )
        self.runtime_pods = self.watch(
            kinds.POD, views.RuntimePod.from_object, namespace=namespace, labels=pods
        )

        self.gpus_by_node = self.physical_gpus.add_index(lambda gpu: [gpu.node])
        self.claimed_gpus = self.claims.add_index(lambda claim: claim.gpus)
        """The claims that occupy a GPU or a part of it, by the whole GPU's device."""
        self.policy = ActivePolicy(
            self.objects(kinds.CLUSTER_POLICY), lambda: self.serves(kinds.CLUSTER_POLICY)
        )
        self.taint_rules = TaintRules(client)
        for kind in (*MANAGED_KINDS, kinds.NAMESPACE):
            self.objects(kind)
        self.crds.on_change(self._recheck_custom_kinds)
        # Every informer lists again after a restart of the API server, which may have turned an API on.
        self.nodes.on_sync(self._recheck_built_in_kinds)

    def watch(
        self,
        kind: Kind[ObjectT],
        make_view: Callable[[ObjectT], ViewT | None],
        *,
        namespace: str | None = None,
        labels: str = "",
        fields: str = "",
    ) -> Store[ObjectT, ViewT]:
        """Return a new store of views. Stores with equal selectors share one watch."""
        return self._add_store(_Selection(kind, namespace, labels, fields), make_view)

    def objects(self, kind: Kind[ObjectT]) -> Store[ObjectT, ObjectT]:
        """Return the store of a kind's whole objects: a custom resource of ours, or a kind that we make."""
        if kind not in self._objects:
            make_view = _if_labelled if kind in SELECTED_BY_LABEL else _whole
            self._objects[kind] = self._add_store(self._selection(kind), make_view)
        return self._objects[kind]

    def on_spec_change(self, kind: Kind[Any], handler: Callable[[], None]) -> None:
        """Call `handler` when one of `objects(kind)` comes, goes, or changes in anything but its status."""
        self._add_store(self._selection(kind), _without_status).on_change(handler)

    def gpus_of(self, node: str) -> list[PhysicalGpuView]:
        return list(self.gpus_by_node.get(node, {}).values())

    def record_write(self, kind: Kind[ObjectT], written: ObjectT) -> None:
        """Show the server's answer to our write of a Node, or of one of `objects(kind)`, at once."""
        store: Store[Any, Any] = self.nodes if kind is kinds.NODE else self._objects[kind]
        store.record_write(written)

    def record_deletion(self, kind: Kind[ObjectT], item: ObjectT) -> None:
        """Drop an object that we have deleted, unless the watch has already brought a later state of it."""
        store = self._objects[kind]
        metadata = item["metadata"]
        cached = store.get(metadata["name"], metadata.get("namespace"))
        if cached and cached["metadata"]["resourceVersion"] == metadata["resourceVersion"]:
            store.record_deletion(item)

    def serves(self, kind: Kind[Any]) -> bool:
        """Return whether the kind has been listed, and its CRD has not been removed since."""
        source = self._sources.get(self._selection(kind))
        return bool(source and source.served) and not (kind in OTHER_PROJECTS_KINDS and self.lacks_crd(kind))

    def list_error(self, kind: Kind[Any]) -> str | None:
        """Return why `objects(kind)` could never be listed. A later outage leaves the cache usable."""
        source = self._sources.get(self._selection(kind))
        return str(source.error) if source and source.error and not source.served else None

    def has_answer(self, kind: Kind[Any]) -> bool:
        """Return whether `objects(kind)` has either synced or failed to."""
        return self.objects(kind).has_synced or self.list_error(kind) is not None

    def lacks_crd(self, kind: Kind[Any]) -> bool:
        """Return whether the kind's CRD is known to be absent."""
        return self.crds.has_synced and self.crds.get(f"{kind.plural}.{kind.group}") is None

    async def run(self) -> None:
        """Keep every store current, on the leader and on a standby alike."""
        for selection, stores in self._stores.items():
            self._sources[selection] = self._make_source(selection, stores)
        async with asyncio.TaskGroup() as group:
            for source in self._sources.values():
                group.create_task(source.loop.run())
            group.create_task(self._kopf.run())
            group.create_task(self.taint_rules.run())

    async def refresh_policies(self) -> None:
        """List the ClusterPolicies again, unless the first listing is still to come."""
        source = self._sources.get(self._selection(kinds.CLUSTER_POLICY))
        if source and source.served:
            await source.loop.run_and_wait()

    def stall_problems(self, stall_timeout: float) -> list[str]:
        """Return the reasons for which `/healthz` should fail."""
        stalls = {
            source.loop.name: source.loop.stall_problem(stall_timeout) for source in self._sources.values()
        }
        problems = [f"{name}: {problem}" for name, problem in stalls.items() if problem]
        return problems + self._kopf.stall_problems(stall_timeout)

    def readiness_problems(self) -> list[str]:
        """Return the reasons for which `/readyz` should fail."""
        errors = [*self._errors(optional=False), *self._kopf.problems()]
        essential: dict[Kind[Any], Store[Any, Any]] = {
            kinds.CRD: self.crds,
            kinds.NODE: self.nodes,
            kinds.POD: self.agent_pods,
            kinds.CLUSTER_POLICY: self.objects(kinds.CLUSTER_POLICY),
        }
        starting = [f"{kind.plural}: starting" for kind, store in essential.items() if not store.has_synced]
        return [f"watch: {error}" for error in errors] + starting

    def readiness_notes(self) -> list[str]:
        """Return the failing watches of other projects' kinds, which must not hold up our own rollout."""
        return [f"watch: {error}" for error in self._errors(optional=True)]

    def _errors(self, *, optional: bool) -> list[str]:
        sources = [
            source for source in self._sources.values() if (source.kind in OTHER_PROJECTS_KINDS) == optional
        ]
        return [str(source.error) for source in sources if source.error]

    def _selection(self, kind: Kind[Any]) -> _Selection:
        return _Selection(
            kind,
            namespace=self._namespace if kind in NAMESPACED_KINDS else None,
            labels=label_selector(MANAGED_BY) if kind in SELECTED_BY_LABEL else "",
            fields=f"metadata.name={self._namespace}" if kind is kinds.NAMESPACE else "",
        )

    def _add_store(self, selection: _Selection, make_view: Callable[[Any], Any]) -> Store[Any, Any]:
        if self._sources:
            raise RuntimeError(
                f"a store of {selection.kind.plural} was asked for after the cache had started"
            )
        store = Store(make_view)
        self._stores.setdefault(selection, []).append(store)
        return store

    def _make_source(
        self, selection: _Selection, stores: list[Store[Any, Any]]
    ) -> Informer[Any] | CustomResourceFeed:
        kind = selection.kind
        # kopf spends a task and a queue on each object, which thousands of PhysicalGPUs cannot afford.
        if kind.group == DOMAIN and kind not in (kinds.PHYSICAL_GPU, kinds.GPU_HEALTH_RECORD):
            return self._kopf.add(kind, stores)
        return Informer(
            f"watch of {kind.plural}",
            self._client,
            kind,
            *stores,
            namespace=selection.namespace,
            labels=selection.labels,
            fields=selection.fields,
            parse_json=_parse_json,
        )

    def _recheck_custom_kinds(self) -> None:
        for source in self._sources.values():
            is_custom = source.kind in OTHER_PROJECTS_KINDS or source.kind.group == DOMAIN
            if is_custom and bool(source.served) == self.lacks_crd(source.kind):
                source.loop.trigger()
                source.loop.trigger_after(_CRD_LAG_SECONDS)

    def _recheck_built_in_kinds(self) -> None:
        if self.nodes.sync_count > 1:
            self.taint_rules.recheck()
            for source in self._sources.values():
                if source.served is False:
                    source.loop.trigger()


def _parse_json(body: bytes) -> Any:
    """The fast parser stops at 200 levels of nesting, which a tenant's claim may have in its parameters."""
    try:
        return from_json(body)
    except ValueError:
        try:
            return json.loads(body)
        except RecursionError:
            raise ValueError("an object is nested too deeply") from None


def _whole(item: KubeObject) -> KubeObject:
    return item


def _if_labelled(item: KubeObject) -> KubeObject | None:
    """A webhook may take our label off as we write an object, and the watch would then never report it."""
    return item if MANAGED_BY.items() <= item["metadata"].get("labels", {}).items() else None


def _without_status(item: KubeObject) -> object:
    metadata = {
        key: value
        for key, value in item["metadata"].items()
        if key not in ("resourceVersion", "managedFields")
    }
    content = {
        key: value for key, value in item.items() if key not in ("apiVersion", "kind", "metadata", "status")
    }
    return metadata, content
