"""Listens on and dials the Unix sockets over which the kubelet and its plugins speak gRPC."""

import socket
from pathlib import Path
from urllib.parse import quote

import grpc

from gpuyard.api.errors import GpuyardError

MAX_PATH_BYTES = 107


def address(path: Path) -> str:
    """Return the socket's gRPC address, or raise if the path is too long for a socket."""
    if len(bytes(path)) > MAX_PATH_BYTES:
        raise GpuyardError(
            f"{path} is too long for a socket ({MAX_PATH_BYTES} bytes); use a shorter kubelet root"
        )
    return f"unix://{quote(str(path))}"


def listen(server: grpc.aio.Server, path: Path) -> None:
    path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
    try:
        server.add_insecure_port(address(path))
    except RuntimeError:
        raise GpuyardError(f"cannot make a socket in {path.parent}; is it writable?") from None


def dial(path: Path) -> grpc.aio.Channel:
    options = (
        # The default authority is derived from the path, which Go's server refuses.
        ("grpc.default_authority", "localhost"),
        # A shared subchannel pool would carry one channel's back-off over to the next.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_receive_message_length", 16 * 2**20),
    )
    return grpc.aio.insecure_channel(address(path), options)


def socket_identity(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the socket is recreated, or None if there is no socket."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def is_abandoned(path: Path) -> bool:
    """Return whether the socket is missing, or no process listens on it."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return False
