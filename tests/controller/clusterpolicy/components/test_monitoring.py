"""The objects for the Prometheus Operator."""

from gpuyard.controller.clusterpolicy.components import monitoring
from tests.controller.clusterpolicy.builders import snapshot, spec


def test_each_alert_links_to_its_section_of_the_policys_runbook():
    url = "https://wiki.example/gpu-runbook"
    policy = spec(prometheusIntegration=True, prometheus={"runbookURL": url})
    (rule,) = (item for item in monitoring.plan(snapshot(policy)).objects if item["kind"] == "PrometheusRule")
    (group,) = rule["spec"]["groups"]
    links = {alert["alert"]: alert["annotations"]["runbook_url"] for alert in group["rules"]}
    assert links["GPUUnhealthy"] == f"{url}#gpuunhealthy"
    assert all(link == f"{url}#{name.lower()}" for name, link in links.items())
