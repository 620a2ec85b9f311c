"""Every gate is recorded with its own acceptance, and each series has a reference run."""

import json
from collections import defaultdict

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("runs", sa.Column("tested_rules", sa.Text, nullable=False, server_default=""))
    op.add_column(
        "runs", sa.Column("is_reference", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column(
        "runs", sa.Column("declared_options", sa.JSON, nullable=False, server_default="[]")
    )
    gates = op.create_table(
        "gates",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("run", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE"), nullable=False),
        sa.Column("created_at", sa.Float, nullable=False),
        sa.Column("baseline_name", sa.Text),
        sa.Column("baseline_model", sa.Text),
        sa.Column("baseline_run", sa.Text),
        sa.Column("request", sa.Text, nullable=False),
        sa.Column("gate", sa.Text, nullable=False),
        sa.Column("verdict", sa.Text, nullable=False),
        sa.Column("violations", sa.JSON, nullable=False),
        sa.Column("acceptance", sa.JSON(none_as_null=True)),
        sa.Index("gates_by_run", "run"),
    )
    connection = op.get_bind()
    runs = sa.Table("runs", sa.MetaData(), autoload_with=connection)
    _backfill_gates(connection, runs, gates)
    _mark_baselines(connection, runs, gates)
    op.drop_table("verdicts")
    op.drop_column("runs", "last_failure")
    op.drop_column("runs", "accepted_pair")


def _backfill_gates(connection: sa.Connection, runs: sa.Table, gates: sa.Table) -> None:
    verdicts = sa.table("verdicts", sa.column("run"), sa.column("request"), sa.column("gate"))
    gated = sa.select(runs.c.id, runs.c.created_at, runs.c.verdict, runs.c.acceptance)
    gated = gated.where(runs.c.verdict.is_not(None)).order_by(runs.c.number)
    for run in connection.execute(gated).all():
        # One at a time, since a response can be large.
        stored = connection.execute(sa.select(verdicts).filter_by(run=run.id)).one()
        request, gate = json.loads(stored.request), json.loads(stored.gate)
        gate["message"] = f"{gate['verdict'].upper()}: {gate['message']}"
        gate["strict"] = request["strict"]
        violations = [
            each for each in gate["checks"] if each["verdict"] in ("fail", "inconclusive")
        ]
        insert = gates.insert().values(
            run=run.id,
            created_at=run.created_at,
            baseline_name=request["baseline"],
            baseline_model=request["baseline_model"],
            baseline_run=gate["baseline"],
            request=stored.request,
            gate=json.dumps(gate),
            verdict=run.verdict,
            violations=violations,
            acceptance=run.acceptance if violations else None,
        )
        connection.execute(insert)


def _mark_baselines(connection: sa.Connection, runs: sa.Table, gates: sa.Table) -> None:
    """Each run that could be a baseline still can. The newest of a branch becomes its reference."""
    names = "id", "dataset", "branch", "series", "commit", "verdict", "acceptance"
    query = sa.select(*(runs.c[name] for name in names))
    rows = connection.execute(query.order_by(runs.c.commit_seen_at, runs.c.number)).all()
    verdicts_by_commit = defaultdict(set)
    for run in rows:
        verdicts_by_commit[run.dataset, run.branch, run.series, run.commit or run.id].add(
            run.verdict
        )

    eligible = []
    references = {}
    for run in rows:
        series = run.dataset, run.branch, run.series
        has_failed = "fail" in verdicts_by_commit[*series, run.commit or run.id]
        if run.acceptance or run.verdict in ("pass", "inconclusive") or not has_failed:
            eligible.append(run.id)
            references[series] = run.id

    had_baseline = sa.select(gates.c.run).where(gates.c.baseline_run.is_not(None))
    connection.execute(
        runs.update().where(runs.c.id.in_(had_baseline)).values(tested_rules="unknown")
    )
    update = runs.update().where(runs.c.id == sa.bindparam("run_id"))
    if eligible:
        connection.execute(update.values(tested_rules="*"), [{"run_id": each} for each in eligible])
        parameters = [{"run_id": each} for each in references.values()]
        connection.execute(update.values(is_reference=True), parameters)
