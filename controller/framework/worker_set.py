"""Runs one background task for each of a changing set of things, such as nodes or exporters."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Generic, Protocol, TypeVar


class Worker(Protocol):
    def run(self) -> Coroutine[None, None, None]: ...


SettingsT = TypeVar("SettingsT")
WorkerT = TypeVar("WorkerT", bound=Worker)


class WorkerSet(Generic[SettingsT, WorkerT]):
    """One worker runs for each name. It is replaced when the settings that it was made with change."""

    def __init__(self, make_worker: Callable[[str, SettingsT], WorkerT]) -> None:
        self.workers: dict[str, WorkerT] = {}
        self._make_worker = make_worker
        self._running: dict[str, tuple[SettingsT, asyncio.Task[None]]] = {}

    def sync(self, group: asyncio.TaskGroup, wanted: Mapping[str, SettingsT]) -> None:
        """Stop the workers that are no longer `wanted`, and start the missing ones in `group`."""
        for name, (settings, task) in list(self._running.items()):
            if wanted.get(name) != settings or task.done():
                task.cancel()
                del self._running[name]
                del self.workers[name]
        for name in wanted.keys() - self._running.keys():
            worker = self._make_worker(name, wanted[name])
            self.workers[name] = worker
            self._running[name] = wanted[name], group.create_task(worker.run())
