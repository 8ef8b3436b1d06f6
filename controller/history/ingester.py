"""Keeps the history: follows every journal, and closes and prunes what is over."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from gpuyard.api.clusterpolicy.inventory import Inventory
from gpuyard.api.errors import GpuyardError
from gpuyard.controller.agent_client import LARGE_BYTES, AgentAddress, AgentClient, addresses
from gpuyard.controller.cache.cluster import ClusterCache
from gpuyard.controller.framework.worker_set import WorkerSet
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.backup.reconciler import HistoryBackupReconciler
from gpuyard.controller.history.clock import HistoryClock
from gpuyard.domain import journal
from gpuyard.inventory.history.coverage import IngestProgress
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.journal_page import JournalPage, parse
from gpuyard.inventory.history.writer import Cursor, HistoryWriter
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kube.kinds import NAMESPACE

_UPKEEP_SECONDS = 60
_STORE_SECONDS = 120
_LARGE_PAGES = 8


class JournalReader:
    def __init__(self, node: str, remote: AgentClient, chronicle: "JournalIngester") -> None:
        self.loop = ControlLoop(f"journal of {node}", self._pull, 0)
        self.run = self.loop.run
        self.heard = time.monotonic()
        self._node, self.remote, self._chronicle = node, remote, chronicle
        self._cursor: Cursor | None = None
        self._has_checked_clock = False
        self.caught_up = False
        """Whether the last page reached the end of the journal."""

    async def _pull(self) -> None:
        chronicle, began = self._chronicle, time.monotonic()
        known, self._cursor = self._cursor, None
        asked = known or await chronicle.store.call(chronicle.scribe.cursor, self._node)
        # Until it has answered, the node counts as silent, so the first request does not wait for news.
        wait = journal.MAX_WAIT_SECONDS if known and self.caught_up else 0
        # An agent that has just booted takes the time that it is told, so it gets the history's. The others
        # get this machine's, by which they judge a step of their own.
        clock = time.time if known and self._has_checked_clock else chronicle.clock.now
        async with self.remote.read_journal(*asked, wait, chronicle.large_pages, clock) as body:
            # A large page may have waited for its turn, and then tells a time that has passed.
            received = time.monotonic() if len(body) <= LARGE_BYTES else None
            page, self._cursor, fresh = await chronicle.store.call(
                self._ingest, asked, body, chronicle.clock.now()
            )
        self.heard, was_caught_up = time.monotonic(), self.caught_up
        self.caught_up = page.is_last and self._cursor == (page.id, page.cursor)
        self._has_checked_clock = page.now is not None
        if received and page.now:
            chronicle.clock.record_node_time(self._node, page.now + self.heard - received)
        if fresh:
            chronicle.queued()
        if not (known and was_caught_up):
            chronicle.upkeep.trigger_after(1)
        elif self._cursor == asked and self.heard - began < 1:  # An agent that is stopping does not wait.
            self.loop.requeue_after(0.5)

    def _ingest(self, asked: Cursor, body: bytes, now: float) -> tuple[JournalPage, Cursor, bool]:
        return (page := parse(body)), *self._chronicle.scribe.ingest(self._node, asked, page, now)


class JournalIngester:
    def __init__(
        self,
        client: Client,
        observer: ClusterCache,
        database: Database,
        namespace: str,
        queued: Callable[[], None],
        backups: HistoryBackupReconciler | None,
    ) -> None:
        self._backups = backups
        self.store = AsyncDatabase(database)
        self.clock = HistoryClock()
        self.large_pages = asyncio.Semaphore(_LARGE_PAGES)
        """A new store reads every journal from its start, and they must not all be in memory at once."""
        self.queued = queued
        self.scribe = HistoryWriter(database, "", "")
        """Its cluster is empty until the store has been reached."""
        self.roster = ControlLoop("journals", self._muster, None, longest_wait=client.timeout)
        self.upkeep = ControlLoop("history", self._keep_up, _UPKEEP_SECONDS, longest_wait=_STORE_SECONDS)
        self._upkeep_store = AsyncDatabase(database)
        self._client = client
        self._observer = observer
        self._namespace = namespace
        self._settings: Inventory | None = None
        self._known: dict[str, float] = {}
        """The nodes that have or had a GPU, and when each was first seen."""
        self._gone: dict[str, float] = {}
        self._recording_since: float | None = None
        self._crew = WorkerSet(self._follower)

        def moved(_: object) -> None:
            observer.nudge(self.roster, leisure=2)

        self._ports = observer.physical_gpus.add_index(lambda slot: [(slot.node, slot.host_port)], moved)
        observer.nodes.add_index(lambda node: [(node.name, node.address)], moved)
        observer.agent_pods.add_index(lambda pod: [pod] if pod.address else [], moved)

    def follow(self, settings: Inventory | None) -> None:
        if settings != self._settings:
            self._settings = settings
            self._recording_since = self._recording_since if settings else None
            self.upkeep.trigger()

    def agents(self) -> dict[str, AgentClient]:
        return {name: follower.remote for name, follower in self._crew.workers.items()}

    def silent(self) -> dict[str, str]:
        """The nodes that are up and have an agent, and whose journal has not been read for long. With why."""
        return {
            name: follower.loop.problem
            for name, follower in self._crew.workers.items()
            if follower.loop.problem and time.monotonic() - follower.heard > journal.SILENCE_SECONDS
            if (node := self._observer.node(name)) and node.ready
        }

    def progress(self) -> IngestProgress:
        followers, observer = self._crew.workers, self._observer
        restoring = self._backups.unread() if self._backups else ()
        if not (self._recording_since and self.scribe.cluster and observer.knows(observer.physical_gpus)):
            return IngestProgress(starting=True, restoring=restoring)
        behind = {
            name: followers.get(name)
            for name in self._known.keys() | observer.gpus_by_node.keys()
            if observer.node(name)
            if not (name in followers and followers[name].caught_up and not followers[name].loop.problem)
        }
        reading = {
            name
            for name, follower in behind.items()
            if (follower.loop.problem in (None, STARTING) if follower else name not in self._known)
        }
        return IngestProgress(
            self.scribe.cluster,
            restoring=restoring,
            catching_up=reading,
            unread=behind.keys() - reading,
            skewed=self.clock.skewed_nodes(),
        )

    async def run(self) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=connector, auto_decompress=False) as self._session,
            asyncio.TaskGroup() as self._group,
        ):
            self._group.create_task(self.upkeep.run())
            await self.roster.run()

    def _follower(self, node: str, address: AgentAddress) -> JournalReader:
        remote = AgentClient(self._client, self._session, self._namespace, node, address)
        return JournalReader(node, remote, self)

    async def _muster(self) -> None:
        observer = self._observer
        nodes = {node.name: node for node in observer.nodes.values()}
        if gone := self._known.keys() - nodes.keys():
            self._gone |= {name: self._known.pop(name) for name in gone}
            self.upkeep.trigger()
        # A node whose last GPU has gone still has that to tell.
        self._known = dict.fromkeys(observer.gpus_by_node.keys() & nodes, self.clock.now()) | self._known
        found = addresses(nodes, self._ports, observer.agent_pods.values())
        following = self._known.keys() & found.keys() if self._settings and self.scribe.cluster else ()
        self._crew.sync(self._group, {name: found[name] for name in following})
        self.clock.retain_nodes(following)

    async def _keep_up(self) -> None:
        try:
            restoring = self._backups and self._backups.restoring
            if (settings := self._settings) and self._observer.nodes.sync_count and not restoring:
                await self._tend(settings)
        finally:
            self.roster.trigger()

    async def _tend(self, settings: Inventory) -> None:
        call, cluster = self._upkeep_store.call, self.scribe.cluster or await self._cluster_id()
        exporters = tuple(exporter.name for exporter in settings.exporters)
        scribe = HistoryWriter(self.store.database, cluster, settings.cluster_name or cluster, exporters)
        now = self.clock.now()
        began = min(self._recording_since or now, now)
        await call(scribe.note_recording, began, now)
        self._recording_since = began
        if scribe != self.scribe:
            await call(scribe.register_cluster)
            self.scribe = scribe
        recorded = await call(scribe.nodes)
        nodes = {node.name for node in self._observer.nodes.values()}
        self._known = dict.fromkeys(recorded & nodes, now) | self._known
        for name, seen in list(self._gone.items()):
            await call(scribe.note_unread, name, seen, self.clock.now())
            self._gone.pop(name)
        for name in recorded - nodes:
            await call(scribe.retire_node, name, self.clock.now())
            self.upkeep.report_progress()
        await call(scribe.enqueue_due_exports, settings.repeat_hours * 3600, self.clock.now())
        self.queued()
        if await call(scribe.prune, now - settings.retention_days * 86400):
            self.upkeep.trigger_after(1)

    async def _cluster_id(self) -> str:
        for namespace in (
            await self._client.list_or_none(NAMESPACE.path(), {"fieldSelector": "metadata.name=kube-system"})
            or ()
        ):
            return str(namespace["metadata"]["uid"])
        raise GpuyardError("the cluster has no namespace kube-system to be known by")
