"""Answers the agent's `/metrics`. Only an authorized scrape is told the names of pods."""

from functools import partial

from aiohttp import web
from prometheus_client import CollectorRegistry

from gpuyard.kube.client import Client
from gpuyard.kubeletplugin.metrics.collector import AgentCollector
from gpuyard.runtime.endpoints import metrics_response
from gpuyard.runtime.metrics import registry_of
from gpuyard.runtime.scrape_access import ScrapeAccess, scrape_authorized_metric


class MetricsServer:
    def __init__(self, client: Client, collector: AgentCollector) -> None:
        self._access = ScrapeAccess(client)
        self._authorized_registry = _registry(collector, authorized=True)
        self._anonymous_registry = _registry(collector, authorized=False)

    async def handle(self, request: web.Request) -> web.Response:
        authorized = await self._access.may_see_pod_names(request)
        return metrics_response(self._authorized_registry if authorized else self._anonymous_registry)


def _registry(collector: AgentCollector, *, authorized: bool) -> CollectorRegistry:
    return registry_of(
        partial(collector.collect, with_pod_names=authorized),
        lambda: [scrape_authorized_metric(authorized=authorized)],
    )
