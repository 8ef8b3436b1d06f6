"""Marking a policy field is all that it takes to give the agent a new setting."""

from typing import Annotated

import pytest
from pydantic import Field

from gpuyard.api.clusterpolicy.for_agent import ForAgent
from gpuyard.api.clusterpolicy.health import Health
from gpuyard.api.clusterpolicy.spec import PolicySpec
from gpuyard.api.modes import Mode
from hack.agent_settings import source


def generated_defaults(health_section):
    class Spec(PolicySpec):
        health: health_section = health_section()

    namespace = {"__name__": __name__}
    exec(source(Spec.model_validate({"resourceRegistration": "dra"})), namespace)
    return namespace["PolicySettings"]()


def test_a_marked_field_becomes_a_setting_with_the_policys_default():
    class WithFans(Health):
        fan_speeds: Annotated[list[int], ForAgent()] = Field([70, 30], max_length=4)

    defaults = generated_defaults(WithFans)
    assert defaults.fan_speeds == (30, 70)
    assert defaults.mode is Mode.DRA


def test_an_unmarked_field_does_not_reach_the_agent():
    assert not hasattr(generated_defaults(Health), "evict_pods")


def test_two_settings_cannot_have_one_name():
    class WithMode(Health):
        mode: Annotated[str, ForAgent()] = "strict"

    with pytest.raises(ValueError, match=r"give spec\.health\.mode another name"):
        generated_defaults(WithMode)


def test_a_type_that_the_agent_cannot_decode_is_refused():
    class WithMap(Health):
        limits: Annotated[dict[str, int], ForAgent()] = Field({})

    with pytest.raises(TypeError, match="ForAgent takes"):
        generated_defaults(WithMap)
