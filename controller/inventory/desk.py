"""Answers `kubectl gpu`. It listens on loopback only, so the way in is a port-forward, which RBAC guards."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.controller.inventory import readings
from gpuyard.controller.inventory.journals import RemoteJournal
from gpuyard.controller.inventory.store import Store
from gpuyard.inventory.history import accounts, queries
from gpuyard.inventory.history.database import Database

_MAX_NAME = 512
_MAX_NUMBER = 2**37
_STATUSES: dict[type, int] = {queries.NoMatch: HTTPStatus.NOT_FOUND, queries.Ambiguous: HTTPStatus.CONFLICT}


def handlers(database: Database, agents: Callable[[], Mapping[str, RemoteJournal]]) -> dict[str, Handler]:
    store = Store(database)

    async def answer(query: Callable[..., object], *arguments: object) -> web.Response:
        try:
            return web.json_response(await store.call(query, database, *arguments, time.time()))
        except GpuyardError as error:
            return web.Response(
                status=_STATUSES.get(type(error), HTTPStatus.SERVICE_UNAVAILABLE), text=str(error)
            )

    async def find(request: web.Request) -> web.Response:
        return await answer(queries.find, _subject(request, "gpu")[1])

    async def timeline(request: web.Request) -> web.Response:
        return await answer(
            queries.history, *_subject(request, *history.SUBJECTS), _number(request, "since", 0)
        )

    async def report(request: web.Request) -> web.Response:
        return await answer(queries.report, _subject(request, "gpu")[1])

    async def holds(request: web.Request) -> web.Response:
        return await answer(accounts.holds, _subject(request, "node")[1])

    async def usage(request: web.Request) -> web.Response:
        by = [name for name in request.query.get("by", "").split(",") if name in history.GROUPS]
        return await answer(
            accounts.usage, _number(request, "since", 0), _number(request, "until", time.time()), by
        )

    async def idle(request: web.Request) -> web.Response:
        return await answer(accounts.idle, max(_number(request, "for", 0), 1), _number(request, "below", 0))

    async def now(request: web.Request) -> web.Response:
        named = set(filter(None, request.query.get("nodes", "").split(",")))
        return web.json_response(
            await readings.gather({n: a for n, a in agents().items() if n in (named or {n})})
        )

    return {
        history.FIND_PATH: find,
        history.TIMELINE_PATH: timeline,
        history.REPORT_PATH: report,
        history.HOLDS_PATH: holds,
        history.USAGE_PATH: usage,
        history.IDLE_PATH: idle,
        history.READINGS_PATH: now,
    }


def _subject(request: web.Request, *allowed: str) -> tuple[str, str]:
    given = [(key, request.query[key]) for key in allowed if key in request.query]
    if len(given) != 1:
        raise web.HTTPBadRequest(text=f"give one of {', '.join(allowed)}")
    if len(name := given[0][1]) > _MAX_NAME or not name.strip().isprintable():
        raise web.HTTPBadRequest(text=f"a name is printable, and has {_MAX_NAME} characters at most")
    return given[0]


def _number(request: web.Request, name: str, default: float) -> float:
    """A time is in seconds since 1970."""
    with suppress(ValueError):
        if -_MAX_NUMBER < (number := float(request.query.get(name, default))) < _MAX_NUMBER:
            return max(number, 0)
    raise web.HTTPBadRequest(text=f"{name} is not a number, or is out of range")
