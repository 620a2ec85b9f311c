"""Error codes for ambiguous options, and finding codes for conditions that bias the metrics."""

from api_tests.support.codes import (
    ANNOTATION,
    IMAGE,
    TRUE_POSITIVE,
    assert_has_finding,
    assert_rejected,
    make_case,
    make_ground_truth,
    make_zip,
    parametrize_cases,
)
from api_tests.support.scenes import load_example

EXAMPLE_GROUND_TRUTH, EXAMPLE_PREDICTIONS = load_example()
MISLOCATED_PREDICTIONS = [each | {"bbox": [1, 1, 3, 3]} for each in EXAMPLE_PREDICTIONS]
IGNORED = make_ground_truth(ANNOTATION | {"ignore": 1})
LVIS = make_ground_truth(
    images=[IMAGE | {"neg_category_ids": [], "not_exhaustive_category_ids": []}]
)
SIX_IMAGES = make_ground_truth(
    *(ANNOTATION | {"id": n, "image_id": n} for n in range(1, 7)),
    images=[{"id": n} for n in range(1, 7)],
)
HIGH_SCORE_PREDICTIONS = [TRUE_POSITIVE | {"score": n / 100} for n in range(40, 100)]


@parametrize_cases(
    make_case(
        "no_shared_classes",
        'No predicted class ("dog")',
        predictions=b"file_name,label,xmin,ymin,xmax,ymax,score\na.jpg,dog,10,10,30,30,0.9\n",
    ),
    make_case(
        "box_format_required",
        "box_format=xywh",
        predictions=make_zip(("a.txt", "cat 0.9 10 10 20 20")),
        fix={"box_format": "xywh"},
    ),
    make_case(
        "format_required",
        "Set format=yolo if the score is last",
        EXAMPLE_GROUND_TRUTH,
        make_zip(("street_001.txt", "car 0.001 0.001 0.001 0.001 0.001")),
    ),
)
def test_error_codes(evaluate, code, words, fix):
    assert_rejected(evaluate, code, words, fix)


@parametrize_cases(
    make_case("nothing_fits", "AP50 is 0.000", EXAMPLE_GROUND_TRUTH, MISLOCATED_PREDICTIONS),
    make_case("high_score_floor", "No score is below 0.4", predictions=HIGH_SCORE_PREDICTIONS),
    make_case(
        "images_without_predictions", "5 of the 6 images", SIX_IMAGES, fix={"images": "predicted"}
    ),
    make_case("lvis_as_coco", "Other protocols", LVIS, fix={"protocol": "lvis"}),
    make_case(
        "ignore_not_used", "1 annotation and is not used", IGNORED, fix={"honor_ignore": True}
    ),
    make_case("ignore_honored", "1 annotation and is honoured", IGNORED, honor_ignore=True),
    make_case("nonstandard_caps", "pycocotools", max_detections=[1, 10, 300]),
    make_case(
        "predictions_past_cap",
        "10 predictions exceeded max_detections=50",
        predictions=HIGH_SCORE_PREDICTIONS,
        max_detections=[50],
        fix={"max_detections": [60]},
    ),
)
def test_finding_codes(evaluate, code, words, fix):
    assert_has_finding(evaluate(), code, words, fix)
