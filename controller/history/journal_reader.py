"""Copies one agent's journal into the history database, as it grows."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuyard.controller.agent_client import LARGE_PAGE_BYTES, AgentClient
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.controller.history.clock import HistoryClock
from gpuyard.domain import journal
from gpuyard.inventory.history import journal_page
from gpuyard.inventory.history.journal_page import JournalPage
from gpuyard.inventory.history.writer import Cursor, HistoryWriter
from gpuyard.kube.control_loop import ControlLoop

_MAX_LARGE_PAGES = 8
_MIN_POLL_SECONDS = 1
_STOPPING_AGENT_PAUSE_SECONDS = 0.5


@dataclass
class IngestTarget:
    """What the readers of all nodes share."""

    database: AsyncDatabase
    writer: HistoryWriter
    """It is replaced when the policy changes. Its cluster is empty until the database has been reached."""
    clock: HistoryClock
    on_exports_queued: Callable[[], None]
    on_catching_up: Callable[[], None]
    """It is called for each page that a reader gets while it is behind."""
    large_pages: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MAX_LARGE_PAGES))
    """A new database reads every journal from its start, and they must not all be in memory at once."""
    failing_readers: set["JournalReader"] = field(default_factory=set)
    """The readers whose last read failed, or that have yet to finish their first."""


class JournalReader:
    def __init__(self, node: str, agent: AgentClient, target: IngestTarget) -> None:
        self.node = node
        self.agent = agent
        self.loop = ControlLoop(f"journal of {node}", self._step, 0)
        self.last_read = time.monotonic()
        self.caught_up = False
        """Whether the last page reached the end of the journal."""
        self._target = target
        self._cursor: Cursor | None = None
        self._agent_has_checked_clock = False

    async def run(self) -> None:
        self._target.failing_readers.add(self)
        try:
            await self.loop.run()
        finally:
            self._target.failing_readers.discard(self)

    async def _step(self) -> None:
        try:
            await self._read_page()
        except Exception:
            self._target.failing_readers.add(self)
            raise
        self._target.failing_readers.discard(self)

    async def _read_page(self) -> None:
        target = self._target
        began = time.monotonic()
        # After any failure, the cursor is read from the database again.
        known_cursor = self._cursor
        self._cursor = None
        cursor = known_cursor or await target.database.call(target.writer.cursor, self.node)
        was_following = known_cursor is not None and self.caught_up
        # Until it has answered, the node counts as silent, so the first request does not wait for news.
        wait = journal.MAX_WAIT_SECONDS if was_following else 0
        # An agent that has just booted takes the time that it is told, so it gets the history's. The others
        # get this machine's, by which they judge a jump of their own clock.
        clock = time.time if known_cursor and self._agent_has_checked_clock else target.clock.now
        async with self.agent.read_journal(*cursor, wait, target.large_pages, clock) as body:
            # A large page may have waited for its turn, and then tells a time that has passed.
            received = time.monotonic() if len(body) <= LARGE_PAGE_BYTES else None
            page, self._cursor, has_queued_exports = await target.database.call(
                self._store_page, cursor, body, target.clock.now()
            )
        self.last_read = time.monotonic()
        self.caught_up = page.is_last and self._cursor == (page.id, page.cursor)
        self._agent_has_checked_clock = page.now is not None
        if received and page.now:
            target.clock.record_node_time(self.node, page.now + self.last_read - received)
        if has_queued_exports:
            target.on_exports_queued()
        if not was_following:
            target.on_catching_up()
        elif self._cursor == cursor and self.last_read - began < _MIN_POLL_SECONDS:
            # An agent that is stopping answers at once, and we must not spin.
            self.loop.requeue_after(_STOPPING_AGENT_PAUSE_SECONDS)

    def _store_page(self, cursor: Cursor, body: bytes, now: float) -> tuple[JournalPage, Cursor, bool]:
        page = journal_page.parse(body)
        next_cursor, has_queued_exports = self._target.writer.ingest(self.node, cursor, page, now)
        return page, next_cursor, has_queued_exports
