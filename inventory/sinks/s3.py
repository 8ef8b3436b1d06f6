"""Stores each batch of serials as one CSV object in S3."""

import base64
import csv
import hashlib
import io
import re
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.export_destinations import S3
from gpuyard.domain.text import escape_csv_formula
from gpuyard.inventory.serial_records import FIELDS, SerialBatch, rfc3339
from gpuyard.inventory.sinks.s3_transport import S3Transport
from gpuyard.kube.proxies import describe_proxy

_MAX_KEYS_TRIED = 1000
_CONNECT_SECONDS = 10
_READ_SECONDS = 30
_CONFIG = Config(
    retries={"total_max_attempts": 1},
    # Many stores other than Amazon's refuse its newer checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class S3Sink:
    """An object's key is its time in milliseconds. If another batch has that key, the next one is tried."""

    max_batches = 1

    def __init__(self, settings: S3) -> None:
        self._settings = settings
        self._supports_conditional_writes = True
        if any(not re.fullmatch("[!-~]*", key or "") for key in settings.keys or ()):
            raise GpuyardError("S3: a credential has a character that cannot go in a header")
        try:
            core = botocore.session.get_session()
            session = boto3.Session(*settings.keys or (), region_name=settings.region, botocore_session=core)
            self._client = session.client("s3", endpoint_url=settings.endpoint, config=_CONFIG)
            self._transport = S3Transport(
                core.get_config_variable("ca_bundle"), (_CONNECT_SECONDS, _READ_SECONDS)
            )
            self._client.meta.events.register("before-send.s3", self._transport.send)
        except (BotoCoreError, ValueError) as error:
            raise GpuyardError(f"S3: {error}") from None

    def send(self, batches: Sequence[SerialBatch]) -> None:
        try:
            for batch in batches:
                self._store(batch)
        except ClientError as error:  # Its message may quote the request, with our key's ID.
            code = error.response.get("Error", {}).get("Code")
            bucket = f"{self._settings.bucket}{describe_proxy(self._transport.proxy)}"
            raise GpuyardError(f"S3: the bucket {bucket} answered {code}") from None
        except BotoCoreError as error:
            reason = re.sub(r"(://[^/]+)/[^ ]*", _host_only, str(error))
            raise GpuyardError(f"S3{describe_proxy(self._transport.proxy)}: {reason}") from None

    def close(self) -> None:
        self._client.close()
        self._transport.close()

    def _store(self, batch: SerialBatch) -> None:
        records = batch.records()
        body = _csv(records)
        batch_time = datetime.fromtimestamp(batch.time, UTC)
        metadata = {
            "source": "gpuid",
            "record_count": str(len(records)),
            "timestamp": rfc3339(batch.time),
            "format": "csv",
            "columns": ",".join(FIELDS),
        }
        for offset in range(_MAX_KEYS_TRIED):
            key = self._key(batch_time + timedelta(milliseconds=offset))
            found = self._read(key, len(body))
            if found is None:
                found = body if self._create(key, body, metadata) else self._read(key, len(body))
            if found == body:  # An earlier attempt may have stored it, and then lost its response.
                return
        raise GpuyardError(f"S3: {_MAX_KEYS_TRIED} keys in a row are taken, up to {key}")

    def _key(self, at: datetime) -> str:
        partition = re.sub("%[YmdH]", lambda token: at.strftime(token[0]), self._settings.partition_pattern)
        name = f"{at:%Y%m%d-%H%M%S}.{at.microsecond // 1000:03}.csv"
        return "/".join(filter(None, (self._settings.prefix.rstrip("/"), partition, name)))

    def _read(self, key: str, length: int) -> bytes | None:
        """Return the object, or no bytes if its length differs. None means missing, or not ours to read."""
        try:
            found = self._client.get_object(Bucket=self._settings.bucket, Key=key)
            with closing(found["Body"]) as stream:
                return bytes(stream.read()) if found["ContentLength"] == length else b""
        except ClientError as error:
            if _status(error) not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                raise
            return None

    def _create(self, key: str, body: bytes, metadata: dict[str, str]) -> bool:
        """Write the object, and return False if the key is taken."""
        options = {"Bucket": self._settings.bucket, "Key": key}
        if self._supports_conditional_writes:
            options["IfNoneMatch"] = "*"
        # Amazon refuses an object without a checksum where the bucket has Object Lock. Every store takes MD5.
        digest = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        try:
            self._client.put_object(
                Body=body, ContentMD5=digest, ContentType="text/csv", Metadata=metadata, **options
            )
        except ClientError as error:
            if _status(error) == HTTPStatus.NOT_IMPLEMENTED and self._supports_conditional_writes:
                self._supports_conditional_writes = False
                return self._create(key, body, metadata)
            if _status(error) not in (HTTPStatus.PRECONDITION_FAILED, HTTPStatus.CONFLICT):
                raise
            return False
        return True


def _host_only(url: re.Match[str]) -> str:
    """Drop the path from a URL in an error, so that an outage has one message whichever key was tried."""
    closing_quote = '"' if url[0].endswith('"') else ""
    return url[1] + closing_quote


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _csv(records: Sequence[dict[str, str]]) -> bytes:
    text = io.StringIO()
    rows = (map(escape_csv_formula, record.values()) for record in records)
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="replace")
