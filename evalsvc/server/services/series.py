"""Identifies series. A series is the history of one model's runs with equal scoring options."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from evalsvc.engine.protocols import registry
from evalsvc.schemas.options import Scoring, ScoringOptions
from evalsvc.server.storage.database import DatabaseRow

_INACTIVE_AFTER_SECONDS = 30 * 24 * 3600


def serialize_scoring(options: ScoringOptions) -> dict[str, Any]:
    """Return `options` as a JSON dict with defaults applied, so that equivalent ones are equal."""
    return registry.resolve_scoring(options).model_dump(mode="json")


def parse_run_scoring(run: Mapping[Any, Any]) -> Scoring:
    """Return the scoring of a `run` row. Options added since it was stored get their defaults."""
    return registry.resolve_scoring(ScoringOptions.parse(run["scoring"]))


def compute_scoring_id(scoring: Mapping[str, Any]) -> str:
    """Hash `scoring` without its disabled options, so that adding an option changes no id."""
    return _hash_json({name: value for name, value in scoring.items() if value})


def compute_series_id(model: str | None, scoring: Mapping[str, Any]) -> str:
    """Hash `model` and `scoring` into the id of their series."""
    return _hash_json([model, compute_scoring_id(scoring)])


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


DEFAULT_SCORING_ID = compute_scoring_id(serialize_scoring(ScoringOptions()))


def format_run_scoring(run: Mapping[Any, Any]) -> str:
    """Return the description of a `run` row's scoring, such as "COCO boxes"."""
    return registry.format_scoring(parse_run_scoring(run))


def select_default_series(last_runs: Sequence[DatabaseRow]) -> DatabaseRow | None:
    """Return the last run of the series to show by default, or None if `last_runs` is empty.

    `last_runs` has the last run of each series, oldest series first. The result must not depend on
    which job finished last, so it is the oldest active series with the default scoring, or else the
    oldest active series.
    """
    if not last_runs:
        return None
    cutoff = max(run["created_at"] for run in last_runs) - _INACTIVE_AFTER_SECONDS
    active = [run for run in last_runs if run["created_at"] >= cutoff]
    return next((run for run in active if run["scoring_id"] == DEFAULT_SCORING_ID), active[0])
