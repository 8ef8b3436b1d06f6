"""Who is told the names of pods, and how seldom the API server is asked about it."""

import asyncio
from http import HTTPStatus
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from gpuyard.controller.clusterpolicy import references
from gpuyard.controller.clusterpolicy.components import monitoring, vendor_exporters
from gpuyard.domain.agent_config import AgentConfig
from gpuyard.kube.control_loop import ControlLoop
from gpuyard.kube.errors import ApiError
from gpuyard.kubeletplugin.allocations import KubeletUsage, PodDevice, PodInfo
from gpuyard.kubeletplugin.pods import attribution, lister
from gpuyard.kubeletplugin.pods.tracker import PodTracker
from gpuyard.kubeletplugin.state import StateStore
from gpuyard.runtime import authorizer, endpoints
from gpuyard.runtime.authorizer import DENIALS_PER_MINUTE, RETRY_SECONDS, TRUST_SECONDS, Authorizer
from gpuyard.runtime.metrics_proxy import MetricsProxy, without_workload_labels
from gpuyard.runtime.scrape_access import ScrapeAccess
from tests.controller.clusterpolicy.components.test_agent import snapshot, spec

EXPORTED = """# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).
# TYPE DCGM_FI_DEV_GPU_UTIL gauge
DCGM_FI_DEV_GPU_UTIL{gpu="0",modelName="A \\"}, GPU",container="main",namespace="vision",pod="train"} 60
DCGM_FI_DEV_GPU_UTIL{gpu="0",modelName="A \\"}, GPU",pod_name="other",pod_uid="1",vgpu="2"} 60
DCGM_FI_DEV_GPU_UTIL{gpu="1",dra_claim_name="train",dra_claim_namespace="vision",} 25 1700000000\r
DCGM_FI_DEV_GPU_UTIL{gpu="2",pod="tr"ain"} 1
go_goroutines 7"""
ANONYMOUS = """# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).
# TYPE DCGM_FI_DEV_GPU_UTIL gauge
DCGM_FI_DEV_GPU_UTIL{gpu="0",modelName="A \\"}, GPU"} 60
DCGM_FI_DEV_GPU_UTIL{gpu="1"} 25 1700000000
go_goroutines 7
"""


class Reviews:
    """Answers reviews as an API server would, on which a token is its user's name."""

    def __init__(self):
        self.allowed, self.asked, self.now = {"reader"}, 0, 0.0
        self.is_down = self.hangs = False
        self.authorizer = Authorizer(self, "metrics", [None], lambda: self.now)

    async def create(self, path, body):
        self.asked += 1
        await (asyncio.Event().wait() if self.hangs else asyncio.sleep(0))
        if self.is_down:
            raise ApiError(None, "Cannot connect")
        if path.endswith("tokenreviews"):
            token = body["spec"]["token"]
            return {"status": {"authenticated": "forged" not in token, "user": {"username": token}}}
        return {"status": {"allowed": body["spec"]["user"] in self.allowed}}

    async def status(self, token, caller="10.0.0.1"):
        refusal = await self.authorizer.check(token, caller)
        return refusal.status if refusal else HTTPStatus.OK


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(authorizer, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(authorizer, "_RENEWAL_WAIT_SECONDS", 0.05)
    return Reviews()


def test_a_token_is_reviewed_once_in_ten_minutes_and_then_loses_a_right_that_was_taken_away(api):
    async def scrape():
        assert await asyncio.gather(*(api.status("reader", caller) for caller in "aab")) == [200] * 3
        api.allowed.clear()
        api.now = TRUST_SECONDS - 1
        assert (await api.status("reader"), api.asked) == (200, 2)
        api.now = TRUST_SECONDS
        assert (await api.status("reader"), await api.status("reader"), api.asked) == (403, 403, 4)

    asyncio.run(scrape())


@pytest.mark.parametrize("outage", ["is_down", "hangs"])
def test_an_outage_of_the_api_server_changes_nothing_for_a_known_token(api, outage):
    async def scrape():
        await api.status("reader")
        setattr(api, outage, True)
        api.now = TRUST_SECONDS
        for _ in range(RETRY_SECONDS * 3):
            assert await api.status("reader") == 200
            api.now += 1
        assert 2 < api.asked <= 2 + 3

    asyncio.run(scrape())


def test_an_unknown_token_is_not_trusted_during_an_outage_and_is_at_once_afterwards(api):
    async def scrape():
        api.is_down = True
        assert {await api.status("reader") for _ in range(DENIALS_PER_MINUTE + 1)} == {503}
        api.is_down = False
        assert await api.status("reader") == 200

    asyncio.run(scrape())


def test_bad_tokens_cause_few_reviews_and_keep_no_other_caller_out(api):
    async def scrape():
        assert (await api.status(None), api.asked) == (401, 0)
        statuses = [await api.status(f"forged-{number}") for number in range(100)]
        assert (statuses[0], statuses[-1], api.asked) == (401, 429, DENIALS_PER_MINUTE)
        assert await api.status("reader", "10.0.0.2") == 200
        at_once = await asyncio.gather(*(api.status(f"forged-{n}", "10.0.0.3") for n in range(100, 110)))
        assert at_once == [401, *[429] * 9]
        api.now = 60
        assert await api.status("forged-again") == 401

    asyncio.run(scrape())


def test_a_scraper_without_the_role_is_reviewed_ever_less_often_and_gets_in_once_it_has_it(api):
    async def scrape():
        for api.now in range(0, 3600, 15):
            assert await api.status("prometheus") == 403
        assert api.asked < 2 * 25
        api.allowed.add("prometheus")
        api.now += 300
        assert await api.status("prometheus") == 200

    asyncio.run(scrape())


def test_an_exporters_text_loses_its_tenants_and_keeps_one_series_for_each_gpu():
    assert without_workload_labels(EXPORTED) == ANONYMOUS


def test_the_proxy_names_pods_only_to_a_reader_and_is_ready_only_with_its_exporter(api):
    async def scrape():
        exporter = endpoints.serve({"/metrics": lambda: web.Response(text=EXPORTED)}, "127.0.0.1", 0)
        async with aiohttp.ClientSession() as session:
            proxy = MetricsProxy(ScrapeAccess(api), session, await exporter.__aenter__())
            async with endpoints.serve({}, "127.0.0.1", 0, proxy.handlers()) as port:

                async def get(path, token=None):
                    headers = {"Authorization": f"Bearer {token}"} if token else {}
                    async with session.get(f"http://127.0.0.1:{port}{path}", headers=headers) as answer:
                        return answer.status, (await answer.text()).partition("# HELP gpuyard_")[0]

                assert await get("/metrics", "reader") == (200, EXPORTED + "\n")
                for token in (None, "forged", "tenant"):
                    assert await get("/metrics", token) == (200, ANONYMOUS)
                assert await get("/readyz") == (200, "ok\n")
                await exporter.__aexit__(None, None, None)
                assert [(await get(path))[0] for path in ("/readyz", "/metrics")] == [503, 502]

    asyncio.run(scrape())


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
    assert (plan.condition.reason, len(monitors), names) == (reason, 4, with_token)


def test_dcgm_exporter_is_reached_only_through_the_proxy_and_has_no_token():
    objects = {item["metadata"]["name"]: item for item in vendor_exporters.plan(monitored(None)).objects}
    pod = objects["gpuyard-dcgm-exporter-dra"]["spec"]["template"]["spec"]
    exporter, proxy = pod["containers"]
    assert {"name": "DCGM_EXPORTER_LISTEN", "value": "127.0.0.1:9401"} in exporter["env"]
    assert (proxy["args"][1], proxy["ports"][0]["containerPort"]) == ("--exporter-port=9401", 9400)
    assert (pod["automountServiceAccountToken"], "token" in str(exporter)) == (False, False)


async def fail_once(chore):
    task = asyncio.create_task(chore.run())
    await chore.run_and_wait()
    task.cancel()
    assert "/vision/" in chore.problem


async def refuse(path="/api/v1/namespaces/vision/pods/train", body=None):
    raise ApiError(500, f"PATCH {path} got 500")


def test_a_probe_quotes_no_error_that_may_name_a_tenant():
    async def probe():
        await fail_once(marked := ControlLoop("claims", refuse, None, redact_errors=True))
        await fail_once(plain := ControlLoop("evictions", refuse, None))
        return endpoints.failing_loops([marked]) + endpoints.failing_loops_without_causes([plain])

    assert asyncio.run(probe()) == [
        f"{name}: it is failing, and the log has the cause" for name in ("claims", "evictions")
    ]


def test_the_agents_probe_does_not_name_the_pod_that_it_cannot_annotate(monkeypatch):
    async def list_pods():
        return {"vision/train": PodInfo()}

    monkeypatch.setattr(lister, "pod_lister", lambda *_: list_pods)
    monkeypatch.setattr(lister, "kubelet_access", lambda _: None)
    monkeypatch.setattr(attribution, "devices_annotations", lambda *_: {"vision/train": "{}"})

    async def probe():
        node = StateStore("node", AgentConfig(["nvidia"]))
        uses = KubeletUsage(frozenset({PodDevice("vision/train", "nvidia.com/gpu", "0")}))
        node.update(is_leader=True, gpus={"nvidia": [object()], "intel": []}, usage=uses)
        inventory = SimpleNamespace(pod_annotation=True, pod_interval=1, max_failures=1)
        tenants = PodTracker(
            SimpleNamespace(inventory=inventory, node_name="node"),
            node,
            SimpleNamespace(timeout=1, patch=refuse),
            SimpleNamespace(warn=lambda *_: None),
            SimpleNamespace(chore=ControlLoop("kubelet", None, None)),
            None,
        )
        await fail_once(tenants.loop)
        return tenants.problem()

    assert asyncio.run(probe()) == "pod annotations: it is failing, and the log has the cause"
