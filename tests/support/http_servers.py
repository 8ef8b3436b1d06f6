"""Small servers on loopback for the tests of our clients: one that answers anything, and a proxy."""

import select
import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Responder(_Server):
    """A server whose `answer(method, path, headers, body)` returns the status, the headers and the body."""

    def __init__(self, answer, certificate=None):
        """`certificate` is a file with the key and the chain."""
        super().__init__(("127.0.0.1", 0), _Answering)
        self.answer, self.requests = answer, []
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)


class _Answering(_QuietHandler):
    protocol_version = "HTTP/1.1"  # The AWS SDK waits for a 100 Continue.

    def respond(self):
        received = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path, received))
        status, headers, body = self.server.answer(self.command, self.path, self.headers, received)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = respond


class ConnectProxy(_Server):
    """An HTTP proxy that takes every CONNECT to that port on loopback, whatever host it names."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Tunnelling)
        self.connects = []
        """The target and the Proxy-Authorization header of each CONNECT."""
        self.refusing = False


class _Tunnelling(_QuietHandler):
    def do_CONNECT(self):
        self.server.connects.append((self.path, self.headers.get("Proxy-Authorization")))
        self.send_response(403 if self.server.refusing else 200)
        self.end_headers()
        if self.server.refusing:
            return
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as upstream, suppress(OSError):
            other = {self.connection: upstream, upstream: self.connection}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[source].sendall(data)
