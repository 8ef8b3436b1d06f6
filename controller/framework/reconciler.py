"""The base class of every reconciler."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, ClassVar, Protocol

from prometheus_client import Metric

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.kube.control_loop import STARTING, ControlLoop
from gpuyard.kube.errors import ApiError

if TYPE_CHECKING:
    from gpuyard.controller.framework.context import Context

# The least pause between two reconciles that each read the whole fleet, since any pod may trigger them.
_DEBOUNCE_SECONDS = 0.05
_DEBOUNCE_SECONDS_PER_NODE = 0.0004
_CONFLICT_RETRY_SECONDS = 0.1


class Watchable(Protocol):
    """A part of the cache: a store, or the active policy."""

    @property
    def has_synced(self) -> bool: ...

    def on_change(self, handler: Callable[[], None]) -> None: ...


class Reconciler(ABC):
    """Compares the cache with what should be, and writes the difference. It runs on the leader only.

    A subclass takes the `Context` as its only argument, calls `watch` in its constructor, implements
    `reconcile`, and is listed in `controller/registry.py`. Every other method is optional.
    """

    has_standby_metrics: ClassVar[bool] = False
    """Whether a replica that does not lead reports `metrics` too."""

    def __init__(
        self, context: "Context", name: str, *, resync_seconds: float | None = None, longest_wait: float = 0
    ) -> None:
        """`name` is the `task` label in the metrics, and names the reconciler in the probes and the log.

        With `resync_seconds`, it also reconciles that often when nothing has changed. `longest_wait` is
        how long a reconcile may wait on others before `/healthz` fails; the least is one API timeout.
        """
        self.context = context
        self.client = context.client
        self.cache = context.cache
        self.loop = ControlLoop(name, self._step, resync_seconds, max(longest_wait, context.client.timeout))
        self.reconciling = asyncio.Lock()
        self._required: list[Watchable] = []
        self._min_pause = 0.0
        self._has_asked_to_poll = False

    def watch(self, *sources: Watchable, debounce: float = 1, required: bool = True) -> None:
        """Reconcile whenever one of `sources` changes and, if they are `required`, not before they sync."""
        for source in sources:
            source.on_change(partial(self.trigger, debounce))
        if required:
            self._required += sources

    def trigger(self, debounce: float = 1) -> None:
        """Reconcile at once after a quiet spell, and otherwise after a pause that grows with the fleet.

        `debounce` multiplies that pause. Raise it for a change that no pod waits for.
        """
        pause = _DEBOUNCE_SECONDS + self.cache.nodes.size * _DEBOUNCE_SECONDS_PER_NODE
        self.loop.trigger_debounced(max(debounce * pause, self._min_pause))

    def poll_after(self, seconds: float) -> None:
        """A reconcile calls this to have the next one run in `seconds`, and no sooner, whatever changes."""
        self._min_pause = seconds
        self._has_asked_to_poll = True
        self.loop.requeue_after(seconds)

    @property
    def failure(self) -> str | None:
        """The error of the last reconcile, if it failed."""
        return None if self.loop.problem == STARTING else self.loop.problem

    @abstractmethod
    async def reconcile(self) -> None:
        """A GpuyardError is logged and retried with back-off. A write conflict is retried silently."""

    async def run(self) -> None:
        """Run for as long as this replica leads. Override it to reset state or to run workers alongside."""
        await self.loop.run()

    async def prepare(self) -> None:  # noqa: B027 - it is optional
        """Run once at start on every replica, whether or not it leads."""

    def readiness_problems(self) -> list[str]:
        """Return the reasons for which `/readyz` should fail."""
        return []

    def conditions(self) -> Mapping[str, ConditionResult | None]:
        """Return this reconciler's conditions on the ClusterPolicy, by type. It must be cheap.

        None means that the result is not known yet, and keeps the stored condition. A type that is left
        out is removed.
        """
        return {}

    def metrics(self) -> Iterable[Metric]:
        """Return the metric families for `/metrics`."""
        return ()

    def teardown_blocker(self) -> str | None:
        """Return why the deletion of the ClusterPolicy has to wait, if it does."""
        return None

    async def tear_down(self, spec: PolicySpec) -> None:  # noqa: B027 - it is optional
        """Remove what this reconciler made, once the agents have gone. No reconcile runs meanwhile."""

    async def _step(self) -> None:
        self._has_asked_to_poll = False
        try:
            async with self.reconciling:
                if all(source.has_synced for source in self._required):
                    await self.reconcile()
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            # The cache was behind somebody else's write, and is about to catch up.
            self.loop.requeue_after(_CONFLICT_RETRY_SECONDS)
        finally:
            if not self._has_asked_to_poll:
                self._min_pause = 0
            # The loop records the failure, on which conditions may depend, only after this step returns.
            asyncio.get_running_loop().call_soon(self.context.reconcilers.check_conditions)
