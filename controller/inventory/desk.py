"""Answers `kubectl gpu`. It listens on loopback only, so the way in is a port-forward, which RBAC guards."""

import math
import time
from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.controller.inventory.store import Store
from gpuyard.inventory.history import queries
from gpuyard.inventory.history.database import Database

_MAX_NAME = 512
_STATUSES: dict[type, int] = {queries.NoMatch: HTTPStatus.NOT_FOUND, queries.Ambiguous: HTTPStatus.CONFLICT}


def handlers(database: Database) -> dict[str, Handler]:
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
        return await answer(queries.history, *_subject(request, *history.SUBJECTS), _since(request))

    return {history.FIND_PATH: find, history.TIMELINE_PATH: timeline}


def _subject(request: web.Request, *allowed: str) -> tuple[str, str]:
    given = [(key, request.query[key]) for key in allowed if key in request.query]
    if len(given) != 1:
        raise web.HTTPBadRequest(text=f"give one of {', '.join(allowed)}")
    if len(name := given[0][1]) > _MAX_NAME or not name.strip().isprintable():
        raise web.HTTPBadRequest(text=f"a name is printable, and has {_MAX_NAME} characters at most")
    return given[0]


def _since(request: web.Request) -> float:
    try:
        if math.isfinite(since := float(request.query.get("since", 0))):
            return since
    except ValueError:
        pass
    raise web.HTTPBadRequest(text="since is in seconds since 1970")
