"""Reads another stack's settings, and remembers which of them nothing has read.

Whatever an importer does not know is therefore left over, and cannot be dropped in silence.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gpuyard.api.errors import GpuyardError
from gpuyard.api.fields import LabelKey, LabelValue
from gpuyard.api.json_types import Json
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.credentials import holds_credential
from gpuyard.vendors.importing.document import Document

Keys = tuple[str, ...]
"""A path as a tuple, since a label's key has dots of its own."""

MAX_SETTINGS = 5000
_MAX_SHOWN_PATH = 200
_MAX_CHECKED_KEY = 1024
_LABELS = TypeAdapter(dict[LabelKey, LabelValue])


@dataclass(frozen=True)
class Setting:
    document: Document
    path: str
    """The path as the document spells it."""
    value: Any


def is_empty(value: object) -> bool:
    return value is None or value in ("", [], {})


def scalar_text(value: object) -> str:
    """Return a scalar as Helm would put it into a template."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def flatten(document: Document, tree: Json, prefix: str = "") -> dict[Keys, Setting]:
    """Return each value that is not a mapping. A list is one value, as it is to Helm."""
    flat: dict[Keys, Setting] = {}
    for key, value in tree.items():
        shown = key[:_MAX_SHOWN_PATH]
        # A registry's address may be a key, with its password.
        path = f"{prefix}{'(hidden)' if holds_credential(key[:_MAX_CHECKED_KEY]) else shown}"[
            :_MAX_SHOWN_PATH
        ]
        if isinstance(value, dict):
            flat |= {(key, *keys): inner for keys, inner in flatten(document, value, f"{path}.").items()}
        else:
            flat[key,] = Setting(document, path, value)
    return flat


def overlay(flat: dict[Keys, Setting], layer: dict[Keys, Setting]) -> None:
    """A value replaces all that was at, below or above its path. So a null removes a whole section."""
    parents = {keys[:length] for keys in layer for length in range(1, len(keys))}
    for keys in list(flat):
        if keys in parents or any(keys[:length] in layer for length in range(1, len(keys))):
            del flat[keys]
    flat |= layer
    if layer:
        _check_count(flat, next(iter(layer.values())).document)


def _check_count(flat: Mapping[Keys, Setting], document: Document) -> None:
    if len(flat) > MAX_SETTINGS:
        raise GpuyardError(f"{document.title}: there are more than {MAX_SETTINGS:,} settings")


class Settings:
    """A getter takes a dotted path, and counts the setting as read. An empty value counts as unset."""

    def __init__(self, conversion: Conversion, document: Document, flat: Mapping[Keys, Setting]) -> None:
        """Messages about a setting that is unset, and so has its default, name `document`."""
        self.document = document
        self._conversion = conversion
        self._given = flat
        self._all = {keys: setting for keys, setting in flat.items() if not is_empty(setting.value)}
        for keys in [keys for keys in self._all if keys[-1] == "env"]:
            self._all |= _variables(keys, self._all.pop(keys))
        _check_count(self._all, document)
        self._read = set[Keys]()

    def value(self, path: str, default: Any = None) -> Any:
        """Return the value of any type. For a variable in a list `env`, the path ends in `env.NAME`."""
        keys = _keys(path)
        inner = self.under(path)
        self._read.update(inner)
        if keys in inner:
            return inner[keys].value
        tree: Json = {}
        # Inside a mapping, an empty value may mean something, as a label's does.
        for inner_keys, setting in self._given.items():
            if inner_keys[: len(keys)] != keys or inner_keys == keys or setting.value is None:
                continue
            level = tree
            for key in inner_keys[len(keys) : -1]:
                level = level.setdefault(key, {})
            level[inner_keys[-1]] = setting.value
        return tree or default

    def text(self, path: str, default: str = "") -> str:
        value = self.value(path, default)
        if isinstance(value, dict | list):
            raise self.error(path, "a string")
        return scalar_text(value).strip()

    def flag(self, path: str, *, default: bool = False) -> bool:
        text = self.text(path, scalar_text(default)).lower()
        if text not in ("true", "false"):
            raise self.error(path, "true or false")
        return text == "true"

    def names(self, path: str) -> list[str]:
        """Return a list of names, each of which may also be written as `{name: ...}`."""
        items = self.value(path, [])
        if not isinstance(items, list):
            raise self.error(path, "a list of names")
        names = [item.get("name") if isinstance(item, dict) else item for item in items]
        return list(dict.fromkeys(scalar_text(name) for name in names if not is_empty(name)))

    def labels(self, path: str) -> dict[str, str]:
        given = self.value(path, {})
        if not isinstance(given, dict):
            raise self.error(path, "a mapping of labels")
        labels = {key: scalar_text(value) for key, value in given.items()}
        try:
            return _LABELS.validate_python(labels)
        except ValidationError:
            raise self.error(path, "a mapping of valid labels") from None

    def under(self, path: str) -> dict[Keys, Setting]:
        """Return the settings at or below a path, without counting them as read."""
        prefix = _keys(path)
        return {keys: setting for keys, setting in self._all.items() if keys[: len(prefix)] == prefix}

    def skip(self, *paths: str) -> None:
        """Count these settings as read, because they are not in use."""
        for path in paths:
            self._read.update(self.under(path))

    def locate(self, path: str) -> tuple[Document, str]:
        """Return the document that has the setting, and the path as that spells it."""
        for keys, setting in self.under(path).items():
            below = "".join(f".{key}" for key in keys[len(_keys(path)) :])
            return setting.document, setting.path.removesuffix(below)
        return self.document, path

    def omit(self, path: str, reason: str) -> None:
        self.skip(path)
        self._conversion.omit(*self.locate(path), reason)

    def error(self, path: str, should: str) -> GpuyardError:
        document, spelled = self.locate(path)
        return GpuyardError(f"{document.title}: {spelled} must be {should}")

    def unread(self) -> Iterator[tuple[Keys, Setting]]:
        return ((keys, setting) for keys, setting in self._all.items() if keys not in self._read)


def _keys(path: str) -> Keys:
    return tuple(path.split(".")) if path else ()


def _variables(keys: Keys, setting: Setting) -> dict[Keys, Setting]:
    """Make a setting of each variable in a container's `env`."""
    if not isinstance(setting.value, list):
        return {keys: setting}
    variables = {}
    for index, entry in enumerate(setting.value):
        name = entry.get("name") if isinstance(entry, dict) else None
        # Anything but a plain name may be NAME=SECRET.
        if isinstance(name, str) and name.isascii() and name.replace("-", "_").isidentifier():
            value = [entry["valueFrom"]] if entry.get("valueFrom") else entry.get("value")
        else:
            name, value = str(index), [entry]
        if not is_empty(value):
            variables[*keys, name] = replace(setting, path=f"{setting.path}[{name:.100}]", value=value)
    return variables
