"""How the agent follows the folder of device plugin configs, across edits and restarts."""

import asyncio
from types import SimpleNamespace

import pytest

from e2e.sandbox.programs import PROJECT
from gpuyard.api.modes import Mode
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.domain.gpu import Gpu
from gpuyard.domain.pci import PciDevice
from gpuyard.kubeletplugin.allocatable.plugin_config import choose_config
from gpuyard.kubeletplugin.capability_warnings import CapabilityWarnings
from gpuyard.kubeletplugin.deviceconfig import plugin_configs
from gpuyard.kubeletplugin.deviceconfig.plugin_configs import FILE_NAME, PROBLEM_REASON, read_folder
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.vendors.registry import vendor_profiles
from tests.support.plugin_configs import CONFIG_LABEL, plugin_config

PROFILE = vendor_profiles()["nvidia"]
GPUS = {"nvidia": [Gpu("nvidia", PciDevice("0000:3b:00.0", 0x10DE))]}
VERSION_1 = (PROJECT / "tests/stored/v1/agent" / FILE_NAME).read_text()


class Agent:
    def __init__(self, root, name="node"):
        self.events = []
        self.store = StateStore(name, AgentConfig())
        settings = SimpleNamespace(plugin_config_dir=root / "configs", state_dir=root, recheck_interval=5)
        events = SimpleNamespace(warning=lambda reason, _: self.events.append(reason))
        warnings = CapabilityWarnings(self.store, events)
        self._watcher = plugin_configs.PluginConfigWatcher(settings, self.store, warnings, PROFILE, [])
        self.step()  # The Node has not been read yet.
        self.store.update(mode=Mode.DP, gpus=GPUS, labels={CONFIG_LABEL: "a"}, is_leader=True)

    def step(self):
        """Return the number of replicas after one reconcile."""
        asyncio.run(self._watcher._reconcile())
        config = choose_config(self.store.state, PROFILE).config
        return config.replicas["nvidia.com/gpu"] if config else None


@pytest.fixture
def file(tmp_path):
    (tmp_path / "configs").mkdir()
    (path := tmp_path / "configs/a").write_bytes(plugin_config({"gpu": 10}).decode().encode("utf-16"))
    return path


def test_a_bad_edit_is_reported_once_and_shrinks_nothing_even_across_a_restart(tmp_path, file):
    agent = Agent(tmp_path)
    assert agent.step() == 10
    file.write_text("sharing: [")
    assert (agent.step(), agent.step(), agent.events) == (10, 10, [PROBLEM_REASON])
    agent = Agent(tmp_path)
    assert agent.step() == 10
    file.write_bytes(plugin_config({"gpu": 4}))
    assert agent.step() == 4
    assert not agent.store.state.capability_warnings


def test_a_config_that_was_given_up_does_not_come_back(tmp_path, file):
    agent = Agent(tmp_path)
    agent.step()
    agent.store.update(labels={})
    assert agent.step() is None
    file.unlink()
    assert Agent(tmp_path).step() is None


def test_a_steady_state_writes_nothing(tmp_path, file):
    agent = Agent(tmp_path)
    agent.step()
    (tmp_path / FILE_NAME).unlink()
    agent.step()
    assert not (tmp_path / FILE_NAME).exists()


@pytest.mark.parametrize(
    ("stored", "node", "replicas"),
    [(VERSION_1, "node", 7), (VERSION_1, "clone", None), (VERSION_1.replace("7", "0"), "node", None)],
)
def test_version_1_of_the_saved_config_applies_if_it_is_whole_and_this_nodes(
    tmp_path, stored, node, replicas
):
    (tmp_path / FILE_NAME).write_text(stored)
    assert Agent(tmp_path, node).step() == replicas


def test_a_config_maps_volume_is_read_as_its_keys(tmp_path):
    (tmp_path / "..2026").mkdir()
    (tmp_path / "..2026/a").write_text("text")
    (tmp_path / "..data").symlink_to("..2026")
    for name in ("a", "removed"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    assert read_folder(tmp_path) == {"a": b"text"}


def test_a_folder_that_no_config_map_could_fill_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(bytes(2**20 + 1))
    assert "larger than 1 MiB" in read_folder(tmp_path)
    assert "No such file" in read_folder(tmp_path / "missing")
