"""How a config of NVIDIA's device plugin is read."""

import json
from pathlib import Path

import pytest

from gpuyard.api.errors import GpuyardError
from gpuyard.api.modes import MigStrategy
from gpuyard.domain.documents import load_yaml
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.vendors.nvidia.profile.device_plugin_config import parse

REAL_CONFIG = Path(__file__).parents[5] / "shared/data/gpu-operator/plugin-config.yaml"
GPU = "nvidia.com/gpu"
FULL = """\
version: v1
flags:
  migStrategy: mixed
  plugin: {sharedDevicesAllocationPolicy: packed}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
      - {name: nvidia.com/gpu, replicas: 100}
      - {name: mig-1g.10gb.me, replicas: 2}
"""


def slicing(*resources, **settings):
    return json.dumps({"sharing": {"timeSlicing": {"resources": resources, **settings}}})


@pytest.mark.parametrize(
    "text",
    [
        FULL,
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.encode("utf-16"),
        f"---\n{FULL}",
        json.dumps(load_yaml(FULL, "")),
        FULL.replace("timeSlicing", "timeslicing").replace("migStrategy: mixed", "MigStrategy: Mixed"),
        FULL.replace("version: v1\n", ""),
    ],
)
def test_every_setting_is_read_however_the_file_was_saved(text):
    parsed = parse("a", text)
    replicas = {GPU: 100, "nvidia.com/mig-1g.10gb.me": 2}
    switches = {"renames": True, "one_per_container": True, "packs": True}
    assert parsed.config == PluginConfig("a", MigStrategy.MIXED, replicas, **switches)
    assert parsed.unsupported == parsed.ignored == parsed.unknown == {}


@pytest.mark.parametrize("text", ["version: v1", "sharing: {}", "{flags: {}, sharing: {mps: null}}"])
def test_a_config_may_ask_for_nothing(text):
    assert parse("a", text).config == PluginConfig("a")


def test_a_rename_and_a_choice_of_devices_are_ignored_as_by_nvidias_plugin():
    parsed = parse("a", slicing({"name": GPU, "replicas": 4, "rename": "nvidia.com/part", "devices": [0]}))
    assert parsed.config == PluginConfig("a", replicas={GPU: 4})
    assert [path.rpartition(".")[2] for path in parsed.ignored] == ["rename", "devices"]


def test_only_the_settings_that_are_in_use_are_reported():
    flags = {"gdsEnabled": True, "mofedEnabled": False, "gfd": {"oneshot": False}}
    text = json.dumps({"flags": flags | {"plugin": {"deviceListStrategy": "envvar"}}, "imex": {}})
    assert list(parse("a", text).ignored) == ["flags.gdsEnabled", "flags.plugin.deviceListStrategy"]


@pytest.mark.parametrize("beside", ["", "  timeSlicing: {resources: [{name: gpu, replicas: 4}]}"])
def test_mps_is_unsupported_and_never_becomes_time_slicing(beside):
    parsed = parse("a", "sharing:\n  mps: {resources: [{name: gpu, replicas: 4}]}\n" + beside)
    assert list(parsed.unsupported) == ["sharing.mps"]
    assert not parsed.config.replicas


def test_an_unknown_key_is_reported_beside_the_replicas_that_apply():
    parsed = parse("a", slicing({"name": GPU, "replicas": 4}, renamebydefault=True))
    assert parsed.config == PluginConfig("a", replicas={GPU: 4})
    assert list(parsed.unknown) == ["sharing.timeSlicing.renamebydefault"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version: v2", "version must be v1"),
        ("", "is empty"),
        ("[]", "the text must be a mapping"),
        ("a: b: c", "not valid YAML at line 1"),
        ("#" * 70_000, "larger than 64 KiB"),
        ("flags: {migStrategy: both}", "flags.migStrategy must be one of none, single, mixed"),
        (FULL.replace("timeSlicing", "timeSliceing"), "shares nothing, and has sharing.timeSliceing"),
        ('"\\e[31m": 1', r"has \\x1b\[31m"),
        (slicing(), "resources must be a list of 1 to 64"),
        (slicing({"replicas": 2}), r"resources\[0\].name must be"),
        (slicing({"name": "nvidia.com/gpus", "replicas": 2}), "has the resource 'nvidia.com/gpus'"),
        *((slicing({"name": GPU, "replicas": n}), "from 2 to 1000") for n in (1, 1001, "4", True, None)),
        (slicing({"name": GPU, "replicas": 2}, renameByDefault="yes"), "must be true or false"),
    ],
    ids=range(17),
)
def test_an_error_names_the_config_and_the_cause(text, cause):
    with pytest.raises(GpuyardError, match=f"config 'a'.*{cause}"):
        parse("a", text)


@pytest.mark.skipif(not REAL_CONFIG.exists(), reason="the real config is not in this checkout")
def test_a_real_config_is_read():
    assert parse("a", REAL_CONFIG.read_bytes()).config == PluginConfig("a", replicas={GPU: 10})
