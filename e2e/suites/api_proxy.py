"""A proxy between a daemon and the real API server, which records requests and misbehaves on demand."""

import http.client
import re
import ssl
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EXPIRED = b'{"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}}\n'


class ApiProxy(ThreadingHTTPServer):
    # The controller opens a dozen connections at once, and one that finds the queue full waits a second.
    request_queue_size = 128

    def __init__(self, cluster, token=None, watched="resourceslices"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = cluster.server.removeprefix("https://")
        self.tls = ssl.create_default_context(cafile=cluster.ca_file)
        url = f"http://127.0.0.1:{self.server_port}"
        self.token = token or cluster.token()
        """No client sends a token over plain HTTP, so the proxy adds it, as `kubectl proxy` does."""
        self.kubeconfig = cluster.write_kubeconfig("proxied", self.token, url)
        self.watched = watched
        """Only this resource's watches are counted and answered. Requests for the Lease are never counted."""
        self.requests = []
        self.watch_answers = []
        """The status and the body with which to answer the next watches."""
        self.epoch = 0
        """When this changes, the open connections go silent without closing."""
        self.answers = {}
        """The bodies to send in place of the server's, by path."""
        self.refusals = []
        """For each of these byte strings, the next request whose body contains it gets a 503."""
        self.held = None
        """Requests for this path wait until `released` is set."""
        self.released = threading.Event()
        self.waiting = 0
        """The number of requests for `held` so far."""
        self.silent = False
        """While this is true, no request is answered."""
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def count(self, kind):
        return self.requests.count(kind)

    def __exit__(self, *_):
        self.closing.set()
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        proxy = self.server
        epoch = self.server.epoch
        kind = "WATCH" if re.search("watch=(1|true)", self.path) else self.command
        is_other_watch = kind == "WATCH" and f"/{proxy.watched}?" not in self.path
        answer = (
            proxy.watch_answers.pop(0)
            if kind == "WATCH" and not is_other_watch and proxy.watch_answers
            else None
        )
        if not (is_other_watch or "/leases" in self.path):
            proxy.requests.append("DRY RUN" if "dryRun" in self.path else kind)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if refusal := next((text for text in proxy.refusals if text in body), None):
            proxy.refusals.remove(refusal)
            answer = 503, b"overloaded"
        if self.path.partition("?")[0] == proxy.held:
            proxy.waiting += 1
            proxy.released.wait()
        if proxy.silent:
            proxy.closing.wait()
        elif self.path in proxy.answers:
            self.begin(200, "application/json")
            self.wfile.write(proxy.answers[self.path])
        elif answer:
            status, body = answer
            self.begin(status, "text/plain")
            self.wfile.write(body)
        else:
            with closing(http.client.HTTPSConnection(proxy.upstream, context=proxy.tls)) as upstream:
                added = {"Accept-Encoding": "identity", "Authorization": f"Bearer {proxy.token}"}
                upstream.request(self.command, self.path, body, dict(self.headers) | added)
                response = upstream.getresponse()
                self.begin(response.status, "application/json")
                with suppress(OSError, http.client.HTTPException):
                    while (chunk := response.read1()) and epoch == proxy.epoch:
                        self.wfile.write(chunk)
            if epoch != proxy.epoch:
                proxy.closing.wait()

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = forward

    def begin(self, status, content_type):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def log_message(self, *_):
        pass
