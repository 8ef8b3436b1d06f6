"""Which fields are reported as having no effect."""

from gpuyard.controller.clusterpolicy.ignored_fields import ignored_fields
from tests.controller.clusterpolicy.builders import spec


def test_a_field_that_asks_for_nothing_is_not_reported():
    assert ignored_fields(spec(dra={"manageBinding": False}, dp={"allowIDs": []}), ["dra"]) == {}


def test_unknown_fields_are_reported_beside_those_that_do_not_apply():
    later = spec(
        vendors=["nvidia"],
        dp={"denyIDs": ["0x4626"], "affinity": {"podAffinity": {"a": 1}}, "new": 1},
        amd={},
    )
    expected = ["spec.amd", "spec.dp.affinity", "spec.dp.denyIDs", "spec.dp.new"]
    assert list(ignored_fields(later, ["dra"])) == expected


def test_defaults_that_the_api_server_has_filled_in_are_not_reported():
    stored = spec(inventory={"clusterName": "prod", "repeatHours": 12, "maxBacklog": 1_000_000})
    assert ignored_fields(stored, ["dra"]) == {}


def test_the_export_settings_are_reported_without_an_exporter():
    assert list(ignored_fields(spec(inventory={"repeatHours": 1}), ["dra"])) == ["spec.inventory.repeatHours"]


def test_intels_otlp_section_applies_without_xpu_manager():
    otlp = {"grpc": {"endpoint": "https://gateway:4317"}}
    policy = spec(resourceMonitoring=True, xpu={"otlp": otlp, "logLevel": 2})
    assert policy.effective_otlp.protocol == "grpc"
    assert ignored_fields(policy, ["dra"]) == {}
