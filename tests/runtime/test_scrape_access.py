"""Which scrapes are told the names of pods, and how seldom the API server is asked about their tokens."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from gpuyard.kube.errors import ApiError
from gpuyard.runtime import authorizer, endpoints
from gpuyard.runtime.authorizer import DENIALS_PER_MINUTE, RETRY_SECONDS, TRUST_SECONDS, Authorizer
from gpuyard.runtime.metrics_proxy import MetricsProxy, without_workload_labels
from gpuyard.runtime.scrape_access import ScrapeAccess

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
    """Answers token and access reviews as an API server would. A token is its user's name."""

    def __init__(self):
        self.allowed = {"reader"}
        self.asked = 0
        self.now = 0.0
        self.is_down = False
        self.hangs = False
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
        denial = await self.authorizer.check(token, caller)
        return denial.status if denial else HTTPStatus.OK


@pytest.fixture
def api(monkeypatch):
    monkeypatch.setattr(authorizer, "_PAUSE_AFTER_DENIAL_SECONDS", 0)
    monkeypatch.setattr(authorizer, "_RENEWAL_WAIT_SECONDS", 0.05)
    return Reviews()


def test_an_allowed_token_is_reviewed_once_in_ten_minutes(api):
    async def scrape():
        assert await asyncio.gather(*(api.status("reader", caller) for caller in "aab")) == [200] * 3
        api.allowed.clear()
        api.now = TRUST_SECONDS - 1
        assert await api.status("reader") == 200
        assert api.asked == 2

    asyncio.run(scrape())


def test_a_revoked_token_is_denied_at_its_next_review(api):
    async def scrape():
        assert await api.status("reader") == 200
        api.allowed.clear()
        api.now = TRUST_SECONDS
        assert await api.status("reader") == 403
        assert await api.status("reader") == 403
        assert api.asked == 4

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


def test_an_unknown_token_is_not_trusted_until_an_outage_ends(api):
    async def scrape():
        api.is_down = True
        assert {await api.status("reader") for _ in range(DENIALS_PER_MINUTE + 1)} == {503}
        api.is_down = False
        assert await api.status("reader") == 200

    asyncio.run(scrape())


def test_a_missing_token_needs_no_review(api):
    assert asyncio.run(api.status(None)) == 401
    assert api.asked == 0


def test_a_caller_with_many_bad_tokens_is_throttled_for_a_minute(api):
    async def scrape():
        statuses = [await api.status(f"forged-{number}") for number in range(100)]
        assert statuses[0] == 401
        assert statuses[-1] == 429
        assert api.asked == DENIALS_PER_MINUTE
        api.now = 60
        assert await api.status("forged-again") == 401

    asyncio.run(scrape())


def test_a_throttled_caller_keeps_no_other_caller_out(api):
    async def scrape():
        for number in range(100):
            await api.status(f"forged-{number}")
        assert await api.status("reader", "10.0.0.2") == 200

    asyncio.run(scrape())


def test_a_caller_gets_one_review_at_a_time(api):
    async def scrape():
        statuses = await asyncio.gather(*(api.status(f"forged-{number}") for number in range(10)))
        assert statuses == [401, *[429] * 9]

    asyncio.run(scrape())


def test_a_scraper_without_the_role_is_reviewed_ever_less_often_until_it_has_it(api):
    async def scrape():
        for now in range(0, 3600, 15):
            api.now = now
            assert await api.status("prometheus") == 403
        assert api.asked < 2 * 25
        api.allowed.add("prometheus")
        api.now += 300
        assert await api.status("prometheus") == 200

    asyncio.run(scrape())


def test_without_workload_labels_each_gpu_has_one_series():
    assert without_workload_labels(EXPORTED) == ANONYMOUS


@asynccontextmanager
async def proxied_exporter(api):
    """Yield a function that gets a page of the proxy, and another that stops the exporter behind it."""
    pages = {"/metrics": lambda: web.Response(text=EXPORTED)}
    async with AsyncExitStack() as exporter, aiohttp.ClientSession() as session:
        exporter_port = await exporter.enter_async_context(endpoints.serve(pages, "127.0.0.1", 0))
        proxy = MetricsProxy(ScrapeAccess(api), session, exporter_port)
        async with endpoints.serve({}, "127.0.0.1", 0, proxy.handlers()) as port:

            async def get(path, token=None):
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                async with session.get(f"http://127.0.0.1:{port}{path}", headers=headers) as response:
                    text = await response.text()
                    return SimpleNamespace(status=response.status, text=text.partition("# HELP gpuyard_")[0])

            yield get, exporter.aclose


@pytest.mark.parametrize(
    ("token", "expected"),
    [("reader", EXPORTED + "\n"), (None, ANONYMOUS), ("forged", ANONYMOUS), ("tenant", ANONYMOUS)],
    ids=["reader", "no token", "forged token", "no role"],
)
def test_the_proxy_names_pods_only_to_a_reader(api, token, expected):
    async def scrape():
        async with proxied_exporter(api) as (get, _):
            return await get("/metrics", token)

    page = asyncio.run(scrape())
    assert page.status == 200
    assert page.text == expected


def test_the_proxy_is_ready_only_while_its_exporter_listens(api):
    async def probe():
        async with proxied_exporter(api) as (get, stop_exporter):
            assert await get("/readyz") == SimpleNamespace(status=200, text="ok\n")
            await stop_exporter()
            assert (await get("/readyz")).status == 503
            assert (await get("/metrics")).status == 502

    asyncio.run(probe())
