"""`compare` interprets both sides alike."""

import json
import shlex

import pytest

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.histories import GOOD, GROUND_TRUTH, MID, capture_error
from api_tests.support.paths import EXAMPLES
from api_tests.support.writers import FormatWriter, zip_files

FRAME = "letterbox:320x320"


def letterbox(predictions):
    sizes = {each["id"]: (each["width"], each["height"]) for each in GROUND_TRUTH["images"]}

    def convert(record):
        size = sizes[record["image_id"]]
        return evalsvc.convert_boxes(
            [record["bbox"]], "xywh", "xywh", to_frame=FRAME, image_size=size
        )

    return [each | {"bbox": convert(each)[0].tolist()} for each in predictions]


def test_the_fix_applies_to_one_side():
    error = capture_error(evalsvc.compare, GROUND_TRUTH, GOOD, letterbox(MID))
    assert error.fix == {"candidate_options": {"frame": FRAME}}
    assert evalsvc.compare(GROUND_TRUTH, GOOD, letterbox(MID), **error.fix).verdict == "fail"
    assert capture_error(evalsvc.compare, GROUND_TRUTH, letterbox(GOOD), letterbox(MID)).fix == {
        "frame": FRAME
    }


def test_an_option_that_misinterprets_the_baseline_is_rejected():
    error = capture_error(evalsvc.compare, GROUND_TRUTH, GOOD, letterbox(MID), frame=FRAME)
    assert (error.code, error.fix) == (
        "misread_baseline",
        {"baseline_options": {"frame": "original"}},
    )
    assert (
        evalsvc.compare(GROUND_TRUTH, GOOD, letterbox(MID), frame=FRAME, **error.fix).verdict
        == "fail"
    )


def test_it_is_also_rejected_for_a_biased_model_that_no_fix_would_match():
    shifted = [
        each | {"bbox": [x + w / 8, y, w, h]} for each in GOOD for x, y, w, h in [each["bbox"]]
    ]
    error = capture_error(evalsvc.compare, GROUND_TRUTH, shifted, letterbox(MID), frame=FRAME)
    assert error.code == "misread_baseline"


def test_the_commands_advice_leads_to_the_failure(tmp_path):
    (tmp_path / "new.json").write_text(json.dumps(letterbox(MID)))
    arguments = [
        "compare",
        EXAMPLES / "gt.json",
        EXAMPLES / "predictions.json",
        tmp_path / "new.json",
    ]
    advice = shlex.split(run_cli(*arguments).stderr.partition("Try: ")[2])
    assert advice == ["--candidate-option", f"frame={FRAME}"]
    assert run_cli(*arguments, *advice).exit_code == 1
    for invalid in ("frame", "iou_type=segm", "frame=round"):
        assert run_cli(*arguments, "--baseline-option", invalid).exit_code == 2


def test_class_maps_that_nobody_declared_must_agree(client):
    writer = FormatWriter(GROUND_TRUTH, GROUND_TRUTH["annotations"])
    labels = zip_files(writer.to_yolo() | {"sizes.csv": writer.to_image_sizes_csv()})
    from_one = FormatWriter(GROUND_TRUTH, GOOD).to_ultralytics()
    from_zero = [each | {"category_id": each["category_id"] - 1} for each in from_one]
    error = capture_error(evalsvc.compare, labels, from_zero, from_one)
    assert error.code == "different_interpretations"
    assert evalsvc.compare(labels, from_zero, from_one, **error.fix).verdict == "fail"
    assert evalsvc.compare(
        labels, from_zero, from_one, candidate_options={"class_map": "minus_one"}
    )

    client.push("class-maps", labels)
    baseline, run = (client.submit("class-maps", each).id for each in (from_zero, from_one))
    assert capture_error(client.gate, run, baseline).code == "different_interpretations"
    assert client.gate(client.submit("class-maps", from_one, class_map="minus_one").id, baseline)


@pytest.mark.parametrize("rule", [{"max_drop": 0.005}, {"min": 0.4}], ids=str)
def test_covering_fewer_images_does_not_pass(rule):
    quarter = [each for each in GOOD if each["image_id"] % 4 == 0]
    assert not evalsvc.compare(
        GROUND_TRUTH, GOOD, quarter, [{"metric": "map"} | rule], images="predicted"
    )
