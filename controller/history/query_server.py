"""Answers the history queries of `kubectl gpu`.

It listens on loopback only, so the way in is a port-forward, which RBAC guards.
"""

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
from gpuyard.inventory.history import fault_workloads, queries, usage
from gpuyard.inventory.history.coverage import IngestProgress, QueryScope, incomplete_reasons
from gpuyard.inventory.history.database import Database

_MAX_NAME_LENGTH = 512
_MAX_NUMBER = 2**37
_ERROR_STATUSES: dict[type, int] = {
    queries.NoMatch: HTTPStatus.NOT_FOUND,
    queries.Ambiguous: HTTPStatus.CONFLICT,
}

_ScopeOf = Callable[[Json, float], QueryScope]
"""From a query's result and the time, it gives the period and the nodes that the result depends on."""


class QueryServer:
    def __init__(
        self,
        database: Database,
        agents: Callable[[], Mapping[str, AgentClient]],
        progress: Callable[[], IngestProgress],
        clock: Callable[[], float],
    ) -> None:
        self._database = AsyncDatabase(database)
        self._agents = agents
        self._progress = progress
        self._clock = clock
        self.health_record: Callable[[Json], Json | None] = lambda _: None
        """Given a GPU of a report, it returns what the report shows of that GPU's GPUHealthRecord."""

    def handlers(self) -> dict[str, Handler]:
        return {
            history.FIND_PATH: self._find,
            history.TIMELINE_PATH: self._timeline,
            history.REPORT_PATH: self._report,
            history.HOLDS_PATH: self._allocations,
            history.USAGE_PATH: self._usage,
            history.IDLE_PATH: self._idle,
            history.APPLICATION_ERRORS_PATH: self._application_errors,
            history.READINGS_PATH: self._readings,
        }

    async def _find(self, request: web.Request) -> web.Response:
        def scope_of(result: Json, now: float) -> QueryScope:
            if all(gpu["present"] for gpu in result["gpus"]):
                return QueryScope(now, now, _nodes(result["gpus"]), shows_gaps=True)
            # A GPU that has left its node may since have turned up on any other.
            last_seen = min(datetime.fromisoformat(gpu["lastSeen"]) for gpu in result["gpus"])
            return QueryScope(last_seen.timestamp() + 1, now, shows_gaps=True)

        _, gpu = _subject(request, "gpu")
        return await self._answer(scope_of, queries.find, gpu)

    async def _timeline(self, request: web.Request) -> web.Response:
        since = _number(request, "since", 0)

        def scope_of(result: Json, now: float) -> QueryScope:
            return QueryScope(since or None, now, _nodes(result["entries"]), shows_gaps=True)

        return await self._answer(scope_of, queries.history, *_subject(request, *history.SUBJECTS), since)

    async def _report(self, request: web.Request) -> web.Response:
        def scope_of(result: Json, now: float) -> QueryScope:
            return QueryScope(None, now, _nodes(result["history"]), shows_gaps=True)

        def report(database: Database, gpu: str, now: float) -> Json:
            result = queries.report(database, gpu, now)
            return result | {"healthRecords": list(filter(None, map(self.health_record, result["gpus"])))}

        _, gpu = _subject(request, "gpu")
        return await self._answer(scope_of, report, gpu)

    async def _allocations(self, request: web.Request) -> web.Response:
        _, node = _subject(request, "node")
        return await self._answer(
            lambda _, now: QueryScope(now, now, [node]), usage.current_allocations, node
        )

    async def _usage(self, request: web.Request) -> web.Response:
        group_by = [name for name in request.query.get("by", "").split(",") if name in history.GROUPS]
        since = _number(request, "since", 0)
        until = _number(request, "until", self._clock())
        return await self._answer(
            lambda _, now: QueryScope(since, min(until, now)), usage.gpu_hours, since, until, group_by
        )

    async def _idle(self, request: web.Request) -> web.Response:
        seconds = max(_number(request, "for", 0), 1)
        below = _number(request, "below", 0)
        return await self._answer(
            lambda _, now: QueryScope(max(now - seconds, 0), now), usage.idle_gpus, seconds, below
        )

    async def _application_errors(self, request: web.Request) -> web.Response:
        since = _number(request, "since", 0)
        return await self._answer(
            lambda _, now: QueryScope(since, now),
            fault_workloads.application_errors,
            self._progress().cluster,
            since,
        )

    async def _readings(self, request: web.Request) -> web.Response:
        agents = self._agents()
        nodes = set(filter(None, request.query.get("nodes", "").split(",")))
        if nodes:
            agents = {node: agent for node, agent in agents.items() if node in nodes}
        return web.json_response(await live_readings.gather(agents))

    async def _answer(
        self, scope_of: _ScopeOf, query: Callable[..., Json], *arguments: object
    ) -> web.Response:
        """Every answer says what it may lack, and so does the error that nothing matches."""
        database = self._database.database
        # The progress is taken first, since a journal may be read to its end while the query runs.
        progress = self._progress()
        now = self._clock()

        def run_query() -> Json:
            try:
                result = query(database, *arguments, now)
            except queries.NoMatch as error:
                reasons = incomplete_reasons(database, QueryScope(None, now, shows_gaps=True), progress, now)
                lines = [f"{history.INCOMPLETE_PREFIX} {reason['message']}" for reason in reasons]
                raise queries.NoMatch("\n".join([str(error), *lines])) from None
            return result | {"incomplete": incomplete_reasons(database, scope_of(result, now), progress, now)}

        try:
            return web.json_response(await self._database.call(run_query))
        except GpuyardError as error:
            status = _ERROR_STATUSES.get(type(error), HTTPStatus.SERVICE_UNAVAILABLE)
            return web.Response(status=status, text=str(error))


def _nodes(entries: Iterable[Json]) -> set[str] | None:
    """Return the entries' nodes. With no entry, any node may have had one, which None stands for."""
    return {entry["node"] for entry in entries} or None


def _subject(request: web.Request, *allowed: str) -> tuple[str, str]:
    """Return the one parameter among `allowed` that the request has, and its value."""
    given = [key for key in allowed if key in request.query]
    if len(given) != 1:
        raise web.HTTPBadRequest(text=f"give one of {', '.join(allowed)}")
    name = request.query[given[0]]
    if len(name) > _MAX_NAME_LENGTH or not name.strip().isprintable():
        raise web.HTTPBadRequest(text=f"a name is printable, and has {_MAX_NAME_LENGTH} characters at most")
    return given[0], name


def _number(request: web.Request, name: str, default: float) -> float:
    """Return a numeric parameter, with 0 for a negative one. A time is in seconds since 1970."""
    with suppress(ValueError):
        number = float(request.query.get(name, default))
        if abs(number) < _MAX_NUMBER:
            return max(number, 0)
    raise web.HTTPBadRequest(text=f"{name} is not a number, or is out of range")
