"""Turns the GPU Operator's `driver` section and its NVIDIADrivers into GPUDrivers."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpuyard.api.errors import GpuyardError
from gpuyard.api.gpudriver.crd import DriverSpec
from gpuyard.api.json_types import Json
from gpuyard.api.maintenance import HANDED_OVER
from gpuyard.domain.digest import digest
from gpuyard.vendors.importing.conversion import Conversion
from gpuyard.vendors.importing.credentials import holds_credential
from gpuyard.vendors.importing.document import Document
from gpuyard.vendors.importing.fields import carry, resource
from gpuyard.vendors.importing.settings import Keys, Setting, Settings, flatten, overlay, scalar_text
from gpuyard.vendors.nvidia.profile.importer import leftovers

_CHART_VERSION = "595.91.07"
_VERSION_LABEL = "nvidia.com/cuda.driver-version.full"
_DEPLOY_LABEL = "nvidia.com/gpu.deploy.driver"
_MAX_NAME = 32
_MAX_LABELS = 32

_UPGRADE_FLAGS = (
    "podDeletion.force",
    "podDeletion.deleteEmptyDir",
    "drain.enable",
    "drain.force",
    "drain.deleteEmptyDir",
)
_UPGRADE_AMOUNTS = {
    "maxParallelUpgrades": 1,
    "maxUnavailable": "25%",
    "waitForCompletion.timeoutSeconds": 0,
    "podDeletion.timeoutSeconds": 300,
    "drain.timeoutSeconds": 300,
}
# Any other variable may be a secret, whatever it looks like, unless its value is a switch.
_PUBLIC_VARIABLE = re.compile("(https?|ftp|no|all)_proxy|tz|kernel_module_type|driver_branch", re.IGNORECASE)
_SWITCHES = ("true", "false", "yes", "no", "0", "1")


def convert(operator: Settings | None, pools: Sequence[Document], conversion: Conversion) -> None:
    """`pools` are the NVIDIADrivers."""
    uses_pools = operator and operator.flag("driver.useNvidiaDriverCRD")
    if operator and operator.under("driver") and operator.document.at("status") and not uses_pools:
        for pool in pools:
            conversion.omit(pool, "spec", "the operator ignores it, because driver.useNvidiaDriverCRD is off")
        pools = ()
    specs: dict[str, Json] = {}
    for name, pool in {pool.name: pool for pool in pools}.items():
        if not name:
            raise GpuyardError(f"{pool.title} has no metadata.name")
        # Further documents of one name are Kustomize's patches.
        flat: dict[Keys, Setting] = {}
        for layer in (other for other in pools if other.name == name):
            overlay(flat, flatten(layer, {"driver": layer.spec}))
        flat = {
            keys: replace(item, path="spec" + item.path.removeprefix("driver")) for keys, item in flat.items()
        }
        settings = Settings(conversion, pool, flat)
        settings.skip("driver.default")
        # Earlier releases of the operator kept the upgrade policy of all pools in the ClusterPolicy.
        upgrades = settings
        if operator and operator.under("driver.upgradePolicy") and not settings.under("driver.upgradePolicy"):
            upgrades = operator
        if spec := _spec(settings, "driver.driverType", "driver.nodeSelector", conversion):
            specs[name] = spec | _upgrade_policy(upgrades, auto_upgrade=upgrades is settings)
        leftovers.report(settings, conversion)
    if operator and (spec := _operators_own(operator, specs, bool(pools), conversion)):
        specs["default" if "default" not in specs else "default-pool"] = spec
    _add_drivers(specs, conversion)


def _operators_own(
    operator: Settings, pools: dict[str, Json], has_pools: bool, conversion: Conversion
) -> Json | None:
    """Return the spec for the `driver` section, if the operator installs a driver from that."""
    uses_pools = operator.flag("driver.useNvidiaDriverCRD")
    has_default_pool = operator.flag("driver.nvidiaDriverCRD.deployDefaultCR")
    is_enabled = operator.flag("driver.enabled", default=True)
    if not is_enabled or (uses_pools and not has_default_pool):
        if is_enabled and not has_pools:
            operator.omit("driver.useNvidiaDriverCRD", "no NVIDIADriver is among the inputs")
    elif any("nodeSelector" not in spec for spec in pools.values()):
        if not uses_pools:
            operator.omit(
                "driver", "an NVIDIADriver among the inputs selects every node, and is used instead"
            )
    else:
        section = "driver.nvidiaDriverCRD" if uses_pools else "driver"
        spec = _spec(operator, f"{section}.driverType", f"{section}.nodeSelector", conversion)
        operator.skip("driver.nvidiaDriverCRD")
        return spec and spec | _upgrade_policy(operator, auto_upgrade=False)
    operator.skip("driver", "operator.use_ocp_driver_toolkit")
    return None


def _spec(settings: Settings, type_path: str, selector_path: str, conversion: Conversion) -> Json | None:
    """Return None if gpuyard cannot run this driver."""
    spec: Json = {}

    def carry_as(field: str, value: Any, path: str = "") -> bool:
        return carry(settings, f"driver.{path or field}", value, DriverSpec, spec, field)

    if settings.text(type_path, "gpu") != "gpu":
        settings.omit(type_path, f"{leftovers.NO_VGPU}, so this driver gets no GPUDriver")
        settings.skip("driver")
        return None
    if not all(carry_as(field, value) for field, value in _image(settings, conversion).items()):
        settings.omit("driver", "there is no GPUDriver for this driver, because its image was not accepted")
        return None
    if selector := _node_selector(settings, selector_path, conversion):
        spec["nodeSelector"] = selector
    for field in ("usePrecompiled", "rdma.enabled", "rdma.useHostMofed"):
        carry_as(field, settings.flag(f"driver.{field}") or None)
    # The older switch stopped having an effect in the release that added kernelModuleType.
    older_choice = "open" if settings.flag("driver.useOpenKernelModules") else "auto"
    for field, usual, unset in (
        ("kernelModuleType", "auto", older_choice),
        ("imagePullPolicy", "IfNotPresent", ""),
    ):
        value = settings.text(f"driver.{field}", unset)
        carry_as(field, None if value == usual else value)
    if carry_as("imagePullSecrets", settings.names("driver.imagePullSecrets")):
        conversion.secrets.update(spec["imagePullSecrets"])
    for path in ("kernelModuleConfig.name", "certConfig.name", "repoConfig.name", "repoConfig.configMapName"):
        name = settings.text(f"driver.{path}")
        if carry_as(f"{path.partition('.')[0]}.name", name, path):
            conversion.copy_config_map(name, settings.locate(f"driver.{path}")[0])
    carry_as("env", _variables(settings))
    return spec


def _image(settings: Settings, conversion: Conversion) -> dict[str, str]:
    repository = settings.text("driver.repository")
    image = settings.text("driver.image", "driver")
    version = settings.text("driver.version")
    if not repository and "/" in image:  # With no repository, the image is a whole reference.
        repository, _, image = image.rpartition("/")
        name, _, pinned = image.partition("@")
        image, _, tag = name.partition(":")
        # gpuyard adds the node's OS to the tag itself.
        version = version or pinned or re.sub(r"-[a-z]+[0-9.]+$", "", tag)
    return {
        "repository": repository or "nvcr.io/nvidia",
        "image": image,
        "version": version or _assumed_version(settings, conversion),
    }


def _assumed_version(settings: Settings, conversion: Conversion) -> str:
    running = {labels[_VERSION_LABEL] for labels in conversion.node_labels if labels.get(_VERSION_LABEL)}
    subject = f"{settings.document.title} names no driver version, so the GPUDriver has"
    if len(running) == 1:
        conversion.notes.append(f"{subject} the one that the nodes run.")
        return running.pop()
    conversion.notes.append(
        f"{subject} {_CHART_VERSION}, the default of the operator's release 26.7. "
        f"Change it to the version in your nodes' label {_VERSION_LABEL}."
    )
    return _CHART_VERSION


def _node_selector(settings: Settings, path: str, conversion: Conversion) -> dict[str, str]:
    selector = settings.labels(path)
    if len(selector) >= _MAX_LABELS:
        raise settings.error(path, f"fewer than {_MAX_LABELS} labels")
    # Only the operator sets these labels, and a GPUDriver selects only nodes with an NVIDIA GPU anyway.
    own = ("nvidia.com/gpu.present", _DEPLOY_LABEL)
    selector = {key: value for key, value in selector.items() if not (key in own and value == "true")}
    if any(key.startswith("feature.node.kubernetes.io/") for key in selector):
        conversion.notes.append(
            f"The nodeSelector of {settings.document.title} needs Node Feature Discovery."
        )
    return selector


def _variables(settings: Settings) -> list[Json]:
    variables = []
    for keys, setting in settings.under("driver.env").items():
        name, value = keys[-1], scalar_text(setting.value)
        is_public = _PUBLIC_VARIABLE.fullmatch(name) and "@" not in value and not holds_credential(value)
        is_plain = len(keys) == 3 and name.isidentifier() and not isinstance(setting.value, list | dict)
        if is_plain and (is_public or value.lower() in _SWITCHES):
            settings.skip(".".join(keys))
            variables.append({"name": name, "value": value})
    return variables


def _upgrade_policy(settings: Settings, *, auto_upgrade: bool) -> Json:
    """Return the fields that differ from a GPUDriver's defaults. `auto_upgrade` is the source's default."""
    values: dict[str, Any] = {}
    for key, default in ({"autoUpgrade": auto_upgrade} | dict.fromkeys(_UPGRADE_FLAGS, False)).items():
        values[key] = settings.flag(f"driver.upgradePolicy.{key}", default=default) or None
    for key, usual in _UPGRADE_AMOUNTS.items():
        text = settings.text(f"driver.upgradePolicy.{key}", str(usual))
        if not re.fullmatch("[0-9]{1,18}%?", text):
            raise settings.error(f"driver.upgradePolicy.{key}", "a whole number")
        if text != str(usual):
            values[key] = text if text.endswith("%") else int(text)
    for key in ("waitForCompletion.podSelector", "drain.podSelector"):
        values[key] = settings.text(f"driver.upgradePolicy.{key}")
    spec: Json = {}
    for key, value in values.items():
        carry(settings, f"driver.upgradePolicy.{key}", value, DriverSpec, spec, f"upgradePolicy.{key}")
    return spec


def _add_drivers(specs: dict[str, Json], conversion: Conversion) -> None:
    selective = {_short_name(name): spec for name, spec in specs.items() if "nodeSelector" in spec}
    named = dict(sorted(selective.items()))
    for name, spec in specs.items():
        if "nodeSelector" not in spec:
            # A node belongs to the oldest GPUDriver that selects it, and the name decides among equally old
            # ones. The pool for all other nodes must therefore come last in both.
            is_last = _short_name(name) > max(named, default="")
            named[_short_name(name if is_last else f"zz-{name}")] = spec
    for name, spec in named.items():
        # Without this, both stacks would install a driver on a node that reboots.
        spec["nodeSelector"] = spec.get("nodeSelector", {}) | {_DEPLOY_LABEL: HANDED_OVER}
        conversion.resources.append(resource("GPUDriver", name, spec))
    if named:
        conversion.notes.append(
            f"A GPUDriver takes only the nodes that you label {_DEPLOY_LABEL}={HANDED_OVER}, so the "
            "operator keeps its drivers until then. `kubectl gpu migrate status` prints the steps."
        )


def _short_name(name: str) -> str:
    """A GPUDriver's name is shorter than an NVIDIADriver's may be, and has no dot."""
    short = re.sub("[^a-z0-9]", "-", name.lower()).strip("-")
    if short == name and len(name) <= _MAX_NAME:
        return name
    return f"{short[: _MAX_NAME - 7]}-{digest(name)[:6]}".lstrip("-")
