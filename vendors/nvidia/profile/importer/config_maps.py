"""Finds and checks the configurations of NVIDIA's device plugin, MIG manager and DCGM Exporter."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import yaml

from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.errors import GpuyardError
from gpuyard.api.json_types import Json
from gpuyard.domain.documents import as_json, load_yaml
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.document import CONFIG_MAP, Document
from gpuyard.vendors.importing.fields import carry
from gpuyard.vendors.importing.settings import Settings
from gpuyard.vendors.nvidia.profile import device_plugin_config, metrics, mig_parted
from gpuyard.vendors.nvidia.profile.upstream import LAYOUT_LABEL

_MIG_KEY = "config.yaml"
_METRICS_KEY = "dcgm-metrics.csv"
_STOCK_MIG_CONFIG_MAP = "default-mig-parted-config"
_METRIC_ROW = re.compile(r"^[ \t]*(DCGM_[A-Z0-9_]{1,80})[ \t]*,[ \t]*(?:gauge|counter)", re.MULTILINE)

Test = Callable[[Any], bool]


def is_config(document: Document) -> bool:
    return any(_holds(document, test) for test in (_is_plugin_config, _is_mig_config)) or _has_metrics(
        document
    )


def convert(operator: Settings | None, documents: Sequence[Document], conversion: Conversion) -> None:
    settings = operator or Settings(conversion, documents[0], {})
    documents = [*documents, *_extra_objects(settings, conversion)]
    _device_plugin(settings, [item for item in documents if _holds(item, _is_plugin_config)], conversion)
    _mig_manager(settings, [item for item in documents if _holds(item, _is_mig_config)], conversion)
    _exporter(settings, list(filter(_has_metrics, documents)), conversion)


def _extra_objects(settings: Settings, conversion: Conversion) -> list[Document]:
    """Return the ConfigMaps that the chart's `extraObjects` create, and count them among the inputs."""
    config_maps = []
    for setting in settings.under("extraObjects").values():
        bodies = setting.value if isinstance(setting.value, list) else []
        objects = [Document(setting.document.source, body) for body in bodies if isinstance(body, dict)]
        config_maps += [item for item in objects if item.is_a(CONFIG_MAP)]
        if bodies and sum(map(is_config, config_maps)) == len(bodies):
            settings.skip("extraObjects")
    conversion.given_config_maps = {item.name: item for item in config_maps} | dict(
        conversion.given_config_maps
    )
    return config_maps


def _is_plugin_config(body: Any) -> bool:
    sections = {"flags", "sharing", "imex"}
    if not isinstance(body, dict) or "kind" in body:
        return False
    return bool(body.keys() & sections) or (
        body.get("version") == "v1" and body.keys() <= {"version", "resources"}
    )


def _is_mig_config(body: Any) -> bool:
    return isinstance(body, dict) and "mig-configs" in body


def _has_metrics(document: Document) -> bool:
    return document.is_a(CONFIG_MAP) and _METRICS_KEY in _files(document)


def _holds(document: Document, test: Test) -> bool:
    """Return whether the document is a file that passes the test, or a ConfigMap that has one."""
    if not document.is_a(CONFIG_MAP):
        return test(document.body)
    for text in _files(document).values():
        try:
            if test(load_yaml(text, document.title, last_key_wins=True)):
                return True
        except GpuyardError:
            continue
    return False


def _files(config_map: Document) -> dict[str, str]:
    return _as_files(config_map.at("data"))


def _as_files(data: Any) -> dict[str, str]:
    """People often leave out the `|-` that makes a config a string."""
    items = data.items() if isinstance(data, dict) else ()
    return {key: text if isinstance(text, str) else _dump(text) for key, text in items if text is not None}


def _dump(body: Json) -> str:
    return yaml.safe_dump(body, sort_keys=False)


def _find(
    settings: Settings,
    section: str,
    field: str,
    given: Sequence[Document],
    key_of: Callable[[Document], str],
    conversion: Conversion,
) -> dict[str, tuple[Document, str, str]]:
    """Put a component's ConfigMap into the result, and its name into the policy's `field`.

    Return the document, the path and the text of each of its files. A ConfigMap or a bare file that no
    setting names is used too, because the user would not have given it otherwise.
    """
    name = settings.text(f"{section}.name")
    is_created = settings.flag(f"{section}.create")
    referrer, data_path = settings.locate(f"{section}.data")
    inline = _as_files(settings.value(f"{section}.data"))
    if inline and not is_created:
        settings.omit(f"{section}.data", "the operator's chart ignores it too, because create is off")
    files = {key: (referrer, f"{data_path}.{key}", text) for key, text in inline.items() if is_created}
    config_maps = [document for document in given if document.kind]
    bare = [document for document in given if not document.kind]
    if name == _STOCK_MIG_CONFIG_MAP and not (files or given):
        return {}  # The stock names need no ConfigMap here.
    if not (name or files or given):
        return {}
    unnamed = f"{re.sub('(?=[A-Z])', '-', section.partition('.')[0]).lower()}-config"
    name = name or (config_maps[0].name if config_maps and not files else "") or unnamed
    if not carry(settings, f"{section}.name", name, PolicySpec, conversion.spec, field):
        return {}
    found = None
    if name in conversion.given_config_maps or not (files or bare):
        found = conversion.find_config_map(name, settings.locate(f"{section}.name")[0])
    if found:
        files |= {key: (found, f"data.{key}", text) for key, text in _files(found).items()}
    for document in bare:
        key = key_of(document)
        if key in files:
            conversion.omit(document, "the whole file", f"the ConfigMap {name} already has the key {key}")
        else:
            files[key] = (document, "", _dump(document.body))
    for document in config_maps:
        if document is not found:
            conversion.omit(document, "data", f"{field} can name only one ConfigMap, which is {name}")
    if files or found:
        conversion.config_maps[name] = {"data": {key: text for key, (_, _, text) in files.items()}}
    return files


def _device_plugin(settings: Settings, given: Sequence[Document], conversion: Conversion) -> None:
    section = "devicePlugin.config"
    if not (settings.flag("devicePlugin.enabled", default=True) or given):
        return
    default = settings.text(f"{section}.default")
    strategy = settings.text("mig.strategy").lower()
    is_named = bool(settings.text(f"{section}.name"))

    def key_of(document: Document) -> str:
        if default and len(given) == 1:
            return default
        return re.sub("[^A-Za-z0-9_.-]", "-", PurePath(document.source).stem)[:63].strip("-_.") or "default"

    files = _find(settings, section, "nvidia.devicePluginConfigMap", given, key_of, conversion)
    for key, (document, path, text) in files.items():
        config = _check_plugin_config(key, text, document, path, conversion)
        if config and strategy and config.mig_strategy not in (None, strategy):
            # Here a config's strategy outranks the policy's, so keeping it would change the node's resources.
            name = conversion.spec["nvidia"]["devicePluginConfigMap"]
            conversion.config_maps[name]["data"][key] = _without_strategy(text)
            reason = "the operator overrides it with mig.strategy, so the copy leaves it out"
            conversion.omit(document, _inside(path, "flags.migStrategy"), reason)
    label = device_plugin_config.CONFIG_LABEL
    if files and not (default or is_named):
        default = next((key for key in files if len(files) == 1 or key in ("default", "any")), "")
        followers = f"follow the config {default}" if default else "follow no config"
        conversion.notes.append(
            f"No setting names the device plugin's default config, so nodes without the label {label} "
            f"{followers}. The field nvidia.defaultDevicePluginConfig changes that."
        )
    if "devicePluginConfigMap" not in conversion.spec.get("nvidia", {}):
        return
    carry(
        settings,
        f"{section}.default",
        default,
        PolicySpec,
        conversion.spec,
        "nvidia.defaultDevicePluginConfig",
    )
    wanted = {default, *(labels.get(label, "") for labels in conversion.node_labels)} - {""}
    if files and (unknown := sorted(wanted - files.keys())):
        conversion.notes.append(
            f"The device plugin's ConfigMap has no config {unknown[0]:.63}, although nodes are to follow it."
        )


def _without_strategy(text: str) -> str:
    body = as_json(load_yaml(text, "a device plugin config", last_key_wins=True))
    for key in [key for key in body if key.lower() == "flags"]:
        flags = body.pop(key) or {}
        if others := {name: value for name, value in flags.items() if name.lower() != "migstrategy"}:
            body[key] = others
    return _dump(body)


def _inside(path: str, inner: str) -> str:
    """Return the path of a setting in a file, which is itself at `path` unless it is a bare file."""
    return f"{path}[{inner}]" if path else inner


def _check_plugin_config(
    key: str, text: str, document: Document, path: str, conversion: Conversion
) -> PluginConfig | None:
    try:
        parsed = device_plugin_config.parse(key, text)
    except GpuyardError as error:
        if not path:
            raise GpuyardError(f"{document.title}: {error}") from None
        # The other configs of the ConfigMap still work, as they do with NVIDIA's plugin.
        conversion.omit(document, path, f"no node can follow this, since {error}")
        return None
    for inner, reason in {**parsed.unsupported, **parsed.ignored, **parsed.unknown}.items():
        conversion.omit(document, _inside(path, inner), reason)
    return parsed.config


def _mig_manager(settings: Settings, given: Sequence[Document], conversion: Conversion) -> None:
    if not (settings.flag("migManager.enabled", default=True) or given):
        return
    section = "migManager.config"
    files = _find(settings, section, "nvidia.migConfigMap", given, lambda _: _MIG_KEY, conversion)
    for key, (document, path, text) in files.items():
        if key != _MIG_KEY:
            conversion.omit(document, path, f"only the key {_MIG_KEY} is read, as by NVIDIA's MIG manager")
        elif error := mig_parted.file_error(text):
            if not path:
                raise GpuyardError(f"{document.title}: {error}")
            conversion.omit(document, path, f"no node can follow its label {LAYOUT_LABEL}, since {error}")


def _exporter(settings: Settings, given: Sequence[Document], conversion: Conversion) -> None:
    """The agent serves its fields whatever the list says, so only those that it lacks matter."""
    if not (settings.flag("dcgmExporter.enabled", default=True) or given):
        return
    section = "dcgmExporter.config"
    name = settings.text(f"{section}.name")
    inline = settings.text(f"{section}.data")
    lists = [(document, f"data.{_METRICS_KEY}", _files(document)[_METRICS_KEY]) for document in given]
    if settings.flag(f"{section}.create") and inline:
        lists.append((*settings.locate(f"{section}.data"), inline))
    elif name and (found := conversion.find_config_map(name, settings.locate(section)[0])):
        lists += [(found, f"data.{key}", text) for key, text in _files(found).items()]
    elif name:
        conversion.optional_config_maps.add(name)
        reason = "its list of metrics is not among the inputs, and the agent serves a fixed set of DCGM's"
        settings.omit(f"{section}.name", reason)
    served = {family.name for family in metrics.collect([])}
    for document, path, text in lists:
        for field in _METRIC_ROW.findall(text):
            if field not in served:
                reason = (
                    "the agent has no such metric; the field dcgmExporter.image deploys NVIDIA's exporter"
                )
                conversion.omit(document, _inside(path, field), reason)
