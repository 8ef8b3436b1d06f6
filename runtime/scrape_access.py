"""Decides whether a scrape of `/metrics` is told the names of tenants' namespaces, pods and containers."""

import asyncio
import logging
import time
from http import HTTPStatus

from aiohttp import web

from gpuyard.domain.telemetry import Family
from gpuyard.kube.client import Client
from gpuyard.runtime.authorizer import Authorizer, Denial, bearer_token

log = logging.getLogger(__name__)

AUDIENCE = "gpuyard.dev/metrics"
AUTHORIZED = Family(
    "gpuyard_scrape_authorized", "gauge", "1 if this scrape may see the names of pods, and else 0."
)

# This is well inside Prometheus's usual scrape timeout of 10 s.
_REVIEW_SECONDS = 3
_WARNING_SECONDS = 600


class ScrapeAccess:
    """A scrape is never turned away, since the alerts on GPUs must not depend on a token."""

    def __init__(self, client: Client) -> None:
        self._authorizer = Authorizer(client, "metrics", (None, AUDIENCE))
        self._warned = float("-inf")

    async def may_see_pod_names(self, request: web.BaseRequest) -> bool:
        if (token := bearer_token(request)) is None:
            return False
        try:
            async with asyncio.timeout(_REVIEW_SECONDS):
                refusal = await self._authorizer.check(token, request.remote)
        except TimeoutError:
            refusal = Denial(HTTPStatus.SERVICE_UNAVAILABLE, "its token is still being checked")
        if refusal and time.monotonic() - self._warned > _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning("a scrape from %s gets no names of pods: %s", request.remote, refusal.reason)
        return refusal is None
