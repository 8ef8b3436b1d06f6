"""The part `health`: the time from an Xid or a log line to the tainted slice, and the cost of monitoring."""

import statistics
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

from e2e.sandbox.agent import Agent
from e2e.sandbox.cluster import Cluster
from e2e.sandbox.process_usage import cpu_ms, rss_mib
from e2e.sandbox.waiting import until
from gpuyard.simulator import models
from gpuyard.simulator.host import SimulatedHost

INTERVAL_SECONDS = 15
"""The time between two scrapes, and between two OTLP pushes."""

_SCRAPES = 20


class _Gateway(BaseHTTPRequestHandler):
    """An OTLP gateway that accepts and discards everything."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object, **__: object) -> None:
        """Nothing is printed."""


def measure(runs: int) -> Iterator[dict[str, float]]:
    with Cluster("DRADeviceTaints=true") as cluster, cluster.space.network():
        gateway = HTTPServer(("127.0.0.1", 0), _Gateway)
        Thread(target=gateway.serve_forever, daemon=True).start()
        node = cluster.add_bare_node("node-0")
        host = SimulatedHost.create(node.folder / "host", models.machine("h100:8", "bench"))
        address = host.machine.cards[0].address
        endpoint = f"--otlp-endpoint=http://127.0.0.1:{gateway.server_port}"
        agent = Agent(
            node, host.root, cluster.agent_kubeconfig, endpoint, f"--otlp-interval={INTERVAL_SECONDS}"
        )

        def tainted() -> bool:
            slices = until("the slice", lambda: cluster.api.slices(node.name))
            return "taints" in slices[0]["spec"]["devices"][0]

        def milliseconds_to_taint(fault: str) -> float:
            began = time.perf_counter()
            host.fault(address, fault)
            until("the taint", tainted, longest_pause=0.02)
            elapsed = time.perf_counter() - began
            host.replace_card(address)
            until("a healthy GPU", lambda: not tainted())
            return elapsed * 1e3

        for _ in range(runs):
            until("a healthy GPU", lambda: not tainted())
            scrapes = [
                agent.get("/metrics").raise_for_status().elapsed.total_seconds() * 1e3
                for _ in range(_SCRAPES)
            ]
            before = cpu_ms(agent.process.pid)
            agent.get("/metrics")
            time.sleep(INTERVAL_SECONDS)
            millicores = (cpu_ms(agent.process.pid) - before) / INTERVAL_SECONDS
            yield {
                "fault_ms": milliseconds_to_taint("xid=79,silent"),
                "log_line_ms": milliseconds_to_taint("xid=119,log-only"),
                "scrape_ms": statistics.median(scrapes),
                "monitored_mib": rss_mib(agent.process.pid),
                "monitored_millicores": millicores,
            }
        gateway.shutdown()
