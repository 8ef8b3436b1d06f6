"""All registered reconcilers, as the ClusterPolicy's reconciler and the process's main function see them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.controller.framework.conditions import ConditionResult
from gpuyard.controller.framework.reconciler import Reconciler

# Some conditions change with time alone, such as that of a journal which has gone silent.
_CONDITION_CHECK_SECONDS = 1


class ReconcilerSet:
    def __init__(self) -> None:
        self._reconcilers: list[Reconciler] = []
        self._condition_handlers: list[Callable[[], None]] = []
        self._last_conditions: Mapping[str, ConditionResult | None] = {}

    def __iter__(self) -> Iterator[Reconciler]:
        return iter(self._reconcilers)

    def add(self, reconciler: Reconciler) -> None:
        self._reconcilers.append(reconciler)

    async def run(self) -> None:
        """Run every reconciler until this is cancelled, which happens when the Lease is lost."""
        async with asyncio.TaskGroup() as group:
            for reconciler in self:
                group.create_task(reconciler.run())
            while True:
                await asyncio.sleep(_CONDITION_CHECK_SECONDS)
                self.check_conditions()

    def conditions(self, stored: Mapping[str, ConditionResult]) -> dict[str, ConditionResult]:
        """Return every reconciler's conditions. One that is not known yet keeps its `stored` value."""
        results = {name: result or stored.get(name) for name, result in self._merged_conditions().items()}
        return {name: result for name, result in results.items() if result}

    def on_conditions_change(self, handler: Callable[[], None]) -> None:
        self._condition_handlers.append(handler)

    def check_conditions(self) -> None:
        conditions = self._merged_conditions()
        if conditions != self._last_conditions:
            self._last_conditions = conditions
            for handler in self._condition_handlers:
                handler()

    def teardown_blocker(self) -> str | None:
        """Return the first reason for which the deletion of the ClusterPolicy has to wait."""
        return next(filter(None, (reconciler.teardown_blocker() for reconciler in self)), None)

    @asynccontextmanager
    async def torn_down(self, spec: PolicySpec) -> AsyncIterator[None]:
        """Call each `tear_down`, and pause those reconcilers until the block ends.

        The caller removes the policy's finalizer in the block, so that none makes its objects again.
        """
        with_teardown = [each for each in self if type(each).tear_down is not Reconciler.tear_down]
        async with AsyncExitStack() as paused:
            for reconciler in with_teardown:
                await paused.enter_async_context(reconciler.reconciling)
            for reconciler in with_teardown:
                await reconciler.tear_down(spec)
            yield

    def _merged_conditions(self) -> dict[str, ConditionResult | None]:
        """Where several reconcilers report one type, the first result that is not True counts."""
        merged: dict[str, ConditionResult | None] = {}
        for reconciler in self:
            for name, result in reconciler.conditions().items():
                if name not in merged or _severity(result) > _severity(merged[name]):
                    merged[name] = result
        return merged


def _severity(result: ConditionResult | None) -> int:
    if result is None:
        return 1
    return 0 if result.status == "True" else 2
