"""Sends a request again when a busy API server asks for that, as client-go does."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import aiohttp

from gpuyard.kube.errors import error_from_response

MAX_RETRIES = 10


async def with_retries(
    send: Callable[[], Awaitable[aiohttp.ClientResponse]], seconds: float
) -> aiohttp.ClientResponse:
    """Return the first final response. A refusal is final if its `Retry-After` goes past `seconds`."""
    deadline = time.monotonic() + seconds
    for _ in range(MAX_RETRIES):
        response = await send()
        pause = await _requested_pause(response)
        if pause is None or time.monotonic() + pause >= deadline:
            return response
        response.release()
        await asyncio.sleep(pause)
    return await send()


async def _requested_pause(response: aiohttp.ClientResponse) -> int | None:
    busy = response.status == HTTPStatus.TOO_MANY_REQUESTS or response.status >= 500
    # A write that timed out may have been made, and a watch that gets a 504 has to list again.
    if not busy or response.status == HTTPStatus.GATEWAY_TIMEOUT:
        return None
    seconds = response.headers.get("Retry-After", "").strip()
    if not re.fullmatch("[0-9]{1,9}", seconds):
        return None
    # A PodDisruptionBudget refuses an eviction with a 429 too. That is an answer, which the caller shows.
    error = await error_from_response("", response)
    return None if error.disruption_budget_messages else int(seconds)
