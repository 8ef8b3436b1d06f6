"""The tables as the newest migration leaves them. Times are seconds since 1970."""

from sqlalchemy import JSON, column, table

clusters = table("gpuyard_clusters", *map(column, ("id", "name")))
"""The ID is the UID of kube-system, so a cluster can be renamed."""

sources = table("gpuyard_sources", *map(column, ("cluster", "node", "journal", "cursor", "heard")))
"""How far each node's journal has been read, and when."""

RETIRED = -1
"""The cursor of a node that has gone."""

SEARCH_COLUMNS = ("slot", "uuid", "serial", "chassis", "pod")
spans = table(
    "gpuyard_spans",
    *map(column, ("id", "cluster", "node", "kind", "started", "ended", *SEARCH_COLUMNS)),
    column("data", JSON),
)
"""The columns in SOUGHT are lower-case copies of values in `data`."""

RECORDING = "recording"
"""The kind of span, of no node, in which a controller kept the record."""
LOST_JOURNAL = "the node's journal"
"""The reason of a gap begins with this if entries were lost, and not if none were made."""
OVERFLOW = f"{LOST_JOURNAL} overflowed before it was read"

outbox = table(
    "gpuyard_outbox", *map(column, ("id", "cluster", "exporter", "queued", "records")), column("batch", JSON)
)

exported = table("gpuyard_exported", *map(column, ("cluster", "node", "exporter", "at")))
"""When a node's present serials were last put in the outbox."""
