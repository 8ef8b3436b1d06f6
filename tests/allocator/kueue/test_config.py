"""Reading Kueue's configuration file."""

import pytest

from gpuyard.allocator.kueue.config import KueueConfig


def config(text):
    return KueueConfig.of({"data": {"controller_manager_config.yaml": text}})


def test_kueues_configuration_reads_the_same_with_a_bom_or_crlf():
    text = (
        "resources:\n  deviceClassMappings:\n  - {name: a, deviceClassNames: [x, y]}\n"
        "  - {name: b, deviceClassNames: [z], sources: [{counter: {}}]}\n"
    )
    assert config(text) == config("\ufeff" + text.replace("\n", "\r\n")) == KueueConfig({"x": "a", "y": "a"})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a: [secret", "is not valid YAML at line 1"),
        ("[" * 10**5, "nests more than 32 deep"),
        ("secret", "controller_manager_config.yaml does not have the form"),
        (
            "resources: {deviceClassMappings: [{name: a secret}]}",
            "resources.deviceClassMappings.0.name does not",
        ),
    ],
    ids=["syntax", "depth", "scalar", "name"],
)
def test_a_bad_kueue_configuration_is_reported_without_quoting_it(text, problem):
    assert problem in config(text).problem
    assert "secret" not in config(text).problem


def test_a_mapping_that_does_not_count_devices_is_left_out():
    text = "resources: {deviceClassMappings: [{name: b, deviceClassNames: [z], sources: [{counter: {}}]}]}"
    assert config(text) == KueueConfig({})
