"""Follows the cluster's GPUCordons. Every agent sees them all, so a card arrives on a node cordoned."""

from http import HTTPStatus

from gpuyard.api.cordon.names import Cordon
from gpuyard.daemon.chore import Chore
from gpuyard.kube.client import Client
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import CORDON
from gpuyard.kube.watch import Watch
from gpuyard.kubeletplugin.state import Node


class Cordons:
    def __init__(self, node: Node, client: Client) -> None:
        self._node = node
        self._client = client
        self._watch = Watch(client, CORDON.path(), {})
        self._current = False
        self.chore = Chore("cordons", self._follow, 0, waits=self._watch.longest_wait + client.timeout)

    async def close(self) -> None:
        await self._watch.close()

    async def _follow(self) -> None:
        try:
            if await self._watch.advance() and self._is_news():
                self._current = False
            if not self._current:
                items = await self._client.items(CORDON.path()) or ()
                self._node.update(cordons=tuple(map(Cordon.of, items)))
                self._current = True
        except ApiError as error:
            self._current = False
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._node.update(cordons=())  # There is no CRD.
            self._watch.forget()
            self.chore.rest(self._client.timeout)

    def _is_news(self) -> bool:
        """A drain changes its status often, and every agent in the fleet would list again."""
        changed = self._watch.changed
        return not (changed and Cordon.of(changed) in (self._node.state.cordons or ()))
