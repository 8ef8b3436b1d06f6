"""Parses and checks the `--otlp-*` flags of `gpuyard agent`."""

import re
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from urllib.parse import urlsplit

import typer

from gpuyard.api.endpoints import endpoint_error
from gpuyard.kubeletplugin.config import OtlpSettings


class Protocol(StrEnum):
    HTTP = "http"
    GRPC = "grpc"


def headers(items: Sequence[str], protocol: Protocol) -> dict[str, Path]:
    """No error quotes a whole item, in case it has the secret value in place of a file."""
    found: dict[str, Path] = {}
    for item in items:
        name, _, file = item.partition("=")
        if not (re.fullmatch("[!#$%&'*+.^_`|~0-9A-Za-z-]+", name) and file.startswith(("/", "./"))):
            raise _bad_flag("header", "give NAME=FILE, where the file starts with / or ./ and has the value")
        if protocol is Protocol.GRPC and not re.fullmatch(r"(?!grpc-)[0-9a-z_.-]+(?<!-bin)", name.lower()):
            raise _bad_flag("header", f"gRPC does not allow the name {name}")
        if name.lower() in map(str.lower, found):
            raise _bad_flag("header", f"{name} is given twice")
        found[name] = Path(file).absolute()
    return found


def checked(settings: OtlpSettings) -> OtlpSettings:
    """Return the settings unchanged, or raise if the flags contradict each other."""
    if error := endpoint_error(settings.endpoint):
        raise _bad_flag("endpoint", f"it {error}")
    tls_flags = {
        "ca": settings.ca_file,
        "client-cert": settings.certificate,
        "client-key": settings.key,
        "server-name": settings.server_name,
        "insecure-skip-verify": settings.skip_verify,
    }
    given = [flag for flag, value in tls_flags.items() if value]
    if given and urlsplit(settings.endpoint).scheme == "http":
        raise _bad_flag(given[0], "it needs an https:// endpoint")
    if bool(settings.certificate) != bool(settings.key):
        raise _bad_flag("client-cert", "give both it and --otlp-client-key, or neither")
    if settings.skip_verify and (settings.ca_file or settings.grpc):
        other = "--otlp-ca" if settings.ca_file else "gRPC, which always verifies the server"
        raise _bad_flag("insecure-skip-verify", f"it cannot be combined with {other}")
    return settings


def _bad_flag(flag: str, why: str) -> typer.BadParameter:
    return typer.BadParameter(why, param_hint=f"--otlp-{flag}")
