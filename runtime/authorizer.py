"""Asks Kubernetes whether the bearer of a token may read a page, and asks as seldom as it can.

Any pod can reach a daemon's port. So a verdict is remembered, unknown tokens are reviewed one at a time, and
a caller whose tokens keep being refused gets no more reviews for a while.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from aiohttp import web

from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.kube.client import Client
from gpuyard.kube.kinds import PHYSICAL_GPU

log = logging.getLogger(__name__)

K = TypeVar("K")
V = TypeVar("V")

TRUST_SECONDS = 600
RETRY_SECONDS = 30
DENIALS_PER_MINUTE = 10

_IDLE_SECONDS = 3600
_LONGEST_REFUSAL_SECONDS = 300
_PAUSE_AFTER_DENIAL_SECONDS = 0.2
_RENEWAL_WAIT_SECONDS = 0.5
_MAX_ENTRIES = 1024
_TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
_ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"


@dataclass(frozen=True)
class Denial:
    status: HTTPStatus
    reason: str


@dataclass
class _CachedReview:
    refusal: Denial | None
    seconds: float
    """How long the verdict holds before the API server is asked again."""
    reached: float
    used: float


def bearer_token(request: web.BaseRequest) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" and token and token.isascii() else None


def token_digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


class Authorizer:
    """Admits those who may `get` one subresource of PhysicalGPUs, which exists only for RBAC's sake."""

    def __init__(
        self,
        client: Client,
        subresource: str,
        audiences: Sequence[str | None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A token must be for one of `audiences`, in which None stands for the API server itself."""
        self._client = client
        self._subresource = subresource
        self._audiences = audiences
        self._clock = clock
        # These are apart, so that no number of bad tokens can push a good one out.
        self._allowed: dict[bytes, _CachedReview] = {}
        self._refused: dict[bytes, _CachedReview] = {}
        self._reviews: dict[bytes, asyncio.Task[Denial | None]] = {}
        self._waiting_callers: set[str | None] = set()
        self._refusal_times: dict[str | None, list[float]] = {}
        self._turn = asyncio.Lock()

    async def check(self, token: str | None, caller: str | None) -> Denial | None:
        """Returns None if the token is allowed. A review goes on even if its caller stops waiting."""
        if token is None:
            return Denial(HTTPStatus.UNAUTHORIZED, "a bearer token is needed")
        digest, now = token_digest(token), self._clock()
        if (known := self._allowed.get(digest)) and now - known.used < _IDLE_SECONDS:
            known.used = now
            return await self._renewed(token, digest, known) if now - known.reached >= known.seconds else None
        if (known := self._refused.get(digest)) and now - known.reached < known.seconds:
            return known.refusal
        if digest not in self._reviews:
            if throttled := self._throttled(caller, now):
                return throttled
            self._waiting_callers.add(caller)
            self._start(digest, asyncio.create_task(self._review_in_turn(token, digest, caller)))
        return await asyncio.shield(self._reviews[digest])

    async def _renewed(self, token: str, digest: bytes, known: _CachedReview) -> Denial | None:
        """Only the API server's own no ends a token's trust, so that an outage changes no answer."""
        known.reached, known.seconds = self._clock(), RETRY_SECONDS
        if digest not in self._reviews:
            self._start(digest, asyncio.create_task(self._review(token, digest)))
        await asyncio.wait([self._reviews[digest]], timeout=_RENEWAL_WAIT_SECONDS)
        return (
            None if digest in self._allowed or digest not in self._refused else self._refused[digest].refusal
        )

    def _start(self, digest: bytes, review: asyncio.Task[Denial | None]) -> None:
        self._reviews[digest] = review
        review.add_done_callback(lambda _: self._reviews.pop(digest))

    def _throttled(self, caller: str | None, now: float) -> Denial | None:
        if caller in self._waiting_callers or len(self._waiting_callers) >= _MAX_ENTRIES:
            return Denial(HTTPStatus.TOO_MANY_REQUESTS, "another token is being checked; try again")
        times = self._refusal_times.get(caller, [])
        if len(times) == DENIALS_PER_MINUTE and now - times[0] < 60:
            return Denial(HTTPStatus.TOO_MANY_REQUESTS, "too many of your tokens were refused; wait a minute")
        return None

    async def _review_in_turn(self, token: str, digest: bytes, caller: str | None) -> Denial | None:
        """The lock is fair and each caller has one place in its queue, so nobody can keep another out."""
        try:
            async with self._turn:
                if refusal := await self._review(token, digest):
                    if refusal.status is not HTTPStatus.SERVICE_UNAVAILABLE:
                        times = [*self._refusal_times.get(caller, ()), self._clock()]
                        _remember(self._refusal_times, caller, times[-DENIALS_PER_MINUTE:])
                    await asyncio.sleep(_PAUSE_AFTER_DENIAL_SECONDS)
                return refusal
        finally:
            self._waiting_callers.discard(caller)

    async def _review(self, token: str, digest: bytes) -> Denial | None:
        try:
            refusal = await self._ask(token)
        except GpuyardError as error:
            log.debug("a token could not be checked: %s", error)
            return Denial(HTTPStatus.SERVICE_UNAVAILABLE, f"the token cannot be checked: {error}")
        now, earlier = self._clock(), self._refused.pop(digest, None)
        if refusal:
            # The first refusal is short, since a new role binding may be a moment behind its first use.
            seconds = min(earlier.seconds * 2, _LONGEST_REFUSAL_SECONDS) if earlier else 1
            self._allowed.pop(digest, None)
            _remember(self._refused, digest, _CachedReview(refusal, seconds, now, now))
        else:
            _remember(self._allowed, digest, _CachedReview(None, TRUST_SECONDS, now, now))
        return refusal

    async def _ask(self, token: str) -> Denial | None:
        if not (user := await self._user(token)):
            names = " or ".join(name or "of the API server" for name in self._audiences)
            return Denial(HTTPStatus.UNAUTHORIZED, f"the token is not valid for the audience {names}")
        action = {"verb": "get", "group": PHYSICAL_GPU.group, "resource": PHYSICAL_GPU.plural}
        spec: Json = {
            "user": user["username"],
            **{key: value for key, value in user.items() if key in ("uid", "groups", "extra")},
            "resourceAttributes": action | {"subresource": self._subresource},
        }
        if (await self._client.create(_ACCESS_REVIEWS, {"spec": spec}))["status"].get("allowed"):
            return None
        return Denial(
            HTTPStatus.FORBIDDEN, f"{user['username']} may not get {PHYSICAL_GPU.plural}/{self._subresource}"
        )

    async def _user(self, token: str) -> Json | None:
        for audience in self._audiences:
            spec = {"token": token, "audiences": [audience] if audience else []}
            found = (await self._client.create(_TOKEN_REVIEWS, {"spec": spec}))["status"]
            if found.get("authenticated") and (not audience or audience in found.get("audiences", ())):
                return dict(found["user"])
        return None


def _remember(entries: dict[K, V], key: K, value: V) -> None:
    """Forgets the oldest entry when there are too many."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > _MAX_ENTRIES:
        del entries[next(iter(entries))]
