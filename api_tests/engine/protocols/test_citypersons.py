"""The CityPersons protocol against pycocotools, with the ignore regions written as crowds."""

import pytest

import evalsvc
from api_tests.support.paths import ROOT
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import make_power_law_ground_truth, simulate_model

CASE = ROOT / "api_tests" / "user_files" / "citypersons-ignore-region"


def test_equals_pycocotools_with_regions_as_crowds():
    ground_truth = make_power_law_ground_truth(1, images=6, classes=1, objects=90)
    predictions = simulate_model(ground_truth, 1) + simulate_model(ground_truth, 2)

    def set_flag(field):
        annotations = [
            each | {"iscrowd": 0, field: int(index % 3 == 2)}
            for index, each in enumerate(ground_truth["annotations"])
        ]
        return ground_truth | {"annotations": annotations}

    expected = run_pycocotools(set_flag("iscrowd"), predictions).stats.tolist()
    report = evalsvc.evaluate(set_flag("ignore"), predictions, protocol="citypersons")
    assert to_coco_stats(report.summary) == expected
    honored = evalsvc.evaluate(set_flag("ignore"), predictions, honor_ignore=True)
    assert honored.summary.map < expected[0]


@pytest.mark.parametrize("options", [{}, {"honor_ignore": True}])
def test_the_only_fix_gives_the_official_miss_rate(options):
    files = CASE / "gt.json", CASE / "predictions.json"
    [fix] = [each.fix for each in evalsvc.evaluate(*files, **options).findings if each.fix]
    report = evalsvc.evaluate(*files, include="miss_rate", **options, **fix)
    assert report.analyses.miss_rate.log_average == pytest.approx(1 / 3)
