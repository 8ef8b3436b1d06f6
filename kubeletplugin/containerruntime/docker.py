"""Configures Docker, through its `daemon.json`."""

from pathlib import Path
from typing import Any

import aiohttp

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime.base import ConfigNotLoaded, ContainerRuntime, DesiredConfig
from gpuyard.kubeletplugin.containerruntime.config_edit import Document, Key, find, merged, table_values
from gpuyard.vendors.hardware.host import read_int

_TIMEOUT_SECONDS = 5


class Docker(ContainerRuntime):
    name = "docker"
    default_config = "/etc/docker/daemon.json"
    default_socket = "/var/run/docker.sock"

    def desired_values(self, document: Document, desired: DesiredConfig) -> dict[Key, Any]:
        values: dict[Key, Any] = {("features", "cdi"): True}
        default = find(document, ("runtimes", document.get("default-runtime", "runc"))) or {}
        # A runtime without a path is a containerd shim, whose options do not fit our handlers.
        template = default if "path" in default else {}
        for name, program in desired.handlers.items():
            existing = find(document, ("runtimes", name)) or {}
            if existing.get("runtimeType"):
                raise GpuyardError(
                    f"{self.config} already has a runtime {name} of another type; rename that one"
                )
            handler = merged({"path": "", "args": []}, template, existing, {"path": program})
            values |= table_values(document, ("runtimes", name), handler)
        if desired.default_handler:
            values["default-runtime",] = desired.default_handler
        return values

    def validate(self, candidate: str, desired: DesiredConfig | None) -> None:
        self._run("--validate", f"--config-file={candidate}")

    async def confirm_running(self, desired: DesiredConfig | None) -> None:
        try:
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(str(self.socket)),
                    timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
                    raise_for_status=True,
                ) as session,
                session.get("http://docker/info") as response,
            ):
                info = await response.json(content_type=None)
        except TimeoutError:
            raise GpuyardError(f"Docker does not answer within {_TIMEOUT_SECONDS} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise GpuyardError(f"Docker does not answer: {error}") from None
        if desired and not desired.handlers.keys() <= set(info.get("Runtimes") or ()):
            raise ConfigNotLoaded(self.config)

    def pid(self) -> int | None:
        """Read the PID file, because the process that listens on Docker's socket is usually systemd."""
        pid = read_int(self.host.path("/run/docker.pid"))
        try:
            program = Path(f"/proc/{pid}/comm").read_text().strip()
        except OSError:
            return None
        # The file may have outlived the daemon, and its number may be another process's by now.
        return pid if program == "dockerd" else None
