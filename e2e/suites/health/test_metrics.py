"""The metrics, through a real Prometheus and promtool."""

import base64
import json
import math
import re

import yaml

from e2e.sandbox import chart, programs
from e2e.sandbox.cluster_env import serials
from e2e.sandbox.kubeapi import pods
from e2e.sandbox.names import SLOTS
from e2e.sandbox.node_env import SLEEP_FOREVER, request, samples
from e2e.sandbox.services import RULES, Prometheus
from e2e.sandbox.waiting import until
from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.components import monitoring
from tests.controller.clusterpolicy.components.test_agent import snapshot, spec


def lint(text):
    """The vendors' names are as they are."""
    ours = "".join(line for line in text.splitlines(True) if not re.match(r"(# \w+ )?(DCGM_|hw_)", line))
    assert programs.run("promtool", "check", "metrics", input=ours) == ""


def service_monitors_token(site):
    """Follows the agents' ServiceMonitor to its Secret, as the Prometheus Operator does."""
    found = {references.METRICS_TOKEN[:2]: references.Referenced("1", {references.METRICS_TOKEN[2]: ""})}
    plan = monitoring.plan(
        snapshot(spec(resourceMonitoring=True, prometheusIntegration=True), references=found)
    )
    monitor = next(item for item in plan.objects if item["kind"] == "ServiceMonitor")
    source = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
    path = f"/api/v1/namespaces/{monitor['metadata']['namespace']}/secrets/{source['name']}"
    return base64.b64decode(
        until("the token", lambda: site.api.get(path).get("data"))[source["key"]]
    ).decode()


def check_who_gets_names(site, agent, names):
    def scrape(account=None, *audiences):
        if not account:
            return agent.get("/metrics").text
        path = f"/api/v1/namespaces/gpuyard/serviceaccounts/{account}/token"
        token = site.api.create(path, {"spec": {"audiences": audiences}})["status"]["token"]
        return agent.get("/metrics", headers={"Authorization": f"Bearer {token}"}).text

    def named(text):
        assert samples(text, "DCGM_FI_DEV_GPU_UTIL")
        found = [name for name in names if name in text]
        assert [s.value for s in samples(text, "gpuyard_scrape_authorized")] == [bool(found)]
        return found

    assert named(scrape("gpuyard-metrics-reader", "gpuyard.dev/metrics")) == names
    for caller in ((), ("default",), ("gpuyard-agent",), ("gpuyard-metrics-reader", "elsewhere")):
        assert named(scrape(*caller)) == []
    lint(text := scrape())
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    for daemon in (agent, site.controller):
        assert not re.search("default|alone|third", daemon.get("/readyz").text + daemon.get("/healthz").text)


def test_a_shared_gpu_counts_once_and_every_dashboard_query_has_data(site, real):
    site.open()
    real.simulate("h100:3,b60")
    real.set_nvml(0, utilization=60, memory_used=10 * 2**30)
    real.set_nvml(1, utilization=25)
    real.start()
    real.run_pod("first")
    for name in ("second", "third"):
        container = {"name": "main", "image": "busybox:1.37", "command": ["sh", "-c", SLEEP_FOREVER]}
        pod = {
            "containers": [container | {"resources": {"claims": [{"name": "gpu"}]}}],
            "resourceClaims": [{"name": "gpu", "resourceClaimName": "first"}],
        }
        site.api.create(pods("default"), {"metadata": {"name": name}, "spec": pod})
    real.run_pod("alone", request())
    real.host.fault(SLOTS[0], "xid=79")
    until("all four", lambda: sum("pod_uid" in s.labels for s in real.holders()) == 4)
    lint(text := real.scrape_as_prometheus())
    uid = real.pod("alone")["metadata"]["uid"]
    check_who_gets_names(site, real.agent, ['"default"', '"first"', '"third"', '"alone"', '"main"', uid])
    lint(site.controller.get("/metrics").text)
    assert (
        "# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter\nDCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{" in text
    )

    daemons = {"gpuyard-agent": real.agent, "gpuyard-controller": site.controller}
    jobs = {job: [daemon.url().removeprefix("http://")] for job, daemon in daemons.items()}
    tokens = {"gpuyard-agent": service_monitors_token(site)}
    site.callback((prometheus := Prometheus(site.cluster.space, jobs, tokens)).process.stop)

    def value(expression):
        return until(expression, lambda: prometheus.query(expression))[0][1]

    on_first = f'{{slot="{SLOTS[0]}"}}'
    assert (value(f"sum(gpuyard_gpu_utilization_ratio{on_first})"), value("sum(DCGM_FI_DEV_GPU_UTIL)")) == (
        0.6,
        85,
    )
    by_pod = "gpuyard_gpu_holder_share_ratio * on (node, slot) group_left () gpuyard_gpu_utilization_ratio"
    shares = {labels["pod"]: round(share, 6) for labels, share in prometheus.query(by_pod)}
    assert shares == {"first": 0.2, "second": 0.2, "third": 0.2, "alone": 0.25}
    ((labels, _),) = prometheus.query('DCGM_FI_DEV_GPU_UTIL{pod!=""}')
    assert (
        labels.items()
        >= {
            "gpu": "1",
            "UUID": real.host.machine.cards[1].nvml["uuid"],
            "pci_bus_id": "00000000:19:00.0",
            "device": "nvidia1",
            "Hostname": real.node.name,
            "namespace": "default",
            "pod": "alone",
            "container": "main",
            "dra_claim_name": "alone",
        }.items()
    )
    assert value('DCGM_FI_DEV_FB_USED{gpu="0"}') == 10240
    assert (
        value(f'hw_temperature_celsius{{statistic="max",node="{real.node.name}",hw_sensor_location="gpu"}}')
        == 40
    )
    assert value('gpuyard_agent_call_duration_seconds_count{call="prepare",driver="gpu.nvidia.com"}') >= 2
    assert value("gpuyard_controller_reconcile_duration_seconds_count") > 0
    assert value(f'ALERTS{{alertname="GPUUnhealthy",serial="{serials(real)[0]}"}}') == 1

    # Without the token, a Prometheus gets every other series.
    anonymous = {
        line.partition("{")[0].partition(" ")[0] for line in real.agent.get("/metrics").text.splitlines()
    }
    scraped = {
        labels["__name__"] for labels, _ in prometheus.query('{job="gpuyard-agent",slot!="",alertname=""}')
    }
    assert scraped - anonymous == {"gpuyard_gpu_holder_info", "gpuyard_gpu_holder_share_ratio"}
    assert real.values("gpuyard_gpu_pods", vendor="nvidia") == [3, 1, 0]

    variables = {"node": real.node.name, "serial": serials(real)[0], "namespace": "default"}
    config_map = yaml.safe_load(
        chart.render("--set=dashboards.enabled=true", "--show-only=templates/dashboards.yaml")
    )
    assert sorted(config_map["data"]) == ["fleet.json", "gpu.json", "node.json", "tenant.json"]
    until("two scrapes", lambda: prometheus.query("rate(gpuyard_gpu_energy_joules_total[1m])"))
    real.run_pod("later")  # For a rate of calls.
    for dashboard in map(json.loads, config_map["data"].values()):
        for variable in dashboard["templating"]["list"][1:]:
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            assert variables[variable["name"]] in [
                labels.get(label) for labels, _ in prometheus.query(metric)
            ]
        for panel in dashboard["panels"]:
            query = re.sub(r"\$(\w+)", lambda name: variables.get(name[1], "5m"), panel["targets"][0]["expr"])
            until(query, lambda: any(not math.isnan(v) for _, v in prometheus.query(query)))  # noqa: B023


def test_the_vendors_names_can_be_left_out_and_odd_text_stays_text(site):
    rig = site.node("geforce,flex170")
    rig.set_nvml(0, name='A "GPU" \\ {x="1"} untyped')
    rig.start("--no-vendor-metrics=intel")
    assert [s.labels["modelName"] for s in rig.metric("DCGM_FI_DEV_GPU_TEMP")] == [
        'A "GPU" \\ {x="1"} untyped'
    ]
    assert (rig.values("hw_gpu_info"), rig.values("gpuyard_gpu_temperature_celsius")) == ([], [35, 40])
    # Neither reports these, and a simulated Intel card has no idle counter to give its load.
    assert (rig.values("gpuyard_gpu_nvlink_bytes_total"), rig.values("DCGM_FI_DEV_MEMORY_TEMP")) == ([], [])
    assert [s.labels["vendor"] for s in rig.metric("gpuyard_gpu_utilization_ratio")] == ["nvidia"]


def test_each_alert_fires_as_it_should_and_has_a_section_in_the_runbook():
    cases = programs.PROJECT / "e2e/suites/health/alerts.yaml"
    assert "SUCCESS" in programs.run("promtool", "test", "rules", cases)
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules if f'alertname="{rule["alert"]}"' not in cases.read_text()] == []
    for rule in rules:
        file, _, section = rule["annotations"]["runbook_url"].partition("#")
        assert f"\n## {section}\n" in (programs.PROJECT / file).read_text().lower()
