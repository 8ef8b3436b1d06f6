"""The controller's `/healthz`, `/readyz` and `/metrics`."""

from collections.abc import Callable, Iterator

from aiohttp import web
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from gpuyard.controller.clusterpolicy.policy_objects import NO_CRD
from gpuyard.controller.framework.context import Context
from gpuyard.kube.kinds import CLUSTER_POLICY
from gpuyard.kube.leader_election import LeaderElector
from gpuyard.runtime import endpoints, metrics


class Probes:
    def __init__(self, context: Context, elector: LeaderElector) -> None:
        self._context = context
        self._elector = elector
        self._loops = [
            *(reconciler.loop for reconciler in context.reconcilers),
            context.cache.taint_rules.loop,
        ]

    def pages(self) -> dict[str, Callable[[], web.Response]]:
        registry = metrics.registry_of(self._collect)
        return {
            "/healthz": lambda: endpoints.probe_response(self._stall_problems()),
            "/readyz": self._readiness,
            "/metrics": lambda: endpoints.metrics_response(registry),
        }

    def _stall_problems(self) -> list[str]:
        timeout = self._context.settings.stall_timeout
        return endpoints.stalled_loops(self._loops, timeout) + self._context.cache.stall_problems(timeout)

    def _readiness(self) -> web.Response:
        """A reconcile that fails is only noted, since a new controller pod may be what cures it."""
        cache = self._context.cache
        failures = self._stall_problems() + cache.readiness_problems()
        if self._elector.problem:
            failures.append(f"lease: {self._elector.problem}")
        for reconciler in self._context.reconcilers:
            failures += reconciler.readiness_problems()
        if cache.lacks_crd(CLUSTER_POLICY):
            failures.append(NO_CRD)
        if self._elector.is_leader:
            notes = ["leading", *endpoints.failing_loops_without_causes(self._loops)]
        else:
            notes = ["standing by"]
        return endpoints.probe_response(failures, notes + cache.readiness_notes())

    def _collect(self) -> Iterator[Metric]:
        is_leader = self._elector.is_leader
        yield GaugeMetricFamily(
            "gpuyard_controller_leading", "1 on the replica that has the Lease.", int(is_leader)
        )
        if is_leader:
            yield from metrics.loop_metrics("controller", self._loops)
        for reconciler in self._context.reconcilers:
            if is_leader or reconciler.has_standby_metrics:
                yield from reconciler.metrics()
