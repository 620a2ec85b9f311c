"""Thresholds are printed unrounded, so that reusing one reproduces the reported metrics."""

import re

import evalsvc
from api_tests.support.scenes import make_power_law_ground_truth, simulate_model
from evalsvc.render.analyses import make_analysis_tables
from evalsvc.render.pages import render_template

GROUND_TRUTH = make_power_law_ground_truth(0, images=20, classes=3, objects=150)
PREDICTIONS = simulate_model(GROUND_TRUTH, 0)  # its scores are not rounded
ANALYSES = ["operating_point", "counting", "nms_sweep", "confusion", "images"]


def test_tables_print_thresholds_at_full_precision():
    analyses = evalsvc.evaluate(
        GROUND_TRUTH, PREDICTIONS, include=ANALYSES, nms_values=[0.5]
    ).analyses
    points, counts, sweep, *_ = make_analysis_tables(analyses)
    for table, items in (
        (points, [analyses.operating_point.overall, *analyses.operating_point.classes]),
        (counts, analyses.counting.classes),
        (sweep, analyses.nms_sweep.trials),
    ):
        printed = [float(row[table.header.index("threshold")]) for row in table.rows]
        assert printed == [each.threshold for each in items]
    assert float(sweep.title.split()[-1]) == analyses.nms_sweep.recommended.threshold


def test_pages_print_thresholds_at_full_precision():
    report = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, include=ANALYSES)
    page = render_template("fragment.html", report=report)
    point = report.analyses.operating_point
    overall = [float(each) for each in re.findall(r"score threshold (\d\.\d+)", page)]
    assert overall == [point.overall.threshold] * 3
    for each in point.classes:
        assert f"<td>{each.threshold!r}</td>" in page
    for each in report.analyses.counting.classes:
        assert f"best at {each.threshold!r}<" in page
