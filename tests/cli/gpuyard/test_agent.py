"""How the flags and environment variables of `gpuyard agent` combine with `--policy-config`."""

import gc
import signal
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from gpuyard.api.modes import Mode
from gpuyard.cli.gpuyard import agent
from gpuyard.cli.gpuyard.main import app
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kubeletplugin import main


@pytest.fixture
def config_from(monkeypatch):
    """Run the command up to the agent's start, and return the config that the agent would get."""
    started = []

    async def record(settings):
        started.append(settings)

    monkeypatch.setattr(main, "run", record)
    # The command sets these up for a process of its own, which must not happen to the test's process.
    monkeypatch.setattr(agent, "json_logging", nullcontext)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def invoke(*flags, **env):
        grpc_defaults = {"GRPC_VERBOSITY": None, "GRPC_ENABLE_FORK_SUPPORT": None}
        result = CliRunner().invoke(app, ["agent", "--node-name=a", *flags], env=grpc_defaults | env)
        assert result.exit_code == 0, result.output
        return started[-1].config

    return invoke


def test_with_no_flag_the_agent_has_the_defaults(config_from):
    assert config_from() == AgentConfig()


def test_flags_that_are_not_given_leave_the_config_alone(config_from):
    config = AgentConfig(("intel",), mode=Mode.DP, allow_mps=True, device_taints=False, pod_annotation=False)
    assert config_from(f"--policy-config={config.to_json()}") == config


@pytest.mark.parametrize(
    ("flag", "setting", "value"),
    [
        ("--mode=DP", "mode", "dp"),
        ("--vendors=intel", "vendors", ("intel",)),
        ("--allow-ids=Intel:0x56C0", "allow_ids", {"intel": ["0x56c0"]}),
        ("--deny-ids=nvidia:0x2330", "deny_ids", {"nvidia": ["0x2330"]}),
        ("--by-path=intel:all", "by_path", {"intel": "all"}),
        ("--monitoring-resources", "resource_monitoring", True),
        ("--mig-on-demand", "mig_on_demand", True),
        ("--mig-strategy=mixed", "mig_strategy", "mixed"),
        ("--manage-binding", "manage_binding", True),
        ("--allow-mps", "allow_mps", True),
        ("--rescan-interval=0.5", "rescan_interval_seconds", 0.5),
        ("--vendor-metrics=nvidia", "vendor_metrics", ("nvidia",)),
        ("--no-vendor-metrics=intel", "no_vendor_metrics", ("intel",)),
        ("--check-interval=9", "check_interval_seconds", 9),
        ("--core-temperature-threshold=88", "core_temperature_threshold", 88),
        ("--memory-temperature-threshold=77", "memory_temperature_threshold", 77),
        ("--hardware-xids=13,31", "hardware_xids", (13, 31)),
        ("--application-xids=79", "application_xids", (79,)),
        ("--ignored-xids=63", "ignored_xids", (63,)),
        ("--unknown-xids=hardware", "unknown_xids", "hardware"),
        ("--no-wait-for-fabric", "wait_for_fabric", False),
        ("--no-device-taints", "device_taints", False),
        ("--no-pod-annotation", "pod_annotation", False),
        ("--pod-mapper-max-consecutive-failures=3", "max_annotation_failures", 3),
    ],
)
def test_a_flag_overrides_only_its_own_setting(config_from, flag, setting, value):
    assert config_from(f"--policy-config={AgentConfig().to_json()}", flag) == AgentConfig(**{setting: value})


def test_an_environment_variable_overrides_the_config(config_from):
    config = config_from(GPUYARD_POLICY_CONFIG='{"mode": "dp", "allow_mps": true}', GPUYARD_MODE="none")
    assert config == AgentConfig(mode=Mode.NONE, allow_mps=True)


def test_the_agent_ignores_the_variable_that_configures_gpuyard_runtime(config_from):
    assert config_from(GPUYARD_CONFIG="containerd=/etc/containerd/config.toml") == AgentConfig()


@pytest.mark.parametrize(("rescan", "check"), [(0.5, 0.5), (600, 5)])
def test_with_no_config_a_short_rescan_interval_shortens_the_check_interval(config_from, rescan, check):
    assert config_from(f"--rescan-interval={rescan}").check_interval_seconds == check
