"""Caches the DeviceTaintRules, whose API version changes as a cluster is upgraded."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop, cancel_and_wait
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import TAINT_RULE_VERSIONS
from gpuyard.kube.objects import GenericObject
from gpuyard.kube.scheduling import tolerates
from gpuyard.kube.store import Store
from gpuyard.kube.taint_rules import TaintRule, TaintRuleListing

# An informer tells its store nothing when a request is forbidden, so its state is also checked on a timer.
_UNSETTLED_CHECK_SECONDS = 1
_CHECK_SECONDS = 30


class TaintRules:
    """Watches the newest version that the cluster serves, and keeps checking for the newer ones."""

    def __init__(self, client: Client) -> None:
        self.listing = TaintRuleListing()
        self.has_synced = False
        self.loop = ControlLoop("device taint rules", self._choose_version, _CHECK_SECONDS)
        self._handlers: list[Callable[[], None]] = []
        self._tasks: dict[Informer[GenericObject], asyncio.Task[None]] = {}
        self._stores: dict[Informer[GenericObject], Store[GenericObject, TaintRule]] = {}
        for kind in TAINT_RULE_VERSIONS:
            store = Store(_blocking_rule, self.loop.trigger)
            self._stores[Informer(f"watch of {kind.plural}", client, kind, store)] = store

    def on_change(self, handler: Callable[[], None]) -> None:
        self._handlers.append(handler)

    def recheck(self) -> None:
        """Ask again which versions are served. A restart of the API server may have changed that."""
        for informer in self._tasks:
            informer.loop.trigger()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._group:
            await self.loop.run()

    async def _choose_version(self) -> None:
        needed = []
        for informer in self._stores:
            needed.append(informer)
            if informer not in self._tasks:
                self._tasks[informer] = self._group.create_task(informer.loop.run())
            if informer.served is not False or _is_forbidden(informer):
                break
        await cancel_and_wait([self._tasks.pop(older) for older in list(self._tasks) if older not in needed])
        self._read(needed[-1])

    def _read(self, informer: Informer[GenericObject]) -> None:
        if informer.served is None or informer.error:
            self.loop.requeue_after(_UNSETTLED_CHECK_SECONDS)
        if _is_forbidden(informer):
            listing = TaintRuleListing(informer.kind, forbidden=True)
        elif informer.served:
            listing = TaintRuleListing(informer.kind, self._stores[informer].values())
        elif informer.served is False:
            listing = TaintRuleListing()
        else:
            return
        if listing != self.listing or not self.has_synced:
            self.listing = listing
            self.has_synced = True
            for handler in self._handlers:
                handler()


def _is_forbidden(informer: Informer[GenericObject]) -> bool:
    return informer.error is not None and informer.error.status == HTTPStatus.FORBIDDEN


def _blocking_rule(item: GenericObject) -> TaintRule | None:
    """Leave out a rule whose taint keeps no pod off a device."""
    rule = TaintRule.from_object(item)
    return None if tolerates((), rule.taint) else rule
