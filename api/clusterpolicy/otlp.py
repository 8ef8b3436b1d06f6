"""Where telemetry is pushed."""

from typing import Self

from pydantic import ConfigDict, Field, model_validator

from gpuyard.api.endpoints import endpoint_error
from gpuyard.api.fields import (
    KeyReference,
    Model,
    NameOrEmpty,
    Reference,
    cel_rule,
    endpoint_rules,
    schema_extensions,
)

_TRANSPORT_RULES = (
    *endpoint_rules("headers"),
    cel_rule("!has(self.tls) || !self.endpoint.matches('^(?i)http://')", "needs an https:// endpoint", "tls"),
    cel_rule(
        "!has(self.headers) || "
        "self.headers.all(a, self.headers.exists_one(b, a.name.lowerAscii() == b.name.lowerAscii()))",
        "no name may be repeated, in any case",
        "headers",
    ),
)


class Header(Model):
    name: str = Field(max_length=256, pattern="^[!#$%&'*+.^_`|~0-9A-Za-z-]+$")
    """An HTTP token."""
    value_from: KeyReference
    """The Secret that holds the whole value."""


class Tls(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule(
                "!has(self.ca) || !self.?insecureSkipVerify.orValue(false)",
                "cannot be combined with ca",
                "insecureSkipVerify",
            )
        )
    )

    ca: KeyReference | None = None
    """A ConfigMap with the authorities to trust."""
    client_cert_secret: Reference | None = None
    """A Secret of type `kubernetes.io/tls`."""
    server_name: NameOrEmpty | None = None
    """Checked in place of the endpoint's host."""
    insecure_skip_verify: bool | None = None
    """Encrypt, but trust any server. Not for gRPC."""


class Transport(Model):
    model_config = ConfigDict(json_schema_extra=schema_extensions(*_TRANSPORT_RULES))

    endpoint: str = Field(max_length=2048)
    """The scheme decides whether TLS is used."""
    headers: list[Header] = Field([], max_length=16)
    """Sent with every request."""
    tls: Tls | None = None
    """For an `https://` endpoint."""


class GrpcTransport(Transport):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            *_TRANSPORT_RULES,
            cel_rule(
                "!has(self.headers) || self.headers.all(h, "
                "h.name.matches('^[0-9A-Za-z_.-]+$') && !h.name.matches('(?i)^grpc-|-bin$'))",
                "for gRPC a name has only letters, digits and _.- and is not grpc-* or *-bin",
                "headers",
            ),
            cel_rule(
                "!self.?tls.?insecureSkipVerify.orValue(false)",
                "gRPC always verifies the server; give its ca and serverName, or use http",
                "tls.insecureSkipVerify",
            ),
        )
    )


class Otlp(Model):
    model_config = ConfigDict(
        json_schema_extra=schema_extensions(
            cel_rule("has(self.http) != has(self.grpc)", "set exactly one of http and grpc")
        )
    )

    http: Transport | None = None
    """OTLP over HTTP."""
    grpc: GrpcTransport | None = None
    """OTLP over gRPC, with the same fields."""

    @property
    def protocol(self) -> str:
        return "grpc" if self.grpc else "http"

    @property
    def transport(self) -> Transport:
        transport = self.grpc or self.http
        assert transport, "checked when it was read"
        return transport

    @model_validator(mode="after")
    def _agents_could_start(self) -> Self:
        """Another release's CRD may let in what the agent's flags refuse."""
        if not (transport := self.grpc or self.http):
            raise ValueError("set exactly one of http and grpc")
        if flaw := endpoint_error(transport.endpoint):
            raise ValueError(f"the endpoint {flaw}")
        if self.grpc and self.grpc.tls and self.grpc.tls.insecure_skip_verify:
            raise ValueError("gRPC cannot honour tls.insecureSkipVerify")
        return self
