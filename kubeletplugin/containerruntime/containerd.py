"""What containerd's settings should say, and the proof that an edit changes nothing else."""

import posixpath
import re
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomlkit

from gpuyard.api.errors import GpuyardError
from gpuyard.kubeletplugin.containerruntime import config_edit, cri
from gpuyard.kubeletplugin.containerruntime.base import (
    TRIAL_SUFFIX,
    ConfigNotLoaded,
    ContainerRuntime,
    DesiredConfig,
)
from gpuyard.kubeletplugin.containerruntime.config_edit import (
    Document,
    Key,
    find,
    leaves,
    merged,
    table_settings,
)
from gpuyard.vendors.hardware.host import resolve

# The CRI plugin has another name from version 3 of the file on.
_PLUGINS = {2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
_RUNTIMES, _DEFAULT = ("containerd", "runtimes"), ("containerd", "default_runtime_name")
_RUNC = "io.containerd.runc.v2"


class Containerd(ContainerRuntime):
    """Its main file is edited: before 2.1, a drop-in would replace the whole of the CRI plugin's section."""

    name, usual = "containerd", ("/etc/containerd/config.toml", "/run/containerd/containerd.sock")

    def settings(self, document: Document, wanted: DesiredConfig) -> dict[Key, Any]:
        plugin = self._plugin(document)
        found: dict[Key, Any] = {("version",): document.get("version", 2), (*plugin, "enable_cdi"): True}
        if not wanted.handlers:
            return found
        section, key = self._section(document), (*plugin, *_RUNTIMES)
        runtimes = find(section, _RUNTIMES) or {}
        # Naming any runtime drops the built-in one.
        if not runtimes or (_default_name(section) == "runc" and "runc" not in runtimes):
            found[*key, "runc"] = {"runtime_type": _RUNC}
        for name, program in wanted.handlers.items():
            present = runtimes.get(name, {})
            if not _is_runc(present):
                kind = present["runtime_type"]
                raise GpuyardError(f"{self.config} has a handler {name} of the type {kind}, which is left")
            table = merged({"runtime_type": _RUNC}, _model(section), present)
            # containerd takes the option's name in other letter cases too.
            spellings = [option for option in table.get("options", {}) if option.lower() == "binaryname"]
            table = merged(table, {"options": dict.fromkeys(spellings or ["BinaryName"], program)})
            found |= table_settings(document, (*key, name), table)
        return found | ({(*plugin, *_DEFAULT): wanted.default} if wanted.default else {})

    def still_needed(self, edited: Document, undone: Document) -> dict[Key, Any]:
        if not (undone.get("plugins") and isinstance(edited.get("version"), int)):
            return {}
        found: dict[Key, Any] = {("version",): edited["version"]}
        plugin = _plugin_key(edited["version"])
        section = find(undone, plugin) or {}
        runtimes, name = find(section, _RUNTIMES), _default_name(section)
        if (runtimes or name != "runc") and name not in (runtimes or ()):
            found[*plugin, *_RUNTIMES, name] = find(edited, (*plugin, *_RUNTIMES, name))
        return found

    async def needs_no_edit(self, document: Document, wanted: DesiredConfig) -> str | None:
        """From 2.0 on, CDI is on unless a file turns it off."""
        disabled = document.get("disabled_plugins")
        if isinstance(disabled, list) and any(name in disabled for name in ("cri", _PLUGINS[2])):
            return "left alone, as it serves no kubelet"
        sections = (find(document, ("plugins", name, "enable_cdi")) for name in _PLUGINS.values())
        if not wanted.handlers and False not in sections:
            with suppress(GpuyardError):
                return "configured" if (await cri.running_config(self.socket)).get("enableCDI") else None
        return None

    def check(self, candidate: str, wanted: DesiredConfig | None) -> None:
        """Its own program merges the imports and fills in the defaults, so its dump shows what would hold."""
        files = self._files(config_edit.read(self.host.path(candidate)))
        after = self._dump(candidate) if next(iter(files)) == self.config else self._dump_of(files, candidate)
        section, refusal = find(after, self._plugin(after)) or {}, f"an edit of {self.config} would"
        default = _default_name(section)
        if default not in (find(section, _RUNTIMES) or [default]) and not _legacy(section):
            raise GpuyardError(f"{refusal} leave it without its default runtime {default}")
        if not wanted:
            return
        last = [name for name, file in files.items() if _sections(file)][-1]
        if _lacks(section.get("enable_cdi"), section, wanted):
            raise GpuyardError(
                f"{refusal} not take effect, as {last} overrides it; set runtime.containerd.config to that"
            )
        # An earlier edit's handlers are in our file too, and go with the toolkit.
        path = resolve(self.host.root, self.config)
        present = config_edit.read(path) if path else {}
        handlers = {
            *wanted.handlers,
            *(name for ours in _sections(present) for name in find(ours, _RUNTIMES) or ()),
        }
        before = self._dump_of(self._files(present), self.config if path else None)
        if lost := _lost(before, after, handlers):
            raise GpuyardError(f"{refusal} drop {lost}; set runtime.containerd.config to the file with it")

    async def confirm(self, wanted: DesiredConfig | None) -> None:
        running = await cri.running_config(self.socket)
        if wanted and _lacks(running.get("enableCDI"), running, wanted):
            raise ConfigNotLoaded(self.config)

    def _dump(self, config: str) -> Document:
        return config_edit.parse(self._run(f"--config={config}", "config", "dump").encode(), "its dump")

    def _dump_of(self, files: dict[str, Document], ours: str | None) -> Document:
        """Dumps a copy of the main file that names each import, with the file `ours` in the place of ours."""
        main, *imported = files
        imports = list(filter(None, (ours if self._is_ours(name) else name for name in imported)))
        text = tomlkit.dumps(files[main] | {"imports": imports})
        with self.trial_file(main, text.encode(errors="surrogateescape"), "main") as trial:
            return self._dump(trial)

    def _section(self, document: Document) -> Document:
        """Returns the CRI plugin's settings from all of its files, as 2.1 and later merge them."""
        return merged(*(section for file in self._files(document).values() for section in _sections(file)))

    def _files(self, document: Document) -> dict[str, Document]:
        """Returns the files that the daemon reads, in its order, with `document` in the place of ours."""
        files = self._read_from(self._main_file(), document)
        return files if any(map(self._is_ours, files)) else self._read_from(self.config, document)

    def _main_file(self) -> str:
        """Ours may be a file that the daemon's main one imports."""
        with suppress(OSError):
            process = Path(f"/proc/{self.pid()}")
            if flag := re.search("\0--?c(?:onfig)?[=\0]([^\0]+)", (process / "cmdline").read_text()):
                return posixpath.normpath((process / "cwd").readlink() / flag[1])
        return self.usual[0]

    def _is_ours(self, name: str) -> bool:
        path = resolve(self.host.root, name)
        return name == self.config or bool(path and path == resolve(self.host.root, self.config))

    def _read_from(self, main: str, document: Document) -> dict[str, Document]:
        files, pending = dict[str, Document](), deque([main])
        while pending:
            if (name := pending.popleft()) in files:
                continue
            if self._is_ours(name):
                files[name] = document
            elif path := resolve(self.host.root, name):
                files[name] = config_edit.read(path)
            pending += self._imported(name, files.get(name, {}))
        return files

    def _imported(self, parent: str, document: Document) -> Iterator[str]:
        for entry in document.get("imports", ()):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(parent), entry))
            if "*" not in name:
                yield name
                continue
            found = (path for path in self.host.root.glob(name.lstrip("/")) if path.suffix != TRIAL_SUFFIX)
            matches = {f"/{path.relative_to(self.host.root)}" for path in found}
            if fnmatchcase(self.config, name) and self.config.count("/") == name.count("/"):
                matches.add(self.config)  # It may not exist yet.
            yield from sorted(matches)

    def _plugin(self, document: Document) -> Key:
        version = document.get(
            "version", 1 if document.get("plugins") or document.get("disabled_plugins") else 2
        )
        if not isinstance(version, int) or version < 2:
            raise GpuyardError(f"{self.config} is of version 1; convert it, and set version = 2")
        return _plugin_key(version)


def _plugin_key(version: int) -> Key:
    return "plugins", _PLUGINS[2 if version == 2 else 3]


def _sections(file: Document) -> list[Document]:
    return [section for name in _PLUGINS.values() if (section := find(file, ("plugins", name)))]


def _lost(before: Document, after: Document, handlers: Collection[str]) -> str | None:
    """Returns a setting of one dump that is otherwise in the next, apart from those that we make."""
    for key, value in leaves(before):
        if key == ("imports",) or key[2:] in (("enable_cdi",), _DEFAULT):
            continue
        if key[2:4] == _RUNTIMES:
            # A handler of ours may go, and a dump fills in only the built-in runtime's sandbox mode.
            ours = key[4] in handlers or key[-1] in ("sandbox_mode", "sandboxer")
            if ours or not value:
                continue
        if find(after, key) != value:
            return ".".join(key[2:] if key[0] == "plugins" else key)
    return None


def _default_name(section: Document) -> str:
    return str(find(section, _DEFAULT) or "runc")


def _legacy(section: Document) -> Document | None:
    """Before 2.0, the deprecated table `default_runtime` outranks `default_runtime_name`."""
    table = find(section, ("containerd", "default_runtime")) or {}
    return table if table.get("runtime_type") else None


def _is_runc(runtime: Document) -> bool:
    return str(runtime.get("runtime_type") or _RUNC).startswith("io.containerd.runc.")


def _model(section: Document) -> Document:
    """Returns the default runtime, unless its shim is one such as Kata's, which takes no other program."""
    runtimes = find(section, _RUNTIMES) or {}
    choices = _legacy(section), runtimes.get(_default_name(section)), runtimes.get("runc")
    return next((runtime for runtime in choices if runtime and _is_runc(runtime)), {})


def _lacks(cdi: object, section: Document, wanted: DesiredConfig) -> bool:
    """`section` is from a dump or from the CRI, which spell some keys differently."""
    for name, program in wanted.handlers.items():
        options = find(section, (*_RUNTIMES, name, "options")) or {}
        if program not in (value for option, value in options.items() if option.lower() == "binaryname"):
            return True
    default = find(section, _DEFAULT) or find(section, ("containerd", "defaultRuntimeName"))
    return cdi is False or bool(wanted.default and default != wanted.default)
