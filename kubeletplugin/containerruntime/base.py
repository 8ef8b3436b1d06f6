"""What each runtime's settings should say, and how it is made to check and reload them."""

import asyncio
import os
import signal
import socket
import struct
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime import config_edit, cri
from gpuyard.kubeletplugin.containerruntime.config_edit import Document, Key, find, merged, table_settings
from gpuyard.kubeletplugin.storage.atomic import TEMPORARY_SUFFIX, publish_file
from gpuyard.vendors.hardware.host import Host, read_int, resolve

TRIAL_SUFFIX = ".candidate"

_PRIVATE = 0o600  # A file may hold a registry's password.
_COMMAND_SECONDS = 90
_HOOKS = "/run/containers/oci/hooks.d"


@dataclass(frozen=True)
class DesiredConfig:
    handlers: Mapping[str, str] = field(default_factory=dict)
    """With each one's program on the host."""
    default: str | None = None
    hook: str | None = None


class ConfigNotLoaded(GpuyardError):
    """The daemon answers, but does not run with the settings of its file."""

    def __init__(self, config: str) -> None:
        super().__init__(f"it runs with other settings; is {config} the file that it reads?")


class ContainerRuntime(ABC):
    """One file of settings, and the daemon that reads it."""

    name: ClassVar[str]
    usual: ClassVar[tuple[str, str]]
    """The file and the socket."""
    restarts: ClassVar[bool] = True
    """Whether the daemon has to be restarted or reloaded after an edit."""

    def __init__(self, host: Host, config: str | None = None, socket: str | None = None) -> None:
        self.host, self.config, self.given_socket = host, config or self.usual[0], socket

    @property
    def _socket(self) -> str:
        return self.given_socket or self.usual[1]

    @property
    def socket(self) -> Path:
        return resolve(self.host.root, self._socket) or self.host.path(self._socket)

    @abstractmethod
    def settings(self, document: Document, wanted: DesiredConfig) -> dict[Key, Any]:
        """The values that its file should have."""

    def still_needed(self, edited: Document, undone: Document) -> dict[Key, Any]:
        """Returns those of our values that somebody's later settings rely on, so that undoing keeps them."""
        return {}

    async def needs_no_edit(self, document: Document, wanted: DesiredConfig) -> str | None:
        """Returns how things stand, if a file that we have never edited can stay as it is."""
        return None

    @abstractmethod
    def check(self, candidate: str, wanted: DesiredConfig | None) -> None:
        """`candidate` is a path on the host. Raises if the daemon's own program refuses that file."""

    @contextmanager
    def trial_file(self, beside: str, data: bytes, role: str = "edited") -> Iterator[str]:
        """Yields a path on the host. It is beside the real file, for its relative imports, and hidden."""
        real = PurePosixPath(beside)
        folder = resolve(self.host.root, str(real.parent)) or self.host.path(str(real.parent))
        publish_file(path := folder / f".{real.name}.{role}{TRIAL_SUFFIX}", data, _PRIVATE)
        try:
            yield f"/{path.relative_to(self.host.root)}"
        finally:
            path.unlink()

    def reload(self) -> None:
        if pid := self.pid():
            os.kill(pid, signal.SIGHUP)

    async def confirm(self, wanted: DesiredConfig | None) -> None:
        """Raises unless it serves, and as wanted."""
        await cri.running_config(self.socket)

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


class Crio(ContainerRuntime):
    """It has CDI on already. The file is a drop-in."""

    name, usual = "crio", ("/etc/crio/crio.conf.d/99-gpuyard.conf", "/var/run/crio/crio.sock")

    def settings(self, document: Document, wanted: DesiredConfig) -> dict[Key, Any]:
        earlier, later = self._others()
        layers, section = [*earlier, document, *later], ("crio", "runtime")

        def effective(*key: str, among: list[Document] = layers) -> Any:
            """A later file's table replaces an earlier one's as a whole."""
            return next(filter(None, (find(layer, (*section, *key)) for layer in reversed(among))), None)

        usual = effective("default_runtime") or ("crun" if effective("runtimes", "crun") else "runc")
        model = effective("runtimes", usual) or {}
        if model.get("runtime_type", "oci") not in ("oci", ""):  # A virtual machine's settings do not fit.
            model = effective("runtimes", "crun") or effective("runtimes", "runc") or {}
        found: dict[Key, Any] = {}
        for name, program in wanted.handlers.items():
            if (effective("runtimes", name, among=later) or {}).get("runtime_path", program) != program:
                raise GpuyardError(f"a file that CRI-O reads after {self.config} has its own handler {name}")
            ours = {"runtime_path": program, "runtime_type": "oci"}
            table = merged(model, effective("runtimes", name) or {}, ours)
            found |= table_settings(document, (*section, "runtimes", name), table)
        if wanted.default and effective("default_runtime", among=later) not in (None, wanted.default):
            raise GpuyardError(f"a file that CRI-O reads after {self.config} has its own default_runtime")
        if wanted.hook and _HOOKS not in (
            hooks := effective("hooks_dir") or ["/usr/share/containers/oci/hooks.d"]
        ):
            found[*section, "hooks_dir"] = [*hooks, _HOOKS]
        return found | ({(*section, "default_runtime"): wanted.default} if wanted.default else {})

    def check(self, candidate: str, wanted: DesiredConfig | None) -> None:
        self._run(f"--config={candidate}", "--config-dir=", "config")

    def reload(self) -> None:
        """A signal would not make it read everything."""
        if self.pid():
            self._run("restart", "crio", program="systemctl")

    def _others(self) -> tuple[list[Document], list[Document]]:
        """Returns the files that CRI-O reads before this one, and those that it reads after it."""
        path = self.host.path(self.config)
        if path.name == "crio.conf":
            earlier, later = [], sorted(path.with_name("crio.conf.d").glob("[!.]*"))
        else:
            drop_ins = sorted(path.parent.glob("[!.]*"))
            earlier = [path.parent.with_name("crio.conf"), *(p for p in drop_ins if p < path)]
            later = [p for p in drop_ins if p > path and p.name != path.name + TEMPORARY_SUFFIX]
        return self._read_all(earlier), self._read_all(later)

    def _read_all(self, paths: list[Path]) -> list[Document]:
        resolved = (resolve(self.host.root, str(path.relative_to(self.host.root))) for path in paths)
        return [config_edit.read(path) for path in resolved if path and path.is_file()]


class CrioHook(Crio):
    """CRI-O watches this folder."""

    name, usual = "crio-hook", (f"{_HOOKS}/oci-nvidia-hook.json", Crio.usual[1])
    restarts = False

    def settings(self, document: Document, wanted: DesiredConfig) -> dict[Key, Any]:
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

    def check(self, candidate: str, wanted: DesiredConfig | None) -> None:
        """It has no checker for these."""

    def reload(self) -> None:
        """None is needed."""


class Docker(ContainerRuntime):
    name, usual = "docker", ("/etc/docker/daemon.json", "/var/run/docker.sock")

    def settings(self, document: Document, wanted: DesiredConfig) -> dict[Key, Any]:
        found: dict[Key, Any] = {("features", "cdi"): True}
        model = find(document, ("runtimes", document.get("default-runtime", "runc"))) or {}
        for name, program in wanted.handlers.items():
            present = find(document, ("runtimes", name)) or {}
            if present.get("runtimeType"):
                raise GpuyardError(f"{self.config} has a runtime {name} of another type, which is left")
            # A runtime with no path is a shim, whose options do not fit.
            table = merged({"path": "", "args": []}, model if "path" in model else {}, present)
            found |= table_settings(document, ("runtimes", name), table | {"path": program})
        return found | ({("default-runtime",): wanted.default} if wanted.default else {})

    def check(self, candidate: str, wanted: DesiredConfig | None) -> None:
        self._run("--validate", f"--config-file={candidate}")

    async def confirm(self, wanted: DesiredConfig | None) -> None:
        import httpx

        try:
            async with httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(uds=str(self.socket))) as client:
                runtimes = (await client.get("http://docker/info")).raise_for_status().json().get("Runtimes")
        except (httpx.HTTPError, ValueError) as error:
            raise GpuyardError(f"it does not answer: {error}") from None
        if wanted and not wanted.handlers.keys() <= set(runtimes or ()):
            raise ConfigNotLoaded(self.config)

    def pid(self) -> int | None:
        """Its socket is usually systemd's. A file may outlive its process, so the name is checked."""
        pid = read_int(self.host.path("/run/docker.pid"))
        with suppress(OSError):
            return pid if Path(f"/proc/{pid}/comm").read_text().strip() == "dockerd" else None
        return None


async def settle(runtime: ContainerRuntime, wanted: DesiredConfig | None, seconds: float) -> None:
    """After a reload. containerd ends on its signal, and the init system starts it again."""
    deadline = asyncio.get_running_loop().time() + seconds
    while True:
        await asyncio.sleep(0.5)
        try:
            return await runtime.confirm(wanted)
        except GpuyardError:
            if asyncio.get_running_loop().time() > deadline:
                raise
