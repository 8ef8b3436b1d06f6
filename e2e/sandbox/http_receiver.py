"""An HTTP server that records what the inventory's HTTP exporter posts to it."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass(frozen=True)
class Post:
    path: str
    headers: dict[str, str]
    records: list[dict[str, str]]


class HttpReceiver:
    def __init__(self, host: str = "127.0.0.1") -> None:
        self.posts: list[Post] = []
        self.status = 204
        self.answering = threading.Event()
        """While this is cleared, requests hang."""
        self.answering.set()
        self._host = host
        self._port = 0
        self.start()
        self.url = f"http://{host}:{self._port}/gpus"

    def start(self) -> None:
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                records = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                receiver.answering.wait()
                status = receiver.status
                if status < 300:
                    receiver.posts.append(Post(self.path, dict(self.headers), records))
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_: Any, **__: Any) -> None:
                """Nothing is logged."""

        self._server = ThreadingHTTPServer((self._host, self._port), Handler)
        self._port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def records(self) -> list[dict[str, str]]:
        return [record for post in self.posts for record in post.records]
