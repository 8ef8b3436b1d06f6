"""What each runtime's settings should say, and how it is made to check and reload them."""

import asyncio
import os
import signal
import socket
import struct
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.runtimes import cri, documents
from gpuyard.kubeletplugin.runtimes.documents import Document, Key, find
from gpuyard.vendors.host import Host, read_int, resolve

_COMMAND_SECONDS = 90
_HOOKS = "/run/containers/oci/hooks.d"


@dataclass(frozen=True)
class Wanted:
    handlers: Mapping[str, str] = field(default_factory=dict)
    """With each one's program on the host."""
    default: str | None = None
    hook: str | None = None


class Runtime(ABC):
    """One file of settings, and the daemon that reads it."""

    name: ClassVar[str]
    usual: ClassVar[tuple[str, str]]
    """The file and the socket."""

    def __init__(self, host: Host, config: str | None = None, socket: str | None = None) -> None:
        self.host, self.config, self._socket = host, config or self.usual[0], socket or self.usual[1]

    @property
    def socket(self) -> Path:
        return resolve(self.host.root, self._socket) or self.host.path(self._socket)

    @abstractmethod
    def settings(self, document: Document, wanted: Wanted) -> dict[Key, Any]:
        """The values that its file should have."""

    @abstractmethod
    def check(self, candidate: str, wanted: Wanted | None) -> None:
        """`candidate` is a path on the host. Raises if the daemon's own program refuses that file."""

    def reload(self) -> None:
        if pid := self.pid():
            os.kill(pid, signal.SIGHUP)

    async def confirm(self, wanted: Wanted | None) -> None:
        """Raises unless it serves, and as wanted."""
        await cri.settings(self.socket)

    def pid(self) -> int | None:
        """None if it does not run."""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.socket))
            pid: int = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[
                0
            ]
            if pid <= 1:
                raise GpuyardError(f"the process behind {self._socket} cannot be seen, or is the init system")
            return pid
        return None

    def _run(self, *arguments: str, program: str | None = None) -> str:
        """In the daemon's own root, and by default its own program."""
        root = Path(f"/proc/{self.pid()}/root")
        program = program or str(root.with_name("exe").readlink()).removesuffix(" (deleted)")
        enter = [] if root.samefile("/") else ["chroot", str(root)]
        environment = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "SYSTEMD_IGNORE_CHROOT": "1"}
        try:
            done = subprocess.run(
                [*enter, program, *arguments], capture_output=True, env=environment, timeout=_COMMAND_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise GpuyardError(f"{program} did not end within {_COMMAND_SECONDS} s") from None
        if done.returncode:
            raise GpuyardError(
                f"{program} says: {' '.join(done.stderr.decode(errors='replace').split())[-500:]}"
            )
        return done.stdout.decode(errors="replace")


class Containerd(Runtime):
    """Its main file is edited: before 2.1, a drop-in would replace the whole of the CRI plugin's section."""

    name, usual = "containerd", ("/etc/containerd/config.toml", "/run/containerd/containerd.sock")

    def settings(self, document: Document, wanted: Wanted) -> dict[Key, Any]:
        plugin = self._plugin(document)
        found: dict[Key, Any] = {("version",): document.get("version", 2), (*plugin, "enable_cdi"): True}
        runtimes, chosen = (
            (*plugin, "containerd", "runtimes"),
            (*plugin, "containerd", "default_runtime_name"),
        )
        usual = str(find(document, chosen) or "runc")
        model = find(document, (*runtimes, "runc" if usual in wanted.handlers else usual))
        if wanted.handlers and not model:  # Naming any runtime drops the built-in one.
            found[*runtimes, "runc"] = model = {"runtime_type": "io.containerd.runc.v2"}
        for name, program in wanted.handlers.items():
            own = {"runtime_type": "io.containerd.runc.v2"} | deepcopy(model)  # It keeps SystemdCgroup.
            found[*runtimes, name] = own | {"options": own.get("options", {}) | {"BinaryName": program}}
        return found | ({chosen: wanted.default} if wanted.default else {})

    def check(self, candidate: str, wanted: Wanted | None) -> None:
        dumped = documents.parse(self._run(f"--config={candidate}", "config", "dump").encode(), "its dump")
        own = find(dumped, self._plugin(dumped)) or {}
        if wanted and self._lacks(own.get("enable_cdi"), own, wanted):
            raise GpuyardError(
                "it would not take effect, as a file in `imports` has the CRI plugin's section"
            )

    async def confirm(self, wanted: Wanted | None) -> None:
        running = await cri.settings(self.socket)
        if wanted and self._lacks(running.get("enableCDI"), running, wanted):
            raise GpuyardError(f"it runs with other settings; is {self.config} the file that it reads?")

    @staticmethod
    def _lacks(cdi: object, section: Document, wanted: Wanted) -> bool:
        return cdi is False or not wanted.handlers.keys() <= set(
            find(section, ("containerd", "runtimes")) or ()
        )

    def _plugin(self, document: Document) -> Key:
        version = document.get(
            "version", 1 if document.get("plugins") or document.get("disabled_plugins") else 2
        )
        if not isinstance(version, int) or version < 2:
            raise GpuyardError(f"{self.config} is of version 1; convert it, and set version = 2")
        return "plugins", "io.containerd.grpc.v1.cri" if version == 2 else "io.containerd.cri.v1.runtime"


class Crio(Runtime):
    """It has CDI on already. The file is a drop-in."""

    name, usual = "crio", ("/etc/crio/crio.conf.d/99-gpuyard.conf", "/var/run/crio/crio.sock")

    def settings(self, document: Document, wanted: Wanted) -> dict[Key, Any]:
        others, section = self._others(), ("crio", "runtime")

        def effective(*key: str) -> Any:
            return next(filter(None, (find(own, (*section, *key)) for own in reversed(others))), None)

        usual = effective("default_runtime") or ("crun" if effective("runtimes", "crun") else "runc")
        found: dict[Key, Any] = {
            (*section, "runtimes", name): (effective("runtimes", usual) or {})
            | {"runtime_path": program, "runtime_type": "oci"}
            for name, program in wanted.handlers.items()
        }
        if wanted.hook and _HOOKS not in (
            hooks := effective("hooks_dir") or ["/usr/share/containers/oci/hooks.d"]
        ):
            found[*section, "hooks_dir"] = [*hooks, _HOOKS]
        return found | ({(*section, "default_runtime"): wanted.default} if wanted.default else {})

    def check(self, candidate: str, wanted: Wanted | None) -> None:
        self._run(f"--config={candidate}", "--config-dir=", "config")

    def reload(self) -> None:
        """A signal would not make it read everything."""
        if self.pid():
            self._run("restart", "crio", program="systemctl")

    def _others(self) -> list[Document]:
        own = self.host.path(self.config)
        paths = [own.parent.with_name("crio.conf"), *sorted(own.parent.glob("[!.]*"))]
        return [documents.read(p) for p in paths if p.is_file() and p != own]


class CrioHook(Crio):
    """CRI-O watches this folder."""

    name, usual = "crio-hook", (f"{_HOOKS}/oci-nvidia-hook.json", Crio.usual[1])

    def settings(self, document: Document, wanted: Wanted) -> dict[Key, Any]:
        if not wanted.hook:
            return {}
        program = PurePosixPath(wanted.hook)
        path = f"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:{program.parent}"
        hook = {"path": wanted.hook, "args": [program.name, "prestart"], "env": [path]}
        return {
            ("version",): "1.0.0",
            ("hook",): hook,
            ("when",): {"always": True},
            ("stages",): ["prestart"],
        }

    def check(self, candidate: str, wanted: Wanted | None) -> None:
        """It has no checker for these."""

    def reload(self) -> None:
        """None is needed."""


class Docker(Runtime):
    name, usual = "docker", ("/etc/docker/daemon.json", "/var/run/docker.sock")

    def settings(self, document: Document, wanted: Wanted) -> dict[Key, Any]:
        found: dict[Key, Any] = {("features", "cdi"): True}
        found |= {
            ("runtimes", name): {"path": program, "args": []} for name, program in wanted.handlers.items()
        }
        return found | ({("default-runtime",): wanted.default} if wanted.default else {})

    def check(self, candidate: str, wanted: Wanted | None) -> None:
        self._run("--validate", f"--config-file={candidate}")

    async def confirm(self, wanted: Wanted | None) -> None:
        import httpx

        try:
            async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds=str(self.socket))) as client:
                runtimes = (await client.get("http://docker/info")).raise_for_status().json().get("Runtimes")
        except (httpx.HTTPError, ValueError) as error:
            raise GpuyardError(f"it does not answer: {error}") from None
        if wanted and not wanted.handlers.keys() <= set(runtimes or ()):
            raise GpuyardError(f"it runs with other settings; is {self.config} the file that it reads?")

    def pid(self) -> int | None:
        """Its socket is usually systemd's. A file may outlive its process, so the name is checked."""
        pid = read_int(self.host.path("/run/docker.pid"))
        with suppress(OSError):
            return pid if Path(f"/proc/{pid}/comm").read_text().strip() == "dockerd" else None
        return None


async def settle(runtime: Runtime, wanted: Wanted | None, seconds: float) -> None:
    """After a reload. containerd ends on its signal, and the init system starts it again."""
    deadline = asyncio.get_running_loop().time() + seconds
    while True:
        await asyncio.sleep(0.5)
        try:
            return await runtime.confirm(wanted)
        except GpuyardError:
            if asyncio.get_running_loop().time() > deadline:
                raise
