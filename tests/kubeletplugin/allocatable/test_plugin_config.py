"""What a node advertises under a device plugin config."""

from collections import Counter
from dataclasses import replace

import pytest

from e2e.sandbox.names import GPU, NVIDIA, NVIDIA_GPU, SLOTS
from gpuyard.api.modes import MigStrategy, Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.partitions.layouts import Layout
from gpuyard.domain.plugin_config import PluginConfig
from gpuyard.kubeletplugin.allocatable.devices import allocatable_devices, plugin_device
from gpuyard.kubeletplugin.allocatable.plugin_config import choose_config
from gpuyard.kubeletplugin.allocations import ExternalAllocation, PreparedClaim, PreparedDevice
from gpuyard.kubeletplugin.deviceplugin.resources import advertised_resources
from gpuyard.kubeletplugin.resourceslice.feature_probe import ALL_FEATURES
from gpuyard.simulator.partitions import write_mig
from gpuyard.vendors.registry import vendor_profiles
from tests.support.plugin_configs import CONFIG_LABEL, plugin_config, state_with_config

PROFILE = vendor_profiles()["nvidia"]
SHARED = "nvidia.com/gpu.shared"
SMALL, LARGE = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
TEN = plugin_config({"gpu": 10})
both_modes = pytest.mark.parametrize("mode", [Mode.DP, Mode.DRA])


@pytest.fixture
def gpus(simulate, scanner):
    return scanner("nvidia", simulate("l4:2")).scan()


def counts(state):
    if state.mode is Mode.DP:
        resources = advertised_resources(state, PROFILE).items()
        return Counter(name for name, found in resources for device in found.values() if device.allocatable)
    devices = allocatable_devices(state, PROFILE, Mode.DRA, ALL_FEATURES)
    return Counter(found[0] for device in devices if (found := plugin_device(state, PROFILE, device)))


@both_modes
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (TEN, {NVIDIA_GPU: 20}),
        (plugin_config({"gpu": 120}, renameByDefault=True), {SHARED: 240}),
        (plugin_config({SMALL: 4}, renameByDefault=True), {NVIDIA_GPU: 2}),
    ],
)
def test_whole_gpus_have_the_replicas_and_the_name_that_the_config_gives(gpus, mode, text, wanted):
    assert counts(state_with_config(gpus, text, mode)) == wanted


@both_modes
def test_the_config_chooses_the_mig_strategy_and_shares_each_profile_by_itself(simulate, scanner, mode):
    host = simulate("h100:2")
    write_mig(host.root, SLOTS[0], [(19, 0, [1]), (19, 1, [1]), (9, 4, [3])])
    text = plugin_config({"gpu": 3, SMALL: 4}, {"migStrategy": "mixed"}, renameByDefault=True)
    state = state_with_config(scanner("nvidia", host).scan(), text, mode)
    assert counts(state) == {SHARED: 3, f"{SMALL}.shared": 8, LARGE: 1}


@both_modes
def test_under_the_single_strategy_instances_are_shared_as_gpus(simulate, scanner, mode):
    host = simulate("h100")
    write_mig(host.root, SLOTS[0], [(19, 0, [1]), (19, 1, [1])])
    state = state_with_config(scanner("nvidia", host).scan(), plugin_config({"gpu": 3, SMALL: 4}), mode)
    assert counts(state) == {NVIDIA_GPU: 6}
    mixed = replace(state, config=AgentConfig(mig_strategy=MigStrategy.MIXED))
    assert counts(mixed) == {SMALL: 8}


def test_replicas_have_the_ids_of_nvidias_plugin(gpus):
    ids = advertised_resources(state_with_config(gpus, TEN), PROFILE)[NVIDIA_GPU]
    assert list(ids) == [f"{gpu.uuid}::{number}" for gpu in gpus for number in range(10)]


@both_modes
def test_the_label_outranks_the_default_and_with_neither_no_config_applies(gpus, mode):
    texts = {"a": TEN, "default": plugin_config({"gpu": 3})}
    state = state_with_config(gpus, None, mode, plugin_configs=texts)
    with_default = replace(state, config=AgentConfig(default_device_plugin_config="default"))
    assert counts(with_default) == {NVIDIA_GPU: 20}
    assert counts(replace(with_default, labels={CONFIG_LABEL: ""})) == {NVIDIA_GPU: 6}
    assert counts(replace(state, labels={})) == {NVIDIA_GPU: 2}


def test_a_layouts_sharing_outranks_the_config(gpus):
    layouts = [Layout("a", 1, "", {}, [{"indexes": [0], "sharing": {"shares": 3}}])]
    state = state_with_config(gpus, plugin_config({"gpu": 10}, renameByDefault=True), layouts=layouts)
    assert counts(state) == {NVIDIA_GPU: 3, SHARED: 10}


def test_a_time_sliced_gpu_is_not_also_advertised_as_instances_or_for_passthrough(simulate, scanner):
    config = AgentConfig(mig_on_demand=True, manage_binding=True)
    state = state_with_config(scanner("nvidia", simulate("h100")).scan(), TEN, Mode.DRA, config=config)
    names = map(PROFILE.device_name, allocatable_devices(state, PROFILE, Mode.DRA, ALL_FEATURES))
    assert list(names) == [f"{GPU[0]}-share-{number}" for number in range(10)]


@pytest.mark.parametrize(
    ("resource", "suffix", "text", "left"),
    [
        (NVIDIA_GPU, "::7", TEN, 20),
        (NVIDIA_GPU, "::70", TEN, 20),
        (SHARED, "::7", TEN, 20),
        (NVIDIA_GPU, "", TEN, 10),
        (NVIDIA_GPU, "::7", plugin_config({}), 1),
    ],
)
def test_a_pod_withholds_its_gpu_only_where_one_side_has_it_unshared(gpus, resource, suffix, text, left):
    held = [ExternalAllocation("a/b", resource, gpus[0].uuid + suffix)]
    assert counts(state_with_config(gpus, text, external_allocations=held)) == {NVIDIA_GPU: left}


@pytest.mark.parametrize(("device", "left"), [(GPU[0], 10), (f"{GPU[0]}-share-170", 20)])
def test_a_claim_withholds_a_time_sliced_gpu_only_if_it_has_it_whole(gpus, device, left):
    claims = [PreparedClaim(NVIDIA, "uid", None, None, (PreparedDevice(device),))]
    assert counts(state_with_config(gpus, TEN, Mode.DRA, claims=claims)) == {NVIDIA_GPU: left}


def test_the_node_does_not_wait_for_its_own_renamed_resource_to_go(gpus):
    state = state_with_config(gpus, TEN, allocatable_resources=frozenset([SHARED]))
    assert counts(state) == {NVIDIA_GPU: 20}
    assert not counts(replace(state, plugin_configs=None))


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({}, "is missing or empty"),
        ({"b": TEN}, "has no key 'a'; it has b"),
        ({"a": b"sharing: ["}, "not valid YAML"),
        ({"a": b"sharing: {mps: {resources: [{name: gpu, replicas: 4}]}}"}, "has sharing.mps"),
        ("the folder cannot be read", "the folder cannot be read"),
    ],
)
def test_an_unusable_config_is_reported_and_changes_nothing(gpus, texts, cause):
    fresh = state_with_config(gpus, None, plugin_configs=texts)
    running = replace(fresh, last_plugin_config=PluginConfig("old", replicas={NVIDIA_GPU: 4}))
    assert (counts(fresh), counts(running)) == ({NVIDIA_GPU: 2}, {NVIDIA_GPU: 8})
    assert cause in choose_config(fresh, PROFILE).problem
    assert "keeps the last usable config, 'old'" in choose_config(running, PROFILE).problem


def test_a_label_that_was_left_behind_costs_no_gpu_and_is_reported(gpus):
    last = PluginConfig("old", replicas={NVIDIA_GPU: 4})
    state = state_with_config(gpus, None, plugin_configs=None, last_plugin_config=last)
    assert counts(state) == {NVIDIA_GPU: 2}
    assert "the policy has no nvidia.devicePluginConfigMap" in choose_config(state, PROFILE).problem


def test_an_observer_and_a_node_without_such_gpus_have_nothing_to_report(gpus):
    for state in (state_with_config(gpus, b"[", Mode.NONE), state_with_config([], b"[")):
        assert choose_config(state, PROFILE) == (None, None, False)
