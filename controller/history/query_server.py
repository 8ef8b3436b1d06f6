"""Answers `kubectl gpu`. It listens on loopback only, so the way in is a port-forward, which RBAC guards."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from gpuyard.api import history
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.controller.agent_client import AgentClient
from gpuyard.controller.history import live_readings
from gpuyard.controller.history.async_database import AsyncDatabase
from gpuyard.inventory.history import queries
from gpuyard.inventory.history import usage as accounts
from gpuyard.inventory.history.coverage import IngestProgress, QueryScope, incomplete_reasons
from gpuyard.inventory.history.database import Database

_MAX_NAME = 512
_MAX_NUMBER = 2**37
_STATUSES: dict[type, int] = {queries.NoMatch: HTTPStatus.NOT_FOUND, queries.Ambiguous: HTTPStatus.CONFLICT}


def handlers(
    database: Database,
    agents: Callable[[], Mapping[str, AgentClient]],
    progress: Callable[[], IngestProgress],
    clock: Callable[[], float],
) -> dict[str, Handler]:
    store = AsyncDatabase(database)

    async def answer(
        scope: Callable[[Json, float], QueryScope], query: Callable[..., Json], *arguments: object
    ) -> web.Response:
        """Every answer says what it may lack, and so does the lack of a match."""
        # The progress is taken first, since a journal may be read to its end while the query runs.
        before, now = progress(), clock()

        def ask() -> Json:
            try:
                found = query(database, *arguments, now)
            except queries.NoMatch as error:
                lacking = incomplete_reasons(database, QueryScope(None, now, shows_gaps=True), before, now)
                raise queries.NoMatch(
                    "\n".join(
                        [str(error), *(f"{history.INCOMPLETE_PREFIX} {each['message']}" for each in lacking)]
                    )
                ) from None
            return found | {"incomplete": incomplete_reasons(database, scope(found, now), before, now)}

        try:
            return web.json_response(await store.call(ask))
        except GpuyardError as error:
            return web.Response(
                status=_STATUSES.get(type(error), HTTPStatus.SERVICE_UNAVAILABLE), text=str(error)
            )

    async def find(request: web.Request) -> web.Response:
        def scope(found: Json, now: float) -> QueryScope:
            if all(gpu["present"] for gpu in found["gpus"]):
                return QueryScope(now, now, _nodes(found["gpus"]), shows_gaps=True)
            last_seen = min(datetime.fromisoformat(gpu["lastSeen"]) for gpu in found["gpus"])
            return QueryScope(last_seen.timestamp() + 1, now, shows_gaps=True)

        return await answer(scope, queries.find, _subject(request, "gpu")[1])

    async def timeline(request: web.Request) -> web.Response:
        since = _number(request, "since", 0)

        def scope(found: Json, now: float) -> QueryScope:
            return QueryScope(since or None, now, _nodes(found["entries"]), shows_gaps=True)

        return await answer(scope, queries.history, *_subject(request, *history.SUBJECTS), since)

    async def report(request: web.Request) -> web.Response:
        def scope(found: Json, now: float) -> QueryScope:
            return QueryScope(None, now, _nodes(found["history"]), shows_gaps=True)

        return await answer(scope, queries.report, _subject(request, "gpu")[1])

    async def holds(request: web.Request) -> web.Response:
        node = _subject(request, "node")[1]
        return await answer(lambda _, now: QueryScope(now, now, [node]), accounts.current_allocations, node)

    async def usage(request: web.Request) -> web.Response:
        by = [name for name in request.query.get("by", "").split(",") if name in history.GROUPS]
        since, until = _number(request, "since", 0), _number(request, "until", clock())
        return await answer(
            lambda _, now: QueryScope(since, min(until, now)), accounts.gpu_hours, since, until, by
        )

    async def idle(request: web.Request) -> web.Response:
        seconds, below = max(_number(request, "for", 0), 1), _number(request, "below", 0)
        return await answer(
            lambda _, now: QueryScope(max(now - seconds, 0), now), accounts.idle_gpus, seconds, below
        )

    async def now(request: web.Request) -> web.Response:
        named = set(filter(None, request.query.get("nodes", "").split(",")))
        return web.json_response(
            await live_readings.gather({n: a for n, a in agents().items() if n in (named or {n})})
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


def _nodes(entries: Iterable[Json]) -> set[str] | None:
    """With no entry, any node may have had one."""
    return {entry["node"] for entry in entries} or None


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
