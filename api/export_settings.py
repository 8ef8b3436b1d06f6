"""The defaults and name formats of export destinations, which the policy and `gpuyard collect` share.

The defaults are those of gpuid, the serial number exporter that gpuyard replaces.
"""

from typing import Literal

SslMode = Literal["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]

TABLE_NAME = "[a-zA-Z_][a-zA-Z0-9_]*"
BUCKET_NAME = "[A-Za-z0-9._-]+"

DEFAULT_HTTP_TIMEOUT_SECONDS = 30
DEFAULT_POSTGRES_PORT = 5432
DEFAULT_SSL_MODE: SslMode = "require"
DEFAULT_TABLE = "gpu"
DEFAULT_S3_REGION = "us-east-1"
DEFAULT_S3_PARTITION_PATTERN = "year=%Y/month=%m/day=%d/hour=%H"
