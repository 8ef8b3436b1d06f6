"""Reads the gateway's headers and certificates from files. No error quotes the contents of a file."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.kube.tls import relax_to_go_verification
from gpuyard.kubeletplugin.config import OtlpSettings

MAX_BYTES = 2**20
MAX_HEADER_BYTES = 8192


@dataclass(frozen=True)
class Credentials:
    """The contents of the files at one moment. The certificates and the key are in PEM."""

    headers: tuple[tuple[str, str], ...] = field(repr=False)
    ca: bytes | None
    certificate: bytes | None
    key: bytes | None = field(repr=False)

    def ssl_context(self, *, verify: bool = True) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cadata=self.ca.decode() if self.ca else None)
        except (ssl.SSLError, ValueError):
            raise GpuyardError("the CA file has no certificate in PEM") from None
        if not verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        if self.certificate and self.key:
            # The ssl module takes these only as a file, and the originals may have been rotated by now.
            with os.fdopen(os.memfd_create("client"), "wb", buffering=0) as file:
                file.write(self.certificate + self.key)
                try:
                    context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
                except ssl.SSLError:
                    raise GpuyardError(
                        "the client certificate and key are not an unencrypted pair in PEM"
                    ) from None
        return relax_to_go_verification(context)


def load(settings: OtlpSettings) -> Credentials:
    return Credentials(
        headers=tuple((name.lower(), _read_header(name, path)) for name, path in settings.headers.items()),
        ca=_read_pem("the CA", settings.ca_file),
        certificate=_read_pem("the client certificate", settings.certificate),
        key=_read_pem("the client key", settings.key),
    )


def _read_header(name: str, path: Path) -> str:
    value = _read(f"the header {name}", path)
    if len(value) > MAX_HEADER_BYTES or not re.fullmatch("[ -~]*", value):
        raise GpuyardError(
            f"the header {name} is not one line of at most {MAX_HEADER_BYTES} ASCII characters"
        )
    return value


def _read_pem(description: str, path: Path | None) -> bytes | None:
    """Return the file as ASCII, which OpenSSL needs.

    A bundle may have comments in any language, and a byte order mark before each of its parts.
    """
    if not path:
        return None
    text = _read(description, path).replace("\r\n", "\n").replace("\ufeff", "")
    return f"{text}\n".encode("ascii", "replace")


def _read(description: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GpuyardError(f"cannot read {description} from {path}: {error.strerror}") from None
    text = data.decode("utf-8-sig", errors="replace").strip()
    if len(data) > MAX_BYTES or not text:
        raise GpuyardError(f"{description}, in {path}, is empty or larger than {MAX_BYTES // 2**20} MiB")
    return text
