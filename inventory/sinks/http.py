"""Sends each batch of serials as one HTTP POST."""

import hashlib
import json
import re
import ssl
import time
from collections.abc import Sequence

import httpx

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.export_destinations import Http
from gpuyard.inventory.serial_records import SerialBatch, rfc3339
from gpuyard.kube import proxies
from gpuyard.kube.tls import relax_to_go_verification


class HttpSink:
    max_batches = 1

    def __init__(self, settings: Http) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "gpuid-http-exporter/1.0"}
        token = (settings.token or "").strip()
        if token:
            if not re.fullmatch(r"[ -~]+", token):
                raise GpuyardError("the token has a character that cannot go in a header")
            headers["Authorization"] = f"Bearer {token}"
        try:
            self._url = httpx.URL(settings.endpoint)
        except (httpx.InvalidURL, ValueError):
            raise GpuyardError("the endpoint is not a valid URL") from None
        if not self._url.host:
            raise GpuyardError("the endpoint has no host")
        self._timeout = settings.timeout
        proxy = proxies.from_environment(str(self._url))
        # Errors name only the host, since a webhook's path or query may be its password.
        self._peer = f"{self._url.host}{proxies.describe_proxy(proxy)}"
        self._client = httpx.Client(
            headers=headers,
            timeout=settings.timeout,
            verify=relax_to_go_verification(ssl.create_default_context()),
            proxy=proxy.url if proxy else None,
            trust_env=False,
        )

    def send(self, batches: Sequence[SerialBatch]) -> None:
        for batch in batches:
            try:
                status = self._post(batch)
            except (httpx.TimeoutException, TimeoutError):
                raise GpuyardError(f"{self._peer} did not answer within {self._timeout:g} s") from None
            except (httpx.HTTPError, UnicodeError) as error:
                raise GpuyardError(f"cannot post to {self._peer}: {error}") from None
            if not httpx.codes.is_success(status):
                raise GpuyardError(f"{self._peer} answered {status} {httpx.codes.get_reason_phrase(status)}")

    def close(self) -> None:
        self._client.close()

    def _post(self, batch: SerialBatch) -> int:
        records = batch.records()
        body = json.dumps(records).encode()
        deadline = time.monotonic() + self._timeout
        headers = {
            "X-Records-Count": str(len(records)),
            "X-Timestamp": rfc3339(time.time()),
            "Idempotency-Key": hashlib.sha256(body).hexdigest()[:32],
        }
        with self._client.stream("POST", self._url, content=body, headers=headers) as response:
            # The body is read so that the connection can be reused, but only until the deadline.
            for _ in response.iter_raw():
                if time.monotonic() > deadline:
                    break
            return response.status_code
