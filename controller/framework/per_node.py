"""The base class of a reconciler that handles each node by itself."""

import asyncio
from abc import abstractmethod
from collections.abc import Iterable, Iterator

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.reconciler import Reconciler
from gpuyard.kube.errors import ApiError

_CONCURRENT_NODES = 8


class PerNodeReconciler(Reconciler):
    """Reconciles only the nodes that are queued, so that one change in a large fleet costs little.

    A node is queued when one of its PhysicalGPUs changes, and every node is when the policy does. Nothing
    is done while there is no policy.
    """

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context, name, resync_seconds=context.settings.resync_interval)
        self._queued: set[str] = set()
        self.cache.physical_gpus.on_view(lambda gpu: self.enqueue([gpu.node]))
        self.cache.policy.on_change(self._enqueue_all)
        self.watch(self.cache.physical_gpus, self.cache.policy)

    @abstractmethod
    async def reconcile_node(self, name: str, spec: PolicySpec) -> None:
        """An ApiError queues the node again, and does not hold up the other nodes."""

    def enqueue(self, nodes: Iterable[str]) -> None:
        """Include these nodes in the next reconcile. This does not trigger it."""
        if self.cache.policy.spec:
            self._queued.update(nodes)

    async def run(self) -> None:
        self._enqueue_all()
        await super().run()

    async def reconcile(self) -> None:
        names = iter(sorted(self._queued))
        self._queued = set()
        spec = self.cache.policy.spec
        if spec is None:
            return
        failures: list[str] = []
        await asyncio.gather(*(self._work_through(names, spec, failures) for _ in range(_CONCURRENT_NODES)))
        if len(failures) > 1:
            raise GpuyardError(f"{min(failures)}; and {len(failures) - 1} more nodes")
        if failures:
            raise GpuyardError(failures[0])

    async def _work_through(self, names: Iterator[str], spec: PolicySpec, failures: list[str]) -> None:
        for name in names:
            try:
                await self.reconcile_node(name, spec)
            except ApiError as error:
                self.enqueue([name])
                failures.append(f"{name}: {error}")
            self.loop.report_progress()

    def _enqueue_all(self) -> None:
        self.enqueue(node.name for node in self.cache.nodes.values())
        self.enqueue(self.cache.gpus_by_node)
