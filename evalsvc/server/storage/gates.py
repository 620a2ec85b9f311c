"""The queries on recorded gates and their acceptances."""

import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from evalsvc.gate.decision import Decision
from evalsvc.gate.history import (
    ALL_RULES,
    AcceptedGate,
    BaselineRequest,
    HistoryRun,
    summarize_gates,
)
from evalsvc.schemas.gate import Acceptance, Check, Gate, GateRequest, are_checks_covered
from evalsvc.server.storage.database import Database, DatabaseRow
from evalsvc.server.storage.runs import HISTORY_COLUMNS
from evalsvc.server.storage.schema import gates, runs

_OUTCOME_COLUMNS = [
    gates.c[name]
    for name in ("baseline_name", "baseline_model", "baseline_run", "violations", "acceptance")
]


class GateCatalog:
    """Reads and writes the `gates` table, and the columns of `runs` that summarize it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def list_run_gates(self, run_id: str) -> Sequence[DatabaseRow]:
        """Return the run's gates, the oldest first."""
        return self._database.fetch_rows(
            sa.select(gates).filter_by(run=run_id).order_by(gates.c.number)
        )

    def list_accepted_gates(self, run: DatabaseRow) -> list[AcceptedGate]:
        """Return the accepted gates of the run's series, the oldest first."""
        query = (
            sa.select(*HISTORY_COLUMNS, *_OUTCOME_COLUMNS)
            .join_from(gates, runs)
            .where(runs.c.dataset == run["dataset"], runs.c.series == run["series"])
            .where(gates.c.acceptance.is_not(None))
            .order_by(gates.c.number)
        )
        return [
            AcceptedGate(
                HistoryRun._make(row[name] for name in HistoryRun._fields),
                Acceptance(**row["acceptance"]),
                _get_baseline(row),
                [Check.model_validate(check) for check in row["violations"]],
            )
            for row in self._database.fetch_rows(query)
        ]

    def list_branches(self, dataset: str, commits: Sequence[str]) -> set[str | None]:
        """Return the branches that have a run of any of `commits`."""
        query = (
            sa.select(runs.c.branch).filter_by(dataset=dataset).where(runs.c.commit.in_(commits))
        )
        return {row["branch"] for row in self._database.fetch_rows(query.distinct())}

    def list_baseline_names(self, dataset: str) -> set[str | None]:
        """Return every baseline that a recorded gate has asked for."""
        query = sa.select(gates.c.baseline_name).join_from(gates, runs).distinct()
        rows = self._database.fetch_rows(query.where(runs.c.dataset == dataset))
        return {row["baseline_name"] for row in rows}

    def record_gate(
        self, run: DatabaseRow, request: GateRequest, gate: Gate, decision: Decision
    ) -> None:
        """Record a gate, unless it repeats an earlier one, and update the run's status."""
        identity = {
            "run": run["id"],
            "request": request.model_dump_json(),
            "gate": gate.model_dump_json(),
        }
        baseline = BaselineRequest(request.baseline, request.baseline_model, gate.baseline)
        with self._database.lock_dataset(run["dataset"]) as connection:
            if connection.scalar(sa.select(runs.c.id).filter_by(id=run["id"])) is None:
                return  # it was deleted meanwhile
            if connection.scalar(sa.select(gates.c.number).filter_by(**identity)) is None:
                insert = gates.insert().values(
                    **identity,
                    created_at=time.time(),
                    baseline_name=baseline.name,
                    baseline_model=baseline.model,
                    baseline_run=baseline.run_id,
                    verdict=decision.verdict,
                    violations=[check.model_dump(mode="json") for check in decision.violations],
                )
                connection.execute(insert)
            if decision.acceptance is not None:
                covered = _find_covered_gates(connection, run["id"], baseline, decision.violations)
                _accept_gates(connection, decision.acceptance, gates.c.number.in_(covered))
            for run_id, rules in decision.tested_rules.items():
                _add_tested_rules(connection, run_id, rules)
            if decision.new_references:
                update = runs.update().where(runs.c.id.in_(decision.new_references))
                connection.execute(update.values(is_reference=True))
            _update_status(connection, run)

    def accept_run(self, run: DatabaseRow, acceptance: Acceptance) -> None:
        """Accept the run's recorded violations, or if it has none, those of its next gate."""
        with self._database.lock_dataset(run["dataset"]) as connection:
            _accept_gates(
                connection, acceptance, gates.c.run == run["id"], gates.c.verdict != "pass"
            )
            if connection.scalar(sa.select(gates.c.number).filter_by(run=run["id"])) is None:
                _add_tested_rules(connection, run["id"], frozenset([ALL_RULES]))
                connection.execute(runs.update().filter_by(id=run["id"]).values(is_reference=True))
            _update_status(connection, run, acceptance)


def _get_baseline(row: DatabaseRow) -> BaselineRequest:
    return BaselineRequest(row["baseline_name"], row["baseline_model"], row["baseline_run"])


def _find_covered_gates(
    connection: sa.Connection, run_id: str, baseline: BaselineRequest, accepted: Sequence[Check]
) -> list[int]:
    """An acceptance that a run inherits also covers its earlier gates of the same checks."""
    query = sa.select(gates.c.number, *_OUTCOME_COLUMNS).filter_by(run=run_id)
    return [
        row["number"]
        for row in connection.execute(query.where(gates.c.verdict != "pass")).mappings()
        if _get_baseline(row).is_same_baseline(baseline)
        and are_checks_covered(map(Check.model_validate, row["violations"]), accepted)
    ]


def _accept_gates(
    connection: sa.Connection, acceptance: Acceptance, *conditions: sa.ColumnElement[bool]
) -> None:
    update = gates.update().where(gates.c.acceptance.is_(None), *conditions)
    connection.execute(update.values(acceptance=acceptance.model_dump(mode="json")))


def _add_tested_rules(connection: sa.Connection, run_id: str, rules: frozenset[str]) -> None:
    tested = connection.scalar(sa.select(runs.c.tested_rules).filter_by(id=run_id)) or ""
    merged = " ".join(sorted(rules.union(tested.split())))
    connection.execute(runs.update().filter_by(id=run_id).values(tested_rules=merged))


def _update_status(
    connection: sa.Connection, run: DatabaseRow, new_acceptance: Acceptance | None = None
) -> None:
    query = sa.select(gates.c.verdict, *_OUTCOME_COLUMNS).filter_by(run=run["id"])
    rows = connection.execute(query.order_by(gates.c.number)).all()
    outcomes = [(row.verdict, _parse_acceptance(row.acceptance)) for row in rows]
    current = _parse_acceptance(
        connection.scalar(sa.select(runs.c.acceptance).filter_by(id=run["id"]))
    )
    verdict, acceptance = summarize_gates(outcomes, current or new_acceptance)
    update = runs.update().filter_by(id=run["id"])
    stored = None if acceptance is None else acceptance.model_dump(mode="json")
    connection.execute(update.values(verdict=verdict, acceptance=stored))
    # Only an accepted drop from the run's own branch moves that branch's reference.
    if any(
        row.acceptance and row.baseline_name == run["branch"] and check["rule"] == "max_drop"
        for row in rows
        for check in row.violations
    ):
        connection.execute(update.values(is_reference=True))


def _parse_acceptance(stored: dict[str, Any] | None) -> Acceptance | None:
    return None if stored is None else Acceptance(**stored)
