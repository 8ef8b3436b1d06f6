"""Keeps the history: follows every journal, and closes and prunes what is over."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from gpuyard.api import journal
from gpuyard.api.errors import GpuyardError
from gpuyard.api.policy.inventory import Inventory
from gpuyard.controller.inventory.crew import Crew
from gpuyard.controller.inventory.journals import Address, RemoteJournal, addresses
from gpuyard.controller.inventory.store import Store
from gpuyard.controller.observer import Observer
from gpuyard.daemon.chore import Chore
from gpuyard.inventory.history.database import Database
from gpuyard.inventory.history.page import parse
from gpuyard.inventory.history.scribe import Cursor, Scribe
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import NAMESPACE

_UPKEEP_SECONDS = 60
_STORE_SECONDS = 120
_LARGE_PAGES = 8


class Follower:
    def __init__(self, node: str, remote: RemoteJournal, chronicle: "Chronicle") -> None:
        self.chore = Chore(f"journal of {node}", self._pull, 0)
        self.run = self.chore.run
        self.heard = time.monotonic()
        self._node, self.remote, self._chronicle = node, remote, chronicle
        self._cursor: Cursor | None = None

    async def _pull(self) -> None:
        chronicle, began = self._chronicle, time.monotonic()
        known, self._cursor = self._cursor, None
        asked = known or await chronicle.store.call(chronicle.scribe.cursor, self._node)
        # Until it has answered, the node counts as silent, so the first request does not wait for news.
        wait = journal.MAX_WAIT_SECONDS if known else 0
        async with self.remote.read(*asked, wait, chronicle.large_pages) as body:
            self._cursor, fresh = await chronicle.store.call(self._ingest, asked, body)
        self.heard = time.monotonic()
        if fresh:
            chronicle.queued()
        if not known:
            chronicle.upkeep.wake_in(1)
        elif self._cursor == asked and self.heard - began < 1:  # An agent that is stopping does not wait.
            self.chore.rest(0.5)

    def _ingest(self, asked: Cursor, body: bytes) -> tuple[Cursor, bool]:
        return self._chronicle.scribe.ingest(self._node, asked, parse(body), time.time())


class Chronicle:
    def __init__(
        self,
        client: Client,
        observer: Observer,
        database: Database,
        namespace: str,
        queued: Callable[[], None],
    ) -> None:
        self.store = Store(database)
        self.large_pages = asyncio.Semaphore(_LARGE_PAGES)
        """A new store reads every journal from its start, and they must not all be in memory at once."""
        self.queued = queued
        self.scribe = Scribe(database, "", "")
        """Its cluster is empty until the store has been reached."""
        self.roster = Chore("journals", self._muster, None, waits=client.timeout)
        self.upkeep = Chore("history", self._keep_up, _UPKEEP_SECONDS, waits=_STORE_SECONDS)
        self._upkeep_store = Store(database)
        self._client = client
        self._observer = observer
        self._namespace = namespace
        self._settings: Inventory | None = None
        self._known: set[str] = set()
        self._crew = Crew(self._follower)

        def moved(_: object) -> None:
            observer.nudge(self.roster, leisure=2)

        self._ports = observer.slots.grouped(lambda slot: [(slot.node, slot.host_port)], moved)
        observer.nodes.grouped(lambda node: [(node.name, node.address)], moved)
        observer.agents.grouped(lambda pod: [pod] if pod.address else [], moved)

    def follow(self, settings: Inventory | None) -> None:
        if settings != self._settings:
            self._settings = settings
            self.upkeep.wake()

    def agents(self) -> dict[str, RemoteJournal]:
        return {name: follower.remote for name, follower in self._crew.members.items()}

    def silent(self) -> dict[str, str]:
        """The nodes that are up and have an agent, and whose journal has not been read for long. With why."""
        return {
            name: follower.chore.problem
            for name, follower in self._crew.members.items()
            if follower.chore.problem and time.monotonic() - follower.heard > journal.SILENCE_SECONDS
            if (node := self._observer.node(name)) and node.ready
        }

    async def run(self) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        async with (
            aiohttp.ClientSession(connector=connector, auto_decompress=False) as self._session,
            asyncio.TaskGroup() as self._group,
        ):
            self._group.create_task(self.upkeep.run())
            await self.roster.run()

    def _follower(self, node: str, address: Address) -> Follower:
        remote = RemoteJournal(self._client, self._session, self._namespace, node, address)
        return Follower(node, remote, self)

    async def _muster(self) -> None:
        observer = self._observer
        nodes = {node.name: node for node in observer.nodes.values()}
        if self._known - nodes.keys():
            self.upkeep.wake()
        # A node whose last GPU has gone still has that to tell.
        self._known = (self._known | observer.slots_by_node.keys()) & nodes.keys()
        found = addresses(nodes, self._ports, observer.agents.values())
        following = self._known & found.keys() if self._settings and self.scribe.cluster else ()
        self._crew.match(self._group, {name: found[name] for name in following})

    async def _keep_up(self) -> None:
        try:
            if (settings := self._settings) and self._observer.nodes.listings:
                await self._tend(settings)
        finally:
            self.roster.wake()

    async def _tend(self, settings: Inventory) -> None:
        call, cluster = self._upkeep_store.call, self.scribe.cluster or await self._cluster_id()
        exporters = tuple(exporter.name for exporter in settings.exporters)
        scribe = Scribe(self.store.database, cluster, settings.cluster_name or cluster, exporters)
        if scribe != self.scribe:
            await call(scribe.enrol)
            self.scribe = scribe
        recorded = await call(scribe.nodes)
        nodes = {node.name for node in self._observer.nodes.values()}
        self._known |= recorded & nodes
        for name in recorded - nodes:
            await call(scribe.retire, name, time.time())
            self.upkeep.progress()
        await call(scribe.repeat, settings.repeat_hours * 3600, time.time())
        self.queued()
        if await call(scribe.prune, time.time() - settings.retention_days * 86400):
            self.upkeep.wake_in(1)

    async def _cluster_id(self) -> str:
        for namespace in (
            await self._client.items(NAMESPACE.path(), {"fieldSelector": "metadata.name=kube-system"}) or ()
        ):
            return str(namespace["metadata"]["uid"])
        raise GpuyardError("the cluster has no namespace kube-system to be known by")
