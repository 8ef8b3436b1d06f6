"""An OTLP gateway that decodes with OpenTelemetry's own messages and services."""

import asyncio
import ssl
import threading
from types import SimpleNamespace

import grpc
from aiohttp import web
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import add_LogsServiceServicer_to_server
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import (
    add_MetricsServiceServicer_to_server,
)


def attributes(holder):
    return {pair.key: pair.value.string_value for pair in holder.attributes}


class OtlpGateway:
    """With `certificate` it speaks TLS, and with `clients`, an authority, it wants a certificate too."""

    def __init__(self, protocol, certificate=None, clients=None, host="127.0.0.1", port=0):
        self.metrics, self.logs, self.headers = [], [], []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = self._call(getattr(self, f"_{protocol}")(certificate, clients, host, port))
        self.url = f"http{'s' * bool(certificate)}://{host}:{self.port}"

    def stop(self):
        if self._thread.is_alive():
            self._call(self._stop())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def metric(self, name):
        """As it last came."""
        sent = [m for request in self.metrics for m in request.resource_metrics[0].scope_metrics[0].metrics]
        return next((metric for metric in reversed(sent) if metric.name == name), None)

    def lines(self):
        return [line for request in self.logs for line in request.resource_logs[0].scope_logs[0].log_records]

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _http(self, certificate, clients, host, port):
        async def take(request):
            assert request.content_type == "application/x-protobuf"
            kept, message = {
                "metrics": (self.metrics, metrics.ExportMetricsServiceRequest),
                "logs": (self.logs, logs.ExportLogsServiceRequest),
            }[request.match_info["signal"]]
            self.headers.append({name.lower(): value for name, value in request.headers.items()})
            kept.append(message.FromString(await request.read()))
            return web.Response(content_type="application/x-protobuf")

        context = certificate and ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        if certificate:
            certificate.configure_cert(context)
        if clients:
            clients.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED
        (app := web.Application()).router.add_post("/v1/{signal}", take)
        await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
        await web.TCPSite(runner, host, port, ssl_context=context).start()
        self._stop = runner.cleanup
        return runner.addresses[0][1]

    async def _grpc(self, certificate, clients, host, port):
        def service(kept, answer):
            async def export(request, context):
                self.headers.append(dict(context.invocation_metadata()))
                kept.append(request)
                return answer

            return SimpleNamespace(Export=export)

        server = grpc.aio.server()
        add_MetricsServiceServicer_to_server(
            service(self.metrics, metrics.ExportMetricsServiceResponse()), server
        )
        add_LogsServiceServicer_to_server(service(self.logs, logs.ExportLogsServiceResponse()), server)
        if certificate:
            pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
            tls = grpc.ssl_server_credentials([pair], clients and clients.cert_pem.bytes(), bool(clients))
            port = server.add_secure_port(f"{host}:{port}", tls)
        else:
            port = server.add_insecure_port(f"{host}:{port}")
        await server.start()
        self._stop = lambda: server.stop(0)
        return port
