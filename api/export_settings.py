from typing import Literal

SslMode = Literal["disable", "allow", "prefer", "require", "verify-ca", "verify-full"]

TABLE_NAME = "[a-zA-Z_][a-zA-Z0-9_]*"

BUCKET_NAME = "[A-Za-z0-9._-]+"
