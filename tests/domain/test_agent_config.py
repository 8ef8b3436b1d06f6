"""How the policy's settings reach the agent."""

import re
import subprocess
import sys

import pytest

from gpuyard.api.clusterpolicy.for_agent import agent_settings
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.health import XidClass
from gpuyard.controller.clusterpolicy.components.agent_config import agent_config
from gpuyard.domain.agent_config import AgentConfig


def config_of(**fields):
    return agent_config(PolicySpec.model_validate({"resourceRegistration": "dra", **fields}))


def test_an_agent_with_no_policy_has_the_policys_defaults():
    defaults = list(agent_settings(PolicySpec.model_validate({"resourceRegistration": "dra"})))
    assert defaults
    for setting in defaults:
        assert getattr(AgentConfig(), setting.name) == setting.value


def test_the_agent_reads_what_the_controller_writes():
    config = config_of(
        resourceRegistration="dp",
        health={"xids": {"hardware": [63, 13], "unknown": "application"}, "deviceTaints": False},
        nvidia={"migStrategy": "mixed", "allowIDs": ["0x2330"]},
        dp={"byPathMode": "all"},
    )
    received = AgentConfig.from_json(config.to_json())
    assert received == config
    assert received.unknown_xids is XidClass.APPLICATION
    assert received.xids == {13: XidClass.HARDWARE, 63: XidClass.HARDWARE}


def test_a_field_that_only_the_controller_reads_rolls_no_pod():
    changed = config_of(
        health={"evictPods": True}, inventory={"retentionDays": 7}, dra={"orphanAfterSeconds": 1}
    )
    assert changed.to_json() == config_of().to_json()


def test_by_default_no_vendors_metric_names_are_forced_on_or_off():
    assert config_of().vendor_metrics == ()
    assert config_of().no_vendor_metrics == ()


def test_the_policy_can_force_a_vendors_metric_names_on_or_off():
    config = config_of(metrics={"dcgmNames": True, "xpuNames": False})
    assert config.vendor_metrics == ("nvidia",)
    assert config.no_vendor_metrics == ("intel",)


def test_an_observer_serves_only_the_metric_names_that_were_asked_for():
    config = AgentConfig(vendor_metrics=["nvidia"])
    assert config.serves_vendor_metrics("nvidia", observing=True)
    assert not config.serves_vendor_metrics("intel", observing=True)
    assert config.serves_vendor_metrics("intel", observing=False)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"colour": 1}', "no setting named 'colour'"),
        ('{"mode": "both"}', "the setting mode is invalid"),
        ('{"allow_mps": 1}', "the setting allow_mps is invalid"),
        ('{"hardware_xids": [true]}', "the setting hardware_xids is invalid"),
        ('{"by_path": {"intel": "some"}}', "the setting by_path is invalid"),
        ('{"vendors": "intel"}', "the setting vendors is invalid"),
        ('{"rescan_interval_seconds": 0}', "0 is not a number above 0"),
        ('{"check_interval_seconds": NaN}', "nan is not a number above 0"),
    ],
)
def test_a_bad_config_is_refused_with_the_settings_name(text, error):
    with pytest.raises(ValueError, match=re.escape(error)):
        AgentConfig.from_json(text)


def test_the_agent_does_not_build_the_custom_resources_models():
    script = (
        "import sys, gpuyard.cli.gpuyard.main, gpuyard.kubeletplugin.main"
        "; print('gpuyard.api.fields' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
