"""Runs a journal reader for each node that has, or once had, a GPU."""

import asyncio
import time
from collections.abc import Callable, Iterable

from gpuyard.controller.agent_client import AgentClient
from gpuyard.controller.framework.context import Context
from gpuyard.controller.framework.worker_set import WorkerSet
from gpuyard.controller.history.journal_reader import IngestTarget, JournalReader
from gpuyard.domain import journal
from gpuyard.kube.control_loop import STARTING, ControlLoop

# Each check looks at every node, and a rollout moves agents for minutes on end.
_DEBOUNCE_SECONDS = 0.1
_DEBOUNCE_SECONDS_PER_NODE = 0.0008


class JournalIngester:
    def __init__(self, context: Context, target: IngestTarget, on_node_deleted: Callable[[], None]) -> None:
        self.loop = ControlLoop("journals", self._sync_readers, None)
        self.deleted_nodes: dict[str, float] = {}
        """The GPU nodes that have been deleted, each with the time when it was first seen."""
        self._cache = context.cache
        self._agents = context.agents
        self._target = target
        self._on_node_deleted = on_node_deleted
        self._gpu_nodes: dict[str, float] = {}
        """The nodes that have or had a GPU, each with the time when it was first seen."""
        self._readers = WorkerSet(self._make_reader)
        # These indexes are used only to hear when an agent's address may have changed.
        self._cache.physical_gpus.add_index(lambda gpu: [(gpu.node, gpu.host_port)], self._on_address_change)
        self._cache.nodes.add_index(lambda node: [(node.name, node.address)], self._on_address_change)
        self._cache.agent_pods.add_index(lambda pod: [pod] if pod.address else [], self._on_address_change)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                await self.loop.run()
        finally:
            self._readers.sync(self._group, {})

    def add_gpu_nodes(self, names: Iterable[str]) -> None:
        """A node whose last GPU has gone still has that to report, so it stays known until it is deleted."""
        now = self._target.clock.now()
        for name in names:
            if self._cache.nodes.get(name):
                self._gpu_nodes.setdefault(name, now)

    def agents(self) -> dict[str, AgentClient]:
        return {node: reader.agent for node, reader in self._readers.workers.items()}

    def silent_nodes(self) -> dict[str, str]:
        """Return the ready nodes whose agent's journal has long been unreadable, each with the error.

        This is asked after every reconcile of any reconciler, so it must not look at the healthy nodes.
        """
        silent = {}
        for reader in self._target.failing_readers:
            if reader.loop.problem and time.monotonic() - reader.last_read > journal.SILENCE_SECONDS:
                node = self._cache.nodes.get(reader.node)
                if node and node.ready:
                    silent[reader.node] = reader.loop.problem
        return silent

    def nodes_behind(self) -> tuple[set[str], set[str]]:
        """Return the nodes whose journals are still being read, and those whose journals cannot be."""
        catching_up = set()
        unread = set()
        for name in self._gpu_nodes.keys() | self._cache.gpus_by_node.keys():
            reader = self._readers.workers.get(name)
            if self._cache.nodes.get(name) is None or (
                reader and reader.caught_up and not reader.loop.problem
            ):
                continue
            # A node that is not known yet is about to get its reader.
            is_reading = reader.loop.problem in (None, STARTING) if reader else name not in self._gpu_nodes
            if is_reading:
                catching_up.add(name)
            else:
                unread.add(name)
        return catching_up, unread

    def _on_address_change(self, _: object) -> None:
        self.loop.trigger_debounced(_DEBOUNCE_SECONDS + self._cache.nodes.size * _DEBOUNCE_SECONDS_PER_NODE)

    def _make_reader(self, node: str, agent: AgentClient) -> JournalReader:
        return JournalReader(node, agent, self._target)

    async def _sync_readers(self) -> None:
        for name in list(self._gpu_nodes):
            if self._cache.nodes.get(name) is None:
                self.deleted_nodes[name] = self._gpu_nodes.pop(name)
                self._on_node_deleted()
        self.add_gpu_nodes(self._cache.gpus_by_node)
        wanted = {}
        if self._cache.policy.spec and self._target.writer.cluster:
            for name in self._gpu_nodes:
                agent = self._agents.get(name)
                if agent:
                    wanted[name] = agent
        self._readers.sync(self._group, wanted)
        self._target.clock.retain_nodes(wanted)
