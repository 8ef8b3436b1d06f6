"""The agent's flags for health and for OTLP, checked and put together."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from urllib.parse import urlsplit

import typer

from gpuyard.api.endpoints import endpoint_error
from gpuyard.api.health import XidClass
from gpuyard.kubeletplugin.config import OtlpSettings


class Protocol(StrEnum):
    HTTP = "http"
    GRPC = "grpc"


def xids(lists: Mapping[XidClass, str]) -> dict[int, XidClass]:
    found: dict[int, XidClass] = {}
    for blame, text in lists.items():
        for item in text.replace(",", " ").split():
            if not re.fullmatch("[1-9][0-9]{0,2}", item):
                raise typer.BadParameter(
                    f"{item!r:.20} is not an Xid from 1 to 999", param_hint=f"--{blame}-xids"
                )
            if found.setdefault(int(item), blame) is not blame:
                raise typer.BadParameter(
                    f"{item} is in --{found[int(item)]}-xids too", param_hint=f"--{blame}-xids"
                )
    return found


def headers(items: Sequence[str], protocol: Protocol) -> dict[str, Path]:
    """No refusal quotes an item, in case it has the value in place of a file."""
    found: dict[str, Path] = {}
    for name, _, file in (item.partition("=") for item in items):
        if not (re.fullmatch("[!#$%&'*+.^_`|~0-9A-Za-z-]+", name) and file.startswith(("/", "./"))):
            raise _refusal("header", "give NAME=FILE, where the file starts with / or ./ and has the value")
        if protocol is Protocol.GRPC and not re.fullmatch(r"(?!grpc-)[0-9a-z_.-]+(?<!-bin)", name.lower()):
            raise _refusal("header", f"gRPC does not allow the name {name}")
        if name.lower() in map(str.lower, found):
            raise _refusal("header", f"{name} is given twice")
        found[name] = Path(file).absolute()
    return found


def checked(settings: OtlpSettings) -> OtlpSettings:
    if flaw := endpoint_error(settings.endpoint):
        raise _refusal("endpoint", f"it {flaw}")
    tls = {
        "ca": settings.ca_file,
        "client-cert": settings.certificate,
        "client-key": settings.key,
        "server-name": settings.server_name,
        "insecure-skip-verify": settings.skip_verify,
    }
    if urlsplit(settings.endpoint).scheme == "http" and any(tls.values()):
        raise _refusal(next(flag for flag, value in tls.items() if value), "it needs an https:// endpoint")
    if bool(settings.certificate) != bool(settings.key):
        raise _refusal("client-cert", "it goes together with --otlp-client-key")
    if settings.skip_verify and (settings.ca_file or settings.grpc):
        other = "--otlp-ca" if settings.ca_file else "gRPC, which always verifies the server"
        raise _refusal("insecure-skip-verify", f"it cannot be combined with {other}")
    return settings


def _refusal(flag: str, why: str) -> typer.BadParameter:
    return typer.BadParameter(why, param_hint=f"--otlp-{flag}")
