"""Asks the API server whether a bearer token may read one of our HTTP endpoints, as seldom as it can.

Any pod can reach those ports. So results are cached, unknown tokens are reviewed one at a time, and a caller
whose tokens keep being denied gets no more reviews for a while.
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
"""An allowed token is reviewed again after this long."""
RETRY_SECONDS = 30
"""If that review gets no answer, the next one is this much later."""
DENIALS_PER_MINUTE = 10

_FORGET_UNUSED_SECONDS = 3600
_LONGEST_DENIAL_SECONDS = 300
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
    denial: Denial | None
    valid_seconds: float
    """How long the result holds before the API server is asked again."""
    reviewed_at: float
    used_at: float

    def is_valid(self, now: float) -> bool:
        return now - self.reviewed_at < self.valid_seconds


def bearer_token(request: web.BaseRequest) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" and token and token.isascii() else None


def token_digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


class Authorizer:
    """Allows users who may `get` one subresource of PhysicalGPUs. The subresource exists only for RBAC."""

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
        # These two caches are separate, so that no number of bad tokens can evict a good one.
        self._allowed: dict[bytes, _CachedReview] = {}
        self._denied: dict[bytes, _CachedReview] = {}
        self._reviews: dict[bytes, asyncio.Task[Denial | None]] = {}
        self._waiting_callers: set[str | None] = set()
        self._denial_times: dict[str | None, list[float]] = {}
        self._review_lock = asyncio.Lock()

    async def check(self, token: str | None, caller: str | None) -> Denial | None:
        """Return None if the token is allowed. A review goes on even if its caller stops waiting.

        `caller` is the address that the request came from.
        """
        if token is None:
            return Denial(HTTPStatus.UNAUTHORIZED, "a bearer token is needed")
        digest = token_digest(token)
        now = self._clock()
        allowed = self._allowed.get(digest)
        if allowed and now - allowed.used_at < _FORGET_UNUSED_SECONDS:
            allowed.used_at = now
            return None if allowed.is_valid(now) else await self._renew(token, digest, allowed)
        denied = self._denied.get(digest)
        if denied and denied.is_valid(now):
            return denied.denial
        if digest not in self._reviews:
            throttled = self._throttled(caller, now)
            if throttled:
                return throttled
            self._waiting_callers.add(caller)
            self._start(digest, asyncio.create_task(self._review_in_turn(token, digest, caller)))
        return await asyncio.shield(self._reviews[digest])

    async def _renew(self, token: str, digest: bytes, allowed: _CachedReview) -> Denial | None:
        """Review an allowed token again. Only a denial ends its trust, so an outage changes no answer."""
        allowed.reviewed_at = self._clock()
        allowed.valid_seconds = RETRY_SECONDS
        if digest not in self._reviews:
            self._start(digest, asyncio.create_task(self._review(token, digest)))
        await asyncio.wait([self._reviews[digest]], timeout=_RENEWAL_WAIT_SECONDS)
        if digest in self._denied and digest not in self._allowed:
            return self._denied[digest].denial
        return None

    def _start(self, digest: bytes, review: asyncio.Task[Denial | None]) -> None:
        self._reviews[digest] = review
        review.add_done_callback(lambda _: self._reviews.pop(digest))

    def _throttled(self, caller: str | None, now: float) -> Denial | None:
        if caller in self._waiting_callers or len(self._waiting_callers) >= _MAX_ENTRIES:
            return Denial(HTTPStatus.TOO_MANY_REQUESTS, "another token is being checked; try again")
        times = self._denial_times.get(caller, [])
        if len(times) == DENIALS_PER_MINUTE and now - times[0] < 60:
            return Denial(HTTPStatus.TOO_MANY_REQUESTS, "too many of your tokens were refused; wait a minute")
        return None

    async def _review_in_turn(self, token: str, digest: bytes, caller: str | None) -> Denial | None:
        """The lock is fair and each caller has one place in its queue, so nobody can keep another out."""
        try:
            async with self._review_lock:
                denial = await self._review(token, digest)
                if denial:
                    if denial.status is not HTTPStatus.SERVICE_UNAVAILABLE:
                        times = [*self._denial_times.get(caller, ()), self._clock()]
                        _remember(self._denial_times, caller, times[-DENIALS_PER_MINUTE:])
                    await asyncio.sleep(_PAUSE_AFTER_DENIAL_SECONDS)
                return denial
        finally:
            self._waiting_callers.discard(caller)

    async def _review(self, token: str, digest: bytes) -> Denial | None:
        try:
            denial = await self._ask_api_server(token)
        except GpuyardError as error:
            log.debug("a token could not be checked: %s", error)
            return Denial(HTTPStatus.SERVICE_UNAVAILABLE, f"the token cannot be checked: {error}")
        now = self._clock()
        earlier = self._denied.pop(digest, None)
        if denial:
            # The first denial is short, since a new role binding may take a moment to take effect.
            seconds = min(earlier.valid_seconds * 2, _LONGEST_DENIAL_SECONDS) if earlier else 1
            self._allowed.pop(digest, None)
            _remember(self._denied, digest, _CachedReview(denial, seconds, now, now))
        else:
            _remember(self._allowed, digest, _CachedReview(None, TRUST_SECONDS, now, now))
        return denial

    async def _ask_api_server(self, token: str) -> Denial | None:
        user = await self._authenticate(token)
        if not user:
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

    async def _authenticate(self, token: str) -> Json | None:
        for audience in self._audiences:
            spec = {"token": token, "audiences": [audience] if audience else []}
            review = (await self._client.create(_TOKEN_REVIEWS, {"spec": spec}))["status"]
            if review.get("authenticated") and (not audience or audience in review.get("audiences", ())):
                return dict(review["user"])
        return None


def _remember(entries: dict[K, V], key: K, value: V) -> None:
    """Store the value, and forget the oldest entry if there are too many."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > _MAX_ENTRIES:
        del entries[next(iter(entries))]
