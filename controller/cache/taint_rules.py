"""Reads the DeviceTaintRules for each pass, and starts a pass when they change.

kopf does not watch them, because the version that is served changes when the cluster is upgraded.
"""

from collections.abc import Callable
from http import HTTPStatus

from gpuyard.kube import taint_rules
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.watch import Watch, watch_seconds

# Only a pass that finds the rules served has anything for this chore to do, and that wakes it.
_IDLE_SECONDS = 3600


class TaintRules:
    def __init__(self, client: Client, changed: Callable[[], None]) -> None:
        longest_step = watch_seconds(client.timeout) + 2 * client.timeout
        self.loop = ControlLoop("device taint rules", self._follow, 0, longest_wait=longest_step)
        self._client = client
        self._changed = changed
        self._served: Kind | None = None
        self._watched: Kind | None = None
        self._watch: Watch | None = None

    async def read(self) -> taint_rules.TaintRuleListing:
        listing = await taint_rules.list_taint_rules(self._client, self._served)
        self._served = None if listing.forbidden else listing.kind
        if self._served != self._watched:
            self.loop.trigger()
        return listing

    async def _follow(self) -> None:
        if self._watched != self._served:
            if self._watch:
                await self._watch.close()
            self._watched = self._served
            self._watch = Watch(self._client, self._served.path(), {}) if self._served else None
        if not self._watch:
            self.loop.requeue_after(_IDLE_SECONDS)
            return
        try:
            if await self._watch.advance():
                self._changed()
        except ApiError as error:
            if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                self._changed()  # The pass finds out which version there is now.
            raise
