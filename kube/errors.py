"""ApiError, which is the one error that a request to the API server raises."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypedDict

import aiohttp
from kubernetes.aio.config import ConfigException

from gpuyard.api.errors import GpuyardError

API_SERVER = "the API server"

_MAX_MESSAGE_LENGTH = 2000
_MAX_PLAIN_TEXT_BYTES = 200


class StatusCause(TypedDict, total=False):
    reason: str
    message: str
    field: str


class ApiError(GpuyardError):
    def __init__(
        self,
        status: int | None,
        message: str,
        *,
        reason: str = "",
        causes: Sequence[StatusCause] = (),
        server_message: str = "",
        unreachable: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or None if the server gave no answer."""
        self.reason = reason
        """The `reason` of the server's Status object, such as `AlreadyExists` or `Invalid`."""
        self.causes = causes
        """The `details.causes` of the server's Status object."""
        self.server_message = server_message
        """The server's own words, without our description of the request.

        If the server is unreachable, these are the operating system's words.
        """
        self.unreachable = unreachable
        """Whether no connection to the server could be made."""

    @property
    def retryable(self) -> bool:
        """Whether the same request may well succeed in a moment."""
        return not self.status or self.status >= HTTPStatus.TOO_MANY_REQUESTS

    @property
    def disruption_budget_messages(self) -> list[str]:
        """The words of each PodDisruptionBudget that refused an eviction."""
        return _disruption_budget_messages(self.causes)


@contextmanager
def translate_errors(request: str, seconds: float, peer: str = API_SERVER) -> Iterator[None]:
    """Turn whatever keeps a request from being answered into an ApiError."""
    try:
        yield
    except TimeoutError:
        raise ApiError(None, f"{request}: {peer} took more than {seconds:g} s") from None
    except aiohttp.ClientResponseError as error:
        # The error's full text would show the request's headers, and so our token.
        raise ApiError(None, f"{request} failed: {error.message}") from None
    except aiohttp.ClientConnectorError as error:
        cause = str(error.os_error.strerror or error.os_error)
        raise ApiError(None, f"{request} failed: {error}", server_message=cause, unreachable=True) from None
    except (aiohttp.ClientError, OSError, ValueError, ConfigException) as error:
        raise ApiError(None, f"{request} failed: {error}") from None


async def error_from_response(request: str, response: aiohttp.ClientResponse) -> ApiError:
    body = await response.read()
    try:
        status = json.loads(body)
        causes = (status.get("details") or {}).get("causes") or ()
        reason = status.get("reason", "")
        message = " ".join([status["message"], *_disruption_budget_messages(causes)])[:_MAX_MESSAGE_LENGTH]
    except (ValueError, KeyError, TypeError, AttributeError):
        # A proxy, or the server's own throttle, may answer in plain text.
        causes = ()
        reason = ""
        message = body[:_MAX_PLAIN_TEXT_BYTES].decode(errors="replace").strip()
    return ApiError(
        response.status,
        f"{request} got {response.status}: {message}",
        reason=reason,
        causes=causes,
        server_message=message,
    )


def _disruption_budget_messages(causes: Sequence[StatusCause]) -> list[str]:
    return [cause.get("message", "") for cause in causes if cause.get("reason") == "DisruptionBudget"]
