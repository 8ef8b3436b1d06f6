"""The timeouts, CAs and error handling that all of gpuyard's connections to PostgreSQL share."""

import os
import ssl
from typing import Any

DEADLINES: dict[str, Any] = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "application_name": "gpuyard",
}
# This is a statement and not an option of the connection, because PgBouncer would refuse the option.
STATEMENT_DEADLINE = "SET LOCAL statement_timeout = '30s'"


def default_authorities(ssl_mode: str | None) -> str | None:
    """Return the `sslrootcert` for a connection that is given none, or None to leave the choice to libpq.

    Only `verify-full` gets the system's CAs. The other modes do not check the server's name, and anyone can
    get a certificate from a public CA.
    """
    if (ssl_mode or os.environ.get("PGSSLMODE")) != "verify-full":
        return None
    chosen = os.environ.get("PGSSLROOTCERT")
    if chosen:
        return system_authorities() if chosen == "system" else None
    # Unlike pathlib's, these functions do not fail for a user who has no home or may not read it.
    user_has_ca_file = os.path.exists(os.path.expanduser("~/.postgresql/root.crt"))  # noqa: PTH110, PTH111
    return None if user_has_ca_file else system_authorities()


def system_authorities() -> str:
    """Return the system's CA file. psycopg brings its own OpenSSL, which may not know where that is."""
    return ssl.get_default_verify_paths().cafile or "system"


def reason(error: BaseException) -> str:
    """Return only the error's first line, because the others quote the statement and its values."""
    return str(error).strip().partition("\n")[0][:500] or type(error).__name__
