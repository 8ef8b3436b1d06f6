"""The first schema."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

_KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    def text(name: str, *, primary: bool = False) -> sa.Column[str]:
        return sa.Column(name, _KEY, primary_key=primary, nullable=False)

    op.create_table("gpuyard_clusters", text("id", primary=True), text("name"))
    op.create_table(
        "gpuyard_sources",
        *(text(name, primary=True) for name in ("cluster", "node")),
        text("journal"),
        sa.Column("cursor", sa.BigInteger, nullable=False),
        sa.Column("heard", sa.Double, nullable=False),
    )
    op.create_table(
        "gpuyard_spans",
        text("id", primary=True),
        *map(text, ("cluster", "node", "kind")),
        sa.Column("started", sa.Double, nullable=False),
        sa.Column("ended", sa.Double),
        *(sa.Column(name, _KEY) for name in ("slot", "uuid", "serial", "chassis", "pod")),
        sa.Column("data", sa.JSON, nullable=False),
    )
    for name in ("node", "uuid", "serial", "chassis", "pod"):
        op.create_index(f"gpuyard_spans_{name}", "gpuyard_spans", ["kind", name, "started"])
    op.create_index("gpuyard_spans_ended", "gpuyard_spans", ["cluster", "ended", "node"])
    op.create_table(
        "gpuyard_outbox",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *map(text, ("cluster", "exporter")),
        sa.Column("queued", sa.Double, nullable=False),
        sa.Column("records", sa.Integer, nullable=False),
        sa.Column("batch", sa.JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("gpuyard_outbox_queue", "gpuyard_outbox", ["cluster", "exporter", "id", "records"])
    op.create_table(
        "gpuyard_exported",
        *(text(name, primary=True) for name in ("cluster", "node", "exporter")),
        sa.Column("at", sa.Double, nullable=False),
    )
