"""The applied options depend on a file's structure, and never on the model's accuracy."""

import random

import pytest

import evalsvc
from api_tests.support.histories import capture_error
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import make_power_law_ground_truth, simulate_model
from api_tests.support.writers import FormatWriter, to_normalized_cxcywh, to_xyxy, zip_files

GROUND_TRUTH = make_power_law_ground_truth(0, images=30, classes=3, objects=150)
for each in GROUND_TRUTH["images"]:
    each["file_name"] = f"frame_{each['id']}.jpg"
LABEL_WRITER = FormatWriter(GROUND_TRUTH, GROUND_TRUTH["annotations"])
LABELS = zip_files(LABEL_WRITER.to_yolo() | {"sizes.csv": LABEL_WRITER.to_image_sizes_csv()})
TRAINED = simulate_model(GROUND_TRUTH, 0)


def simulate_training(seed):
    """Yield each epoch's predictions: one repeated box, then random boxes, then accurate ones."""
    rng = random.Random(seed)

    def randomize_record(record, labels):
        box = [rng.uniform(0, 500), rng.uniform(0, 350), rng.uniform(5, 130), rng.uniform(5, 130)]
        return record | {"bbox": box, "category_id": rng.choice(labels), "score": rng.random() / 50}

    one_per_image = {record["image_id"]: record for record in TRAINED}.values()
    for copy_count in (2, 40):
        yield [randomize_record(record, [2]) for record in one_per_image] * copy_count
    for labels in ([1], [1, 2], [1, 2, 3]):
        yield [randomize_record(record, labels) for record in TRAINED]
    for accuracy in (0.1, 0.5, 1):
        yield [r if rng.random() < accuracy else randomize_record(r, [1, 2, 3]) for r in TRAINED]


def write_score_second(writer):
    return writer.to_text_files(
        lambda r, image: [
            writer.index[r["category_id"]],
            r["score"],
            *to_normalized_cxcywh(r, image),
        ]
    )


def remove_file_names(records):
    return [{name: r[name] for name in r if name != "file_name"} for r in records]


@pytest.mark.parametrize(
    ("write", "options", "expected"),
    [
        (FormatWriter.to_ultralytics, {}, ("coco", "minus_one")),
        (lambda writer: zip_files(writer.to_yolo()), {}, ("yolo", "identity")),
        (
            lambda writer: zip_files(write_score_second(writer)),
            {"box_format": "cxcywh_normalized"},
            ("text", "identity"),
        ),
    ],
    ids=["predictions.json", "score last", "score second"],
)
@pytest.mark.parametrize("seed", range(3))
def test_every_epoch_gets_the_same_options(write, options, expected, seed):
    for predictions in simulate_training(seed):
        report = evalsvc.evaluate(LABELS, write(FormatWriter(GROUND_TRUTH, predictions)), **options)
        assert (report.options.format, report.options.class_map) == expected
        reference = run_pycocotools(GROUND_TRUTH, predictions).stats[0]
        assert report.summary.map == pytest.approx(reference, abs=1e-6)


def test_every_epoch_can_be_submitted(client):
    client.push("epochs", LABELS)
    for predictions in simulate_training(0):
        run = client.submit("epochs", FormatWriter(GROUND_TRUTH, predictions).to_ultralytics())
        assert run.options.class_map == "minus_one"


def test_id_range_determines_class_map_of_untrained_model():
    untrained = [record | {"bbox": [1, 1, 2, 2]} for record in TRAINED]
    records = remove_file_names(FormatWriter(GROUND_TRUTH, untrained).to_ultralytics())
    assert evalsvc.evaluate(LABELS, records).options.class_map == "minus_one"


def test_class_map_that_only_scores_better_is_offered_and_not_applied():
    subset = [record for record in TRAINED if record["category_id"] < 3]
    one_based = remove_file_names(FormatWriter(GROUND_TRUTH, subset).to_ultralytics())
    assert capture_error(evalsvc.evaluate, LABELS, one_based).fix == {"class_map": "minus_one"}

    subset = [r | {"category_id": r["category_id"] - 1} for r in TRAINED if r["category_id"] > 1]
    zero_based = FormatWriter(GROUND_TRUTH, subset).to_ultralytics()
    assert capture_error(evalsvc.evaluate, LABELS, zero_based).fix == {"class_map": "identity"}


def test_column_order_that_only_scores_better_is_offered_and_not_applied():
    # These boxes are inside the image in either column order.
    labels = {f"{n}.txt": "0 0.2 0.3 0.1 0.1" for n in range(5)}
    predictions = zip_files(dict.fromkeys(labels, "0 0.6 0.2 0.3 0.1 0.1"))
    error = capture_error(evalsvc.evaluate, zip_files(labels), predictions)
    assert error.fix == {"format": "text", "box_format": "cxcywh_normalized"}
    report = evalsvc.evaluate(zip_files(labels), predictions, **error.fix)
    assert report.summary.map == pytest.approx(1)


def test_percent_scores_beside_pixel_boxes_are_detected():
    files = FormatWriter(GROUND_TRUTH, TRAINED).to_text_files(
        lambda r, _: [r["category_id"], 100 * r["score"], *to_xyxy(r)]
    )
    report = evalsvc.evaluate(GROUND_TRUTH, zip_files(files), box_format="xyxy")
    assert report.summary.map == pytest.approx(run_pycocotools(GROUND_TRUTH, TRAINED).stats[0])
