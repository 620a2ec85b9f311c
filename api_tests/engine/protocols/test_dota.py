"""DOTA's protocol against its development kit."""

import pytest

import evalsvc
from api_tests.support.oriented import (
    CLASSES,
    make_oriented_dataset,
    to_dota_labels,
    to_dota_results,
)
from api_tests.support.scenes import get_finding_codes
from api_tests.support.writers import zip_files


@pytest.mark.parametrize("seed", range(4))
def test_equals_dotadevkit(seed, tmp_path):
    task1 = pytest.importorskip("dotadevkit.evaluate.task1")
    ground_truth, predictions = make_oriented_dataset(seed)
    labels = to_dota_labels(ground_truth, is_difficult=lambda record: int(record["id"] % 7 == 0))
    results = to_dota_results(predictions)
    for name, text in (labels | results).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "images").write_text("\n".join(name.removesuffix(".txt") for name in labels))
    paths = [str(tmp_path / name) for name in ("Task1_{}.txt", "{}.txt", "images")]
    expected = {name: task1.voc_eval(*paths, name, use_07_metric=True)[2] for name in CLASSES}

    report = evalsvc.evaluate(zip_files(labels), zip_files(results), protocol="dota")
    assert {each.name: each.ap for each in report.classes} == pytest.approx(expected, abs=1e-12)
    assert get_finding_codes(report) == []


@pytest.mark.parametrize(("protocol", "expected"), [("dota", 0), ("voc07", 1)])
def test_iou_equal_to_threshold_does_not_match_in_dota(protocol, expected):
    labels = zip_files({"a.txt": "0 0 20 0 20 10 0 10 plane"})
    results = zip_files({"Task1_plane.txt": "a 0.9 0 0 10 0 10 10 0 10"})
    report = evalsvc.evaluate(labels, results, protocol=protocol, iou_type="obb")
    assert report.summary.map == pytest.approx(expected)


def test_other_protocol_produces_finding():
    ground_truth, predictions = make_oriented_dataset(0)
    report = evalsvc.evaluate(
        zip_files(to_dota_labels(ground_truth)), zip_files(to_dota_results(predictions))
    )
    assert [(each.code, each.fix) for each in report.findings] == [
        ("benchmark_protocol", {"protocol": "dota"})
    ]
