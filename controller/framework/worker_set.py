"""Chores that come and go with what they are for."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Generic, Protocol, TypeVar


class Worker(Protocol):
    def run(self) -> Coroutine[None, None, None]: ...


K = TypeVar("K")
M = TypeVar("M", bound=Worker)


class WorkerSet(Generic[K, M]):
    """One member runs for each name, and is replaced when the terms that it was made with change."""

    def __init__(self, make: Callable[[str, K], M]) -> None:
        self.workers: dict[str, M] = {}
        self._make = make
        self._running: dict[str, tuple[K, asyncio.Task[None]]] = {}

    def sync(self, group: asyncio.TaskGroup, wanted: Mapping[str, K]) -> None:
        for name, (terms, task) in list(self._running.items()):
            if wanted.get(name) != terms or task.done():
                task.cancel()
                del self._running[name], self.workers[name]
        for name in wanted.keys() - self._running.keys():
            self.workers[name] = member = self._make(name, wanted[name])
            self._running[name] = wanted[name], group.create_task(member.run())
