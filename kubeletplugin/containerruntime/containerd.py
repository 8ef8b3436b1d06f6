"""Configures containerd, and uses its own `config dump` to prove that an edit changes nothing else."""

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
    CANDIDATE_SUFFIX,
    ConfigNotLoaded,
    ContainerRuntime,
    DesiredConfig,
    RuntimeStatus,
)
from gpuyard.kubeletplugin.containerruntime.config_edit import (
    Document,
    Key,
    find,
    leaves,
    merged,
    table_values,
)
from gpuyard.vendors.hardware.host import resolve

# The CRI plugin's name depends on the version of the config file's format.
_CRI_PLUGIN_NAMES = {2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
# These keys are relative to the CRI plugin's section.
_RUNTIMES_KEY = ("containerd", "runtimes")
_DEFAULT_RUNTIME_KEY = ("containerd", "default_runtime_name")
_RUNC_TYPE = "io.containerd.runc.v2"


class Containerd(ContainerRuntime):
    """The main file is edited, because before 2.1 a drop-in would replace the CRI plugin's whole section."""

    name = "containerd"
    default_config = "/etc/containerd/config.toml"
    default_socket = "/run/containerd/containerd.sock"

    def desired_values(self, document: Document, desired: DesiredConfig) -> dict[Key, Any]:
        plugin_key = self._plugin_key(document)
        values: dict[Key, Any] = {("version",): document.get("version", 2), (*plugin_key, "enable_cdi"): True}
        if not desired.handlers:
            return values
        section = self._merged_cri_section(document)
        runtimes_key = (*plugin_key, *_RUNTIMES_KEY)
        runtimes = find(section, _RUNTIMES_KEY) or {}
        # As soon as the file names any runtime, containerd drops its built-in runc.
        if not runtimes or (_default_runtime_name(section) == "runc" and "runc" not in runtimes):
            values[*runtimes_key, "runc"] = {"runtime_type": _RUNC_TYPE}
        for name, program in desired.handlers.items():
            existing = runtimes.get(name, {})
            if not _uses_runc_shim(existing):
                raise GpuyardError(
                    f"{self.config} already has a handler {name} of the type {existing['runtime_type']}; "
                    "rename that one"
                )
            handler = merged({"runtime_type": _RUNC_TYPE}, _template_handler(section), existing)
            options = _binary_name_options(handler.get("options", {})) or ["BinaryName"]
            handler = merged(handler, {"options": dict.fromkeys(options, program)})
            values |= table_values(document, (*runtimes_key, name), handler)
        if desired.default_handler:
            values[*plugin_key, *_DEFAULT_RUNTIME_KEY] = desired.default_handler
        return values

    def values_to_keep(self, edited: Document, undone: Document) -> dict[Key, Any]:
        """If others have added settings, keep the format's version and the default runtime's handler."""
        if not (undone.get("plugins") and isinstance(edited.get("version"), int)):
            return {}
        values: dict[Key, Any] = {("version",): edited["version"]}
        plugin_key = _plugin_key_of_version(edited["version"])
        section = find(undone, plugin_key) or {}
        runtimes = find(section, _RUNTIMES_KEY) or {}
        default = _default_runtime_name(section)
        uses_built_in_runc = default == "runc" and not runtimes
        if default not in runtimes and not uses_built_in_runc:
            key = (*plugin_key, *_RUNTIMES_KEY, default)
            values[key] = find(edited, key)
        return values

    async def status_without_edit(self, document: Document, desired: DesiredConfig) -> RuntimeStatus | None:
        disabled = document.get("disabled_plugins")
        if isinstance(disabled, list) and any(name in disabled for name in ("cri", _CRI_PLUGIN_NAMES[2])):
            return RuntimeStatus.NO_KUBELET
        # From containerd 2.0 on, CDI is on unless a file turns it off.
        cdi_settings = [
            find(document, ("plugins", name, "enable_cdi")) for name in _CRI_PLUGIN_NAMES.values()
        ]
        if not desired.handlers and False not in cdi_settings:
            with suppress(GpuyardError):
                if (await cri.running_config(self.socket)).get("enableCDI"):
                    return RuntimeStatus.CONFIGURED
        return None

    def validate(self, candidate: str, desired: DesiredConfig | None) -> None:
        """containerd's dump merges the imports and fills in the defaults, so it shows what would apply."""
        files = self._config_files(config_edit.read(self.host.path(candidate)))
        ours_is_main = next(iter(files)) == self.config
        after = self._dump(candidate) if ours_is_main else self._dump_with(files, candidate)
        section = find(after, self._plugin_key(after)) or {}
        default = _default_runtime_name(section)
        runtimes = find(section, _RUNTIMES_KEY)
        if runtimes and default not in runtimes and not _deprecated_default_runtime(section):
            raise GpuyardError(
                f"an edit of {self.config} would leave it without its default runtime {default}"
            )
        if not desired:
            return
        if not _has_desired_settings(section.get("enable_cdi"), section, desired):
            overriding = [name for name, document in files.items() if _cri_sections(document)][-1]
            raise GpuyardError(
                f"an edit of {self.config} would not take effect, as {overriding} overrides it; "
                "set runtime.containerd.config to that file"
            )

        path = resolve(self.host.root, self.config)
        current = config_edit.read(path) if path else {}
        # Our file also has the handlers of an earlier edit, which may go when the toolkit goes.
        our_handlers = set(desired.handlers)
        for current_section in _cri_sections(current):
            our_handlers.update(find(current_section, _RUNTIMES_KEY) or ())
        before = self._dump_with(self._config_files(current), self.config if path else None)
        if lost := _first_lost_setting(before, after, our_handlers):
            raise GpuyardError(
                f"an edit of {self.config} would drop {lost}; "
                "set runtime.containerd.config to the file that has that setting"
            )

    async def confirm_running(self, desired: DesiredConfig | None) -> None:
        running = await cri.running_config(self.socket)
        if desired and not _has_desired_settings(running.get("enableCDI"), running, desired):
            raise ConfigNotLoaded(self.config)

    def _dump(self, config: str) -> Document:
        output = self._run(f"--config={config}", "config", "dump")
        return config_edit.parse(output.encode(), "the output of containerd config dump")

    def _dump_with(self, files: dict[str, Document], replacement: str | None) -> Document:
        """Dump a copy of the main file that lists each import, with `replacement` in the place of ours."""
        main, *imported = files
        imports = [replacement if self._is_ours(name) else name for name in imported]
        text = tomlkit.dumps(files[main] | {"imports": list(filter(None, imports))})
        with self.candidate_file(main, text.encode(errors="surrogateescape"), "main") as copy:
            return self._dump(copy)

    def _merged_cri_section(self, document: Document) -> Document:
        """Merge the CRI plugin's settings from all files, as containerd 2.1 and later do."""
        files = self._config_files(document).values()
        return merged(*(section for file in files for section in _cri_sections(file)))

    def _config_files(self, our_document: Document) -> dict[str, Document]:
        """Return the files that the daemon reads, in its order. Ours is given `our_document` as content."""
        files = self._read_with_imports(self._main_file(), our_document)
        if any(map(self._is_ours, files)):
            return files
        return self._read_with_imports(self.config, our_document)

    def _main_file(self) -> str:
        """Return the file that the daemon was started with. Ours may be only one that this imports."""
        with suppress(OSError):
            process = Path(f"/proc/{self.pid()}")
            if flag := re.search("\0--?c(?:onfig)?[=\0]([^\0]+)", (process / "cmdline").read_text()):
                return posixpath.normpath((process / "cwd").readlink() / flag[1])
        return self.default_config

    def _is_ours(self, name: str) -> bool:
        path = resolve(self.host.root, name)
        return name == self.config or bool(path and path == resolve(self.host.root, self.config))

    def _read_with_imports(self, main: str, our_document: Document) -> dict[str, Document]:
        files: dict[str, Document] = {}
        pending = deque([main])
        while pending:
            name = pending.popleft()
            if name in files:
                continue
            if self._is_ours(name):
                files[name] = our_document
            elif path := resolve(self.host.root, name):
                files[name] = config_edit.read(path)
            pending += self._expand_imports(name, files.get(name, {}))
        return files

    def _expand_imports(self, importer: str, document: Document) -> Iterator[str]:
        for entry in document.get("imports", ()):
            pattern = posixpath.normpath(posixpath.join(posixpath.dirname(importer), entry))
            if "*" not in pattern:
                yield pattern
                continue
            paths = self.host.root.glob(pattern.lstrip("/"))
            matches = {
                f"/{path.relative_to(self.host.root)}" for path in paths if path.suffix != CANDIDATE_SUFFIX
            }
            if fnmatchcase(self.config, pattern) and self.config.count("/") == pattern.count("/"):
                matches.add(self.config)  # Our file may not exist yet.
            yield from sorted(matches)

    def _plugin_key(self, document: Document) -> Key:
        """A file that names plugins and no version is of version 1. An empty one becomes version 2."""
        names_plugins = document.get("plugins") or document.get("disabled_plugins")
        version = document.get("version", 1 if names_plugins else 2)
        if not isinstance(version, int) or version < 2:
            raise GpuyardError(f"{self.config} is of version 1; convert it, and set version = 2")
        return _plugin_key_of_version(version)


def _plugin_key_of_version(version: int) -> Key:
    return "plugins", _CRI_PLUGIN_NAMES[2 if version == 2 else 3]


def _cri_sections(document: Document) -> list[Document]:
    sections = (find(document, ("plugins", name)) for name in _CRI_PLUGIN_NAMES.values())
    return list(filter(None, sections))


def _first_lost_setting(before: Document, after: Document, our_handlers: Collection[str]) -> str | None:
    """Compare two dumps, and name a setting that has changed although it is not one that we set."""
    for key, value in leaves(before):
        key_in_plugin = key[2:]
        if key == ("imports",) or key_in_plugin in (("enable_cdi",), _DEFAULT_RUNTIME_KEY):
            continue
        if key_in_plugin[:2] == _RUNTIMES_KEY:
            # A dump fills in the sandbox mode only for the built-in runc, so that may seem to be lost.
            is_sandbox_mode = key[-1] in ("sandbox_mode", "sandboxer")
            if key_in_plugin[2] in our_handlers or is_sandbox_mode or not value:
                continue
        if find(after, key) != value:
            return ".".join(key_in_plugin if key[0] == "plugins" else key)
    return None


def _default_runtime_name(section: Document) -> str:
    return str(find(section, _DEFAULT_RUNTIME_KEY) or "runc")


def _deprecated_default_runtime(section: Document) -> Document | None:
    """Before containerd 2.0, the deprecated table `default_runtime` overrides `default_runtime_name`."""
    table = find(section, ("containerd", "default_runtime")) or {}
    return table if table.get("runtime_type") else None


def _uses_runc_shim(handler: Document) -> bool:
    return str(handler.get("runtime_type") or _RUNC_TYPE).startswith("io.containerd.runc.")


def _template_handler(section: Document) -> Document:
    """Return the handler whose settings ours copy.

    That is the default one, unless its shim is one such as Kata's, which cannot run another program.
    """
    runtimes = find(section, _RUNTIMES_KEY) or {}
    choices = (
        _deprecated_default_runtime(section),
        runtimes.get(_default_runtime_name(section)),
        runtimes.get("runc"),
    )
    return next((handler for handler in choices if handler and _uses_runc_shim(handler)), {})


def _binary_name_options(options: Document) -> list[str]:
    """containerd accepts the option BinaryName in any letter case."""
    return [name for name in options if name.lower() == "binaryname"]


def _has_desired_settings(cdi_enabled: object, section: Document, desired: DesiredConfig) -> bool:
    """`section` comes either from a dump or from the CRI's status, which spells some keys in camel case."""
    for name, program in desired.handlers.items():
        options = find(section, (*_RUNTIMES_KEY, name, "options")) or {}
        if all(options[option] != program for option in _binary_name_options(options)):
            return False
    default = find(section, _DEFAULT_RUNTIME_KEY) or find(section, ("containerd", "defaultRuntimeName"))
    if desired.default_handler and default != desired.default_handler:
        return False
    return cdi_enabled is not False
