"""A ClusterPolicy's `otlp` section, which says where the agents push metrics and logs."""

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
    """The name of the header, which must be a valid HTTP token."""
    value_from: KeyReference
    """The key of a Secret that holds the header's whole value."""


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
    """The key of a ConfigMap that holds the certificate authorities to trust, in PEM."""
    client_cert_secret: Reference | None = None
    """A Secret of type `kubernetes.io/tls` that holds the client certificate and its key."""
    server_name: NameOrEmpty | None = None
    """The name that the server's certificate must have, in place of the endpoint's host."""
    insecure_skip_verify: bool | None = None
    """Encrypt the connection, but do not verify the server's certificate. This is not available for gRPC."""


class Transport(Model):
    model_config = ConfigDict(json_schema_extra=schema_extensions(*_TRANSPORT_RULES))

    endpoint: str = Field(max_length=2048)
    """The URL of the OTLP receiver. TLS is used if its scheme is `https`."""
    headers: list[Header] = Field([], max_length=16)
    """Headers that are sent with every request, such as one for authorization."""
    tls: Tls | None = None
    """The TLS settings for an `https://` endpoint."""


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
    """Push with OTLP over HTTP. Set either this or `grpc`."""
    grpc: GrpcTransport | None = None
    """Push with OTLP over gRPC. It has the same fields as `http`. Set either this or `http`."""

    @property
    def protocol(self) -> str:
        return "grpc" if self.grpc else "http"

    @property
    def transport(self) -> Transport:
        transport = self.grpc or self.http
        assert transport, "the model's validator requires one of them"
        return transport

    @model_validator(mode="after")
    def _agents_could_start(self) -> Self:
        """Reject settings that would keep the agents from starting. Another release's CRD may admit them."""
        transport = self.grpc or self.http
        if not transport:
            raise ValueError("set exactly one of http and grpc")
        error = endpoint_error(transport.endpoint)
        if error:
            raise ValueError(f"the endpoint {error}")
        if self.grpc and self.grpc.tls and self.grpc.tls.insecure_skip_verify:
            raise ValueError("gRPC cannot honour tls.insecureSkipVerify")
        return self
