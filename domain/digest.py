"""Short digests, which serve as revisions and as parts of object names."""

import hashlib
import json


def digest(*parts: object) -> str:
    """Return ten hex digits that follow from JSON values. They are stored, so the method must not change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]
