"""The headers and certificates, read anew before each push so that a rotation needs no restart."""

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from gpuyard.api.errors import GpuyardError
from gpuyard.domain.text import decode
from gpuyard.kube.tls import relax_to_go_verification
from gpuyard.kubeletplugin.config import OtlpSettings

MAX_BYTES = 2**20
MAX_HEADER_BYTES = 8192


@dataclass(frozen=True)
class Credentials:
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    authority: bytes | None
    certificate: bytes | None
    key: bytes | None = field(repr=False)

    def context(self, *, verify: bool = True) -> ssl.SSLContext:
        """It also checks the files for gRPC, which would only say that it cannot connect."""
        try:
            context = ssl.create_default_context(cadata=self.authority and self.authority.decode())
        except (ssl.SSLError, ValueError):
            raise GpuyardError("the CA file has no certificate in PEM") from None
        if not verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if self.certificate and self.key:
            # ssl takes them only as a file, and ours may have been replaced since they were read.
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
        headers=tuple((name, _header(name, path)) for name, path in settings.headers.items()),
        authority=_pem("the CA", settings.ca_file),
        certificate=_pem("the client certificate", settings.certificate),
        key=_pem("the client key", settings.key),
    )


def _header(name: str, path: Path) -> str:
    value = _read(f"the header {name}", path)
    if len(value) > MAX_HEADER_BYTES or not re.fullmatch("[ -~]*", value):
        raise GpuyardError(
            f"the header {name} is not one line of at most {MAX_HEADER_BYTES} ASCII characters"
        )
    return value


def _pem(what: str, path: Path | None) -> bytes | None:
    """Bundles have comments in any language."""
    text = _read(what, path).replace("\r\n", "\n").replace("\ufeff", "") if path else None
    return f"{text}\n".encode("ascii", "replace") if text else None


def _read(what: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise GpuyardError(f"cannot read {what} from {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES or not (text := decode(data).strip()):
        raise GpuyardError(f"{what}, in {path}, is empty or larger than {MAX_BYTES // 2**20} MiB")
    return text
