"""One life of the controller: its real reconcilers for records, remediation and maintenance, on the model.

All of its memory is in this object, so dropping the object is a kill.
"""

import math
from functools import partial
from types import SimpleNamespace

from gpuyard.controller.cache.physicalgpu import PhysicalGpuView
from gpuyard.controller.cache.policy import ActivePolicy
from gpuyard.controller.cache.views import NodeView
from gpuyard.controller.consumers import NodeConsumers
from gpuyard.controller.framework.status import StatusWriter
from gpuyard.controller.gpuhealthrecord.reconciler import GpuHealthRecordReconciler
from gpuyard.controller.gpuremediation.reconciler import GpuRemediationReconciler
from gpuyard.controller.history.reconciler import HistoryReconciler
from gpuyard.controller.maintenance.reconciler import MaintenanceReconciler
from gpuyard.kube import kinds
from gpuyard.kube.consumers import GpuConsumer
from gpuyard.kube.pods import namespaced_name
from gpuyard.kube.store import Store
from tests.controller.fleet_model.api import Client
from tests.controller.fleet_model.clock import HOUR, MINUTE, TICK
from tests.controller.maintenance.fake_cluster import FakeContext

# The real loops poll every second and resync every 30 s, which over a month would take hours to run.
_POLL_SECONDS = MINUTE
_RESYNC_SECONDS = 12 * HOUR


class VirtualLoop:
    """Stands in for a reconciler's ControlLoop, and only notes when the reconciler is due."""

    def __init__(self, clock):
        self._clock = clock
        self.due = clock.now

    def trigger_debounced(self, _):
        self.due = min(self.due, self._clock.now + TICK)

    def trigger_after(self, seconds):
        if seconds < HOUR:
            self.due = min(self.due, self._clock.now + max(math.ceil(seconds), _POLL_SECONDS))

    requeue_after = trigger_after

    def report_progress(self):
        pass


class ViewMemo:
    """Keeps the view of each stored object, so that a new controller need not parse every GPU again."""

    def __init__(self):
        self._views = {}

    def view(self, make_view, body):
        key = make_view, body["metadata"]["name"]
        known = self._views.get(key)
        if not known or known[0] is not body:
            known = self._views[key] = body, make_view(body)
        return known[1]


class Controller:
    def __init__(self, fleet, memo, dies):
        self._fleet = fleet
        self._watches = []
        context = FakeContext(Client(fleet.api, fleet, dies))
        context.cache = self._cache(context.cache, memo)
        context.status = StatusWriter(context.client, context.cache)
        context.consumers = SimpleNamespace(on_node=self._consumers)
        context.database = None
        context.instances[HistoryReconciler] = SimpleNamespace(cluster_id="model", queries=SimpleNamespace())

        records = context.get(GpuHealthRecordReconciler)
        records._workloads._database = SimpleNamespace(database=None, call=self._ask_history)
        remediation = context.get(GpuRemediationReconciler)
        self.maintenance = context.get(MaintenanceReconciler)
        self.maintenance._sources = [remediation]  # The month has no driver or runtime to roll out.
        # These two took `time.time` when they were imported, before the test replaced it.
        self.maintenance._machine._clock = remediation._actions._clock = lambda: fleet.clock.now
        self._reconcilers = [records, remediation, self.maintenance]
        for reconciler in self._reconcilers:
            reconciler.loop = VirtualLoop(fleet.clock)
        self._list_policy()

    @property
    def due(self):
        return min(reconciler.loop.due for reconciler in self._reconcilers)

    async def step(self, rng):
        """Run each reconciler that is due. They are independent loops, so their order is random."""
        now = self._fleet.clock.now
        for reconciler in rng.sample(self._reconcilers, len(self._reconcilers)):
            if reconciler.loop.due <= now:
                reconciler.loop.due = now + _RESYNC_SECONDS
                await reconciler.reconcile()

    def stop_watching(self):
        for plural, watcher in self._watches:
            self._fleet.api.watchers[plural].remove(watcher)

    def _cache(self, cache, memo):
        stores = {}

        def objects(kind):
            if kind not in stores:
                stores[kind] = self._watch(kind, lambda body: body)
            return stores[kind]

        cache.watch, cache.objects, cache.serves = self._watch, objects, lambda _: True
        cache.nodes = self._watch(kinds.NODE, partial(memo.view, NodeView.from_object))
        cache.physical_gpus = self._watch(kinds.PHYSICAL_GPU, partial(memo.view, PhysicalGpuView.from_object))
        cache.gpus_by_node = cache.physical_gpus.add_index(lambda view: [view.node])
        policies = objects(kinds.CLUSTER_POLICY)
        cache.policy = ActivePolicy(policies, lambda: True)
        self._list_policy = partial(self._list, kinds.CLUSTER_POLICY, policies)
        return cache

    def _watch(self, kind, make_view):
        store = Store(make_view)
        self._list(kind, store)

        def watcher(body, deleted):
            store.apply_event(body, deleted=deleted)

        self._fleet.api.watchers[kind.plural].append(watcher)
        self._watches.append((kind.plural, watcher))
        return store

    def _list(self, kind, store):
        store.begin_listing()
        store.add_page(self._fleet.api.objects[kind.plural].values())
        store.finish_listing(0)

    async def _consumers(self, node, views, **_):
        addresses = {view.gpu.address for view in views}
        pods = [s.pod for s in self._fleet.nodes[node].slots if s.pod and s.address in addresses]
        return NodeConsumers([GpuConsumer(namespaced_name(pod), node, pod=pod) for pod in pods], None)

    async def _ask_history(self, _query, _database, _cluster, node, address, second):
        return self._fleet.workloads_at(node, address, second)
