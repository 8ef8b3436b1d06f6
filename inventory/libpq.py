"""What every connection to PostgreSQL has in common."""

from typing import Any

DEADLINES: dict[str, Any] = {
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "application_name": "gpuyard",
}
# Not as an option of the connection, which PgBouncer would refuse.
STATEMENT_DEADLINE = "SET LOCAL statement_timeout = '30s'"


def reason(error: BaseException) -> str:
    """The lines after the first quote the statement and its values."""
    return str(error).strip().partition("\n")[0][:500] or type(error).__name__
