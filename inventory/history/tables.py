"""The history's tables, as the newest migration leaves them. Times are seconds since 1970."""

from sqlalchemy import JSON, column, table

clusters = table("gpuyard_clusters", *map(column, ("id", "name")))
"""A cluster's ID is the UID of its kube-system namespace, so a cluster can be renamed."""

sources = table("gpuyard_sources", *map(column, ("cluster", "node", "journal", "cursor", "heard")))
"""How far each node's journal has been read, and when it was last read to its end (`heard`)."""

RETIRED = -1
"""The cursor of a node that has been deleted."""

SEARCH_COLUMNS = ("slot", "uuid", "serial", "chassis", "pod")
spans = table(
    "gpuyard_spans",
    *map(column, ("id", "cluster", "node", "kind", "started", "ended", *SEARCH_COLUMNS)),
    column("data", JSON),
)
"""The entries of all journals. The `SEARCH_COLUMNS` are lower-case copies of values in `data`."""

RECORDING = "recording"
"""The kind of entry that says when a controller was recording. It belongs to no node."""
LOST_JOURNAL = "the node's journal"
"""A gap's stored reason begins with this if entries were lost, as against never made.

The stored format has no other field for that, so these words must not change.
"""
OVERFLOW = f"{LOST_JOURNAL} overflowed before it was read"

outbox = table(
    "gpuyard_outbox", *map(column, ("id", "cluster", "exporter", "queued", "records")), column("batch", JSON)
)

exported = table("gpuyard_exported", *map(column, ("cluster", "node", "exporter", "at")))
"""When each node's current serials were last queued for each exporter."""
