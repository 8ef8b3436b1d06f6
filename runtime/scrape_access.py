"""Decides whether a scrape of `/metrics` may see the names of namespaces, pods and containers."""

import asyncio
import logging
import time
from http import HTTPStatus

from aiohttp import web
from prometheus_client.core import GaugeMetricFamily

from gpuyard.kube.client import Client
from gpuyard.runtime.authorizer import Authorizer, Denial, bearer_token

log = logging.getLogger(__name__)

AUDIENCE = "gpuyard.dev/metrics"

# This is well inside Prometheus's usual scrape timeout of 10 s.
_REVIEW_TIMEOUT_SECONDS = 3
_SECONDS_BETWEEN_WARNINGS = 600


def scrape_authorized_metric(*, authorized: bool) -> GaugeMetricFamily:
    return GaugeMetricFamily(
        "gpuyard_scrape_authorized",
        "1 if this scrape may see the names of pods, otherwise 0.",
        value=int(authorized),
    )


class ScrapeAccess:
    """An unauthorized scrape loses only the names, because alerts on GPUs must not depend on a token."""

    def __init__(self, client: Client) -> None:
        self._authorizer = Authorizer(client, "metrics", (None, AUDIENCE))
        self._warned_at = float("-inf")

    async def may_see_pod_names(self, request: web.BaseRequest) -> bool:
        token = bearer_token(request)
        if token is None:
            return False
        try:
            async with asyncio.timeout(_REVIEW_TIMEOUT_SECONDS):
                denial = await self._authorizer.check(token, request.remote)
        except TimeoutError:
            denial = Denial(HTTPStatus.SERVICE_UNAVAILABLE, "its token is still being checked")
        if denial and time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("a scrape from %s gets no names of pods: %s", request.remote, denial.reason)
        return denial is None
