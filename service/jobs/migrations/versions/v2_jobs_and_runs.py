"""The tables of version 2, the first released store."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("key", sa.String(64), unique=True),
        sa.Column("parent_id", sa.String(32), sa.ForeignKey("runs.id"), index=True),
        sa.Column("platform", sa.String(16), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("stage", sa.Text),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("attempt", sa.String(64)),
        sa.Column("lease_ends", sa.Double),
        sa.Column("artifacts", sa.JSON, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("created", sa.Double, nullable=False),
        sa.Column("used", sa.Double, nullable=False),
        sa.Column("finished", sa.Double),
        sa.Index("ix_runs_queue", "status", "platform", "created"),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("owner", sa.String(64), nullable=False),
        sa.Column("run_id", sa.String(32), sa.ForeignKey("runs.id"), index=True),
        sa.Column("cached", sa.Boolean, nullable=False),
        sa.Column("created", sa.Double, nullable=False, index=True),
    )
