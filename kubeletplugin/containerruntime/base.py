"""`ContainerRuntime`: what the reconciler needs to know about containerd, CRI-O or Docker."""

import os
import signal
import socket
import struct
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime import cri
from gpuyard.kubeletplugin.containerruntime.config_edit import Document, Key
from gpuyard.kubeletplugin.storage.atomic import publish_file
from gpuyard.vendors.hardware.host import Host, resolve

CANDIDATE_SUFFIX = ".candidate"

_OWNER_ONLY = 0o600  # A config file may contain a registry's password.
_COMMAND_TIMEOUT_SECONDS = 90
_PEER_CREDENTIALS = struct.Struct("3i")  # struct ucred has a pid, a uid and a gid.


@dataclass(frozen=True)
class DesiredConfig:
    """What to configure in addition to turning CDI on."""

    handlers: Mapping[str, str] = field(default_factory=dict)
    """The runtime handlers to add, each with the path of its program on the host."""
    default_handler: str | None = None
    prestart_hook: str | None = None


class RuntimeStatus(StrEnum):
    CONFIGURED = "configured"
    RESTORED = "restored"
    UNTOUCHED = "left alone"
    NOT_RUNNING = "does not run here"
    NO_KUBELET = "left alone, as it serves no kubelet"


class ConfigNotLoaded(GpuyardError):
    """The daemon responds, but it does not run with the settings that its config file has."""

    def __init__(self, config: str) -> None:
        super().__init__(f"the runtime runs with other settings; is {config} the file that it reads?")


class ContainerRuntime(ABC):
    """One config file, and the daemon that reads it. Paths given as strings are paths on the host."""

    name: ClassVar[str]
    default_config: ClassVar[str]
    default_socket: ClassVar[str]
    needs_reload: ClassVar[bool] = True
    """Whether the daemon has to be restarted or reloaded after an edit."""

    def __init__(self, host: Host, config: str | None = None, socket: str | None = None) -> None:
        self.host = host
        self.config = config or self.default_config
        self.socket_override = socket

    @property
    def socket(self) -> Path:
        return self.local_path(self.socket_override or self.default_socket)

    def local_path(self, host_path: str) -> Path:
        """Return where this process finds a path of the host, whether or not the file exists."""
        return resolve(self.host.root, host_path) or self.host.path(host_path)

    @abstractmethod
    def desired_values(self, document: Document, desired: DesiredConfig) -> dict[Key, Any]:
        """Return the values that the config file, whose content is `document`, should have."""

    def values_to_keep(self, edited: Document, undone: Document) -> dict[Key, Any]:
        """Return those of our values that someone's later settings rely on, so that undoing keeps them."""
        return {}

    async def status_without_edit(self, document: Document, desired: DesiredConfig) -> RuntimeStatus | None:
        """Return the status if a file that we have never edited can stay as it is, and otherwise None."""
        return None

    @abstractmethod
    def validate(self, candidate: str, desired: DesiredConfig | None) -> None:
        """Raise GpuyardError if the daemon's own program rejects the config file at `candidate`."""

    @contextmanager
    def candidate_file(self, original: str, data: bytes, role: str = "edited") -> Iterator[str]:
        """Write a hidden temporary file, and yield its path on the host.

        It lies beside `original`, so that its relative imports find the same files.
        """
        original_path = PurePosixPath(original)
        path = self.local_path(str(original_path.parent)) / f".{original_path.name}.{role}{CANDIDATE_SUFFIX}"
        publish_file(path, data, _OWNER_ONLY)
        try:
            yield f"/{path.relative_to(self.host.root)}"
        finally:
            path.unlink()

    def reload(self) -> None:
        if pid := self.pid():
            os.kill(pid, signal.SIGHUP)

    async def confirm_running(self, desired: DesiredConfig | None) -> None:
        """Raise GpuyardError if the daemon does not respond, and ConfigNotLoaded if it lacks our settings."""
        await cri.running_config(self.socket)

    def pid(self) -> int | None:
        """Return the ID of the process that listens on the socket, or None if the daemon does not run."""
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(str(self.socket))
                credentials = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size
                )
        except OSError:
            return None
        pid: int = _PEER_CREDENTIALS.unpack(credentials)[0]
        if pid <= 1:
            path = self.socket_override or self.default_socket
            raise GpuyardError(f"the process behind {path} cannot be seen from here, or is the init system")
        return pid

    def _run(self, *arguments: str, program: str | None = None) -> str:
        """Run a program in the daemon's root, and return its output. The default is the daemon's program."""
        process = Path(f"/proc/{self.pid()}")
        # The link ends in " (deleted)" if the package has been upgraded since the daemon started.
        program = program or str((process / "exe").readlink()).removesuffix(" (deleted)")
        root = process / "root"
        chroot = [] if root.samefile("/") else ["chroot", str(root)]
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "SYSTEMD_IGNORE_CHROOT": "1"}
        try:
            finished = subprocess.run(
                [*chroot, program, *arguments],
                capture_output=True,
                env=environment,
                timeout=_COMMAND_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise GpuyardError(f"{program} did not end within {_COMMAND_TIMEOUT_SECONDS} s") from None
        if finished.returncode:
            error_output = " ".join(finished.stderr.decode(errors="replace").split())
            raise GpuyardError(f"{program} says: {error_output[-500:]}")
        return finished.stdout.decode(errors="replace")
