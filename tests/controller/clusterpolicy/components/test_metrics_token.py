"""Which ServiceMonitors and exporters get the token that may see the names of pods."""

import pytest

from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.components import monitoring, vendor_exporters
from tests.controller.clusterpolicy.builders import snapshot, spec


def monitored(found):
    images = {"dcgmExporter": {"image": "dcgm"}, "xpu": {"image": "xpumd"}}
    policy = spec(resourceMonitoring=True, prometheusIntegration=True, **images)
    return snapshot(policy, references={references.METRICS_TOKEN[:2]: found})


@pytest.mark.parametrize(
    ("found", "reason", "with_token"),
    [
        (references.Referenced("1", {"token": ""}), "Applied", ["gpuyard-agent", "gpuyard-dcgm-exporter"]),
        (references.Referenced("1", {}), "NoToken", []),
        (None, "NoToken", []),
    ],
)
def test_the_token_goes_only_to_those_who_check_it_and_its_lack_stops_no_scrape(found, reason, with_token):
    plan = monitoring.plan(monitored(found))
    monitors = [item for item in plan.objects if item["kind"] == "ServiceMonitor"]
    names = [item["metadata"]["name"] for item in monitors if "authorization" in item["spec"]["endpoints"][0]]
    assert plan.condition.reason == reason
    assert len(monitors) == 4
    assert names == with_token


def test_dcgm_exporter_is_reached_only_through_the_proxy_and_has_no_token():
    objects = {item["metadata"]["name"]: item for item in vendor_exporters.plan(monitored(None)).objects}
    pod = objects["gpuyard-dcgm-exporter-dra"]["spec"]["template"]["spec"]
    exporter, proxy = pod["containers"]
    assert {"name": "DCGM_EXPORTER_LISTEN", "value": "127.0.0.1:9401"} in exporter["env"]
    assert proxy["args"][1] == "--exporter-port=9401"
    assert proxy["ports"][0]["containerPort"] == 9400
    assert pod["automountServiceAccountToken"] is False
    assert "token" not in str(exporter)
