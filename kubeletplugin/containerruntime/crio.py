"""Configures CRI-O. It always has CDI on, so only handlers and a prestart hook are added."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime import config_edit
from gpuyard.kubeletplugin.containerruntime.base import ContainerRuntime, DesiredConfig
from gpuyard.kubeletplugin.containerruntime.config_edit import Document, Key, find, merged, table_values
from gpuyard.kubeletplugin.storage.atomic import TEMPORARY_SUFFIX
from gpuyard.vendors.hardware.host import resolve
from gpuyard.vendors.registry import vendor_profiles

_SECTION = ("crio", "runtime")
_OUR_HOOKS_FOLDER = "/run/containers/oci/hooks.d"
_DEFAULT_HOOKS_FOLDER = "/usr/share/containers/oci/hooks.d"


class Crio(ContainerRuntime):
    """Our settings go into a drop-in file of their own."""

    name = "crio"
    default_config = "/etc/crio/crio.conf.d/99-gpuyard.conf"
    default_socket = "/var/run/crio/crio.sock"

    def desired_values(self, document: Document, desired: DesiredConfig) -> dict[Key, Any]:
        earlier, later = self._other_files()
        files = [*earlier, document, *later]
        values: dict[Key, Any] = {}
        for name, program in desired.handlers.items():
            if (_effective(later, "runtimes", name) or {}).get("runtime_path", program) != program:
                raise GpuyardError(f"a file that CRI-O reads after {self.config} has its own handler {name}")
            existing = _effective(files, "runtimes", name) or {}
            handler = merged(
                _template_handler(files), existing, {"runtime_path": program, "runtime_type": "oci"}
            )
            values |= table_values(document, (*_SECTION, "runtimes", name), handler)
        if desired.prestart_hook:
            hook_folders = _effective(files, "hooks_dir") or [_DEFAULT_HOOKS_FOLDER]
            if _OUR_HOOKS_FOLDER not in hook_folders:
                values[*_SECTION, "hooks_dir"] = [*hook_folders, _OUR_HOOKS_FOLDER]
        if desired.default_handler:
            if _effective(later, "default_runtime") not in (None, desired.default_handler):
                raise GpuyardError(f"a file that CRI-O reads after {self.config} has its own default_runtime")
            values[*_SECTION, "default_runtime"] = desired.default_handler
        return values

    def validate(self, candidate: str, desired: DesiredConfig | None) -> None:
        self._run(f"--config={candidate}", "--config-dir=", "config")

    def reload(self) -> None:
        """Restart CRI-O, because on SIGHUP it reloads only some of its settings."""
        if self.pid():
            self._run("restart", "crio", program="systemctl")

    def _other_files(self) -> tuple[list[Document], list[Document]]:
        """Return the files that CRI-O reads before ours, and those that it reads after ours."""
        ours = self.host.path(self.config)
        if ours.name == "crio.conf":
            return [], self._read_all(sorted(ours.with_name("crio.conf.d").glob("[!.]*")))
        drop_ins = sorted(ours.parent.glob("[!.]*"))
        earlier = [ours.parent.with_name("crio.conf"), *(path for path in drop_ins if path < ours)]
        later = [path for path in drop_ins if path > ours and path.name != ours.name + TEMPORARY_SUFFIX]
        return self._read_all(earlier), self._read_all(later)

    def _read_all(self, paths: list[Path]) -> list[Document]:
        resolved = (resolve(self.host.root, str(path.relative_to(self.host.root))) for path in paths)
        return [config_edit.read(path) for path in resolved if path and path.is_file()]


def _effective(files: Sequence[Document], *key: str) -> Any:
    """Return the last file's value of a setting. A later table replaces an earlier one as a whole."""
    for document in reversed(files):
        if value := find(document, (*_SECTION, *key)):
            return value
    return None


def _template_handler(files: Sequence[Document]) -> Document:
    """Return the handler whose settings ours copy: the default one, unless that runs virtual machines."""
    crun = _effective(files, "runtimes", "crun")
    default_name = _effective(files, "default_runtime") or ("crun" if crun else "runc")
    default: Document = _effective(files, "runtimes", default_name) or {}
    if default.get("runtime_type", "oci") in ("oci", ""):
        return default
    return crun or _effective(files, "runtimes", "runc") or {}


def _hook_file_name() -> str:
    """Use the name that the vendor's own installer uses, so that a node never runs the hook twice."""
    names = (profile.upstream.oci_hook_file for profile in vendor_profiles().values())
    return next(filter(None, names), "gpuyard.json")


class CrioHook(Crio):
    """The prestart hook's own file. CRI-O watches its folder, so a change needs no restart."""

    name = "crio-hook"
    default_config = f"{_OUR_HOOKS_FOLDER}/{_hook_file_name()}"
    needs_reload = False

    def desired_values(self, document: Document, desired: DesiredConfig) -> dict[Key, Any]:
        if not desired.prestart_hook:
            return {}
        program = PurePosixPath(desired.prestart_hook)
        path = f"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:{program.parent}"
        return {
            ("version",): "1.0.0",
            ("hook",): {"path": desired.prestart_hook, "args": [program.name, "prestart"], "env": [path]},
            ("when",): {"always": True},
            ("stages",): ["prestart"],
        }

    def validate(self, candidate: str, desired: DesiredConfig | None) -> None:
        """CRI-O has no command that checks a hook's file."""

    def reload(self) -> None:
        """CRI-O notices the change by itself."""
