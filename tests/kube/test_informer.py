"""The answers that a real API server gives only rarely. The cluster suites cover the usual ones."""

import asyncio
import json
from contextlib import aclosing
from urllib.parse import parse_qsl, urlsplit

from gpuyard.kube.client import Client
from gpuyard.kube.control_loop import cancel_and_wait
from gpuyard.kube.credentials import ClientConfig
from gpuyard.kube.informer import Informer
from gpuyard.kube.kinds import GPU_CORDON
from gpuyard.kube.store import Store
from tests.support.http_servers import Responder

NO_GROUPS = 200, {}, b'{"groups": []}'
DISCOVERY = [
    (200, {}, json.dumps({"groups": [{"versions": [{"groupVersion": GPU_CORDON.api_version}]}]}).encode()),
    (200, {}, json.dumps({"resources": [{"name": GPU_CORDON.plural}]}).encode()),
]


def item(name, version=1):
    return {"metadata": {"name": name, "resourceVersion": str(version)}}


def page(version, *names, token=""):
    metadata = {"resourceVersion": str(version), "continue": token}
    return 200, {}, json.dumps({"metadata": metadata, "items": [item(name) for name in names]}).encode()


def events(*pairs):
    return (
        200,
        {},
        b"".join(json.dumps({"type": kind, "object": body}).encode() + b"\n" for kind, body in pairs),
    )


def refusal(status):
    return status, {}, b'{"message": "refused"}'


def follow(answers, changes):
    """Return the informer, the store's contents after each of its first changes, and the queries sent."""
    remaining = iter(answers)
    contents = []
    queries = []

    def answer(method, path, headers, body):
        queries.append(dict(parse_qsl(urlsplit(path).query)))
        return next(remaining, events())

    async def load():
        return ClientConfig(host=f"http://127.0.0.1:{server.server_port}")

    async def run():
        done = asyncio.Event()

        def record():
            contents.append(sorted(store.values()))
            if len(contents) == changes:
                done.set()

        store = Store(lambda body: body["metadata"]["name"], record)
        async with aclosing(await Client.from_loader(load, 30)) as client, asyncio.timeout(60):
            informer = Informer("cordons", client, GPU_CORDON, store, recheck_seconds=0.01)
            task = asyncio.create_task(informer.loop.run())
            await done.wait()
            await cancel_and_wait([task])
            return informer

    with Responder(answer) as server:
        return asyncio.run(run()), contents, queries


def test_a_listing_of_several_pages_is_shown_at_once():
    _, contents, queries = follow([page(5, "a", token="next"), page(5, "b")], changes=1)
    assert contents == [["a", "b"]]
    assert queries[1]["continue"] == "next"


def test_a_listing_whose_token_expires_starts_again():
    _, contents, queries = follow([page(5, "a", token="next"), refusal(410), page(9, "b")], changes=1)
    assert contents == [["b"]]
    assert "continue" not in queries[2]


def test_a_watch_resumes_from_its_bookmark():
    answers = [page(5), events(("BOOKMARK", item("", 8))), events(("ADDED", item("a", 9)))]
    _, contents, queries = follow(answers, changes=2)
    assert contents == [[], ["a"]]
    assert [query["resourceVersion"] for query in queries[1:3]] == ["5", "8"]


def test_an_expired_watch_leads_to_a_new_listing():
    informer, contents, _ = follow([page(5, "a"), events(("ERROR", {"code": 410})), page(9, "b")], changes=2)
    assert contents == [["a"], ["b"]]
    assert informer.loop.failures == 0


def test_a_kind_that_is_not_served_is_empty_until_it_appears():
    informer, contents, _ = follow([refusal(404), NO_GROUPS, refusal(404), page(5, "a")], changes=2)
    assert contents == [[], ["a"]]
    assert informer.loop.failures == 0


def test_a_proxy_that_answers_404_to_everything_empties_no_store():
    answers = [page(5, "a"), refusal(404), refusal(404), events(("ADDED", item("b", 6)))]
    _, contents, _ = follow(answers, changes=2)
    assert contents == [["a"], ["a", "b"]]


def test_a_forbidden_kind_is_a_failure_rather_than_empty():
    informer, contents, _ = follow([refusal(403), *DISCOVERY, page(5, "a")], changes=1)
    assert contents == [["a"]]
    assert informer.loop.failures == 1
