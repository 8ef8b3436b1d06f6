"""Follows a small collection that every agent sees whole, such as the cordons."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import Generic, TypeVar

from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kube.kinds import Kind
from gpuyard.kube.watch import Watch

T = TypeVar("T")


class Follower(Generic[T]):
    def __init__(
        self,
        name: str,
        client: Client,
        kind: Kind,
        read: Callable[[Json], T],
        show: Callable[[Sequence[T]], None],
    ) -> None:
        self._client = client
        self._path = kind.path()
        self._read = read
        self._show = show
        self._watch = Watch(client, self._path, {})
        self._known: Sequence[T] | None = None
        self.loop = ControlLoop(name, self._follow, 0, longest_wait=self._watch.longest_wait + client.timeout)

    async def close(self) -> None:
        await self._watch.close()

    async def _follow(self) -> None:
        known, self._known = self._known, None
        try:
            changed = await self._watch.advance()
            # A status changes often, and every agent in the fleet would list again.
            same = self._watch.changed and self._read(self._watch.changed) in (known or ())
            if known is None or (changed and not same):
                self._show(known := tuple(map(self._read, await self._client.list_or_none(self._path) or ())))
            self._known = known
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self._show(())  # There is no CRD.
            self._watch.forget()
            self.loop.requeue_after(self._client.timeout)
