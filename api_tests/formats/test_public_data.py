"""Test the readers on public files that other tools wrote."""

import json

import pytest

import evalsvc
from api_tests.support.reference import to_coco_stats

VOC_GROUND_TRUTHS = [
    "gt.json",
    "gt_long_ids.json",
    "gt_cvat.xml",
    "gt_openimages.csv",
    "gt_voc",
    "gt_yolo",
]
VOC_BOX_FORMATS = ["xyxy", "xywh", "cxcywh_normalized"]


def load_published_stats(data_directory, predictions):
    rows = json.loads((data_directory / "expected.json").read_text())
    return next(row["stats"] for row in rows if row["predictions"] == predictions)


@pytest.mark.parametrize("box_format", [None, *VOC_BOX_FORMATS])
@pytest.mark.parametrize("ground_truth_name", VOC_GROUND_TRUTHS)
def test_voc_matches_published_stats_in_every_format(
    public_data_directory, ground_truth_name, box_format, tmp_path
):
    directory = public_data_directory / "voc-100"
    images = json.loads((directory / "gt.json").read_text())["images"]
    sizes = "".join("\n{file_name},{width},{height}".format(**image) for image in images)
    path = directory / ground_truth_name
    if ground_truth_name == "gt_voc":  # the only format with "difficult" flags
        path = tmp_path
        for file in (directory / ground_truth_name).iterdir():
            (path / file.name).write_text(file.read_text().replace("difficult>1", "difficult>0"))
    ground_truth = evalsvc.load_ground_truth(path, image_sizes="file_name,width,height" + sizes)
    if box_format is None:
        report = evalsvc.evaluate(ground_truth, directory / "predictions_dataset.json")
    else:
        predictions = directory / f"predictions_{box_format}"
        with pytest.raises(evalsvc.InputError, match="class_map"):
            evalsvc.evaluate(ground_truth, predictions, box_format=box_format)
        report = evalsvc.evaluate(
            ground_truth, predictions, box_format=box_format, class_map=directory / "voc.names"
        )
    is_rounded = (
        ground_truth_name in ("gt_yolo", "gt_openimages.csv") or box_format == "cxcywh_normalized"
    )
    expected = load_published_stats(public_data_directory, "voc-100/predictions_dataset.json")
    assert to_coco_stats(report.summary) == pytest.approx(
        expected, abs=0.006 if is_rounded else 1e-12
    )


def test_ultralytics_output_matches_published_stats(public_data_directory):
    directory = public_data_directory / "ultralytics-teeth"
    report = evalsvc.evaluate(directory, directory / "predictions.json")
    assert report.options.class_map == "minus_one"
    assert to_coco_stats(report.summary) == load_published_stats(
        public_data_directory, "ultralytics-teeth/predictions.json"
    )
    assert report.classes[0].name == "Canine (13)"


def test_reads_text_files_with_class_names(public_data_directory):
    directories = (
        public_data_directory / "cartucho-85/gt_txt",
        public_data_directory / "cartucho-85/predictions_txt",
    )
    report = evalsvc.evaluate(*directories, box_format="xyxy", gt_box_format="xyxy")
    expected = load_published_stats(public_data_directory, "cartucho-85/predictions.json")
    assert to_coco_stats(report.summary) == pytest.approx(expected, abs=1e-12)


def test_reads_darknet_output(public_data_directory):
    ground_truth = {
        "images": [{"id": 5, "file_name": "oz_frame613.jpg", "width": 1000, "height": 1000}],
        "categories": [{"id": 9, "name": "person"}],
        "annotations": [{"image_id": 5, "category_id": 9, "bbox": [359, 373, 67, 315]}],
    }
    report = evalsvc.evaluate(ground_truth, public_data_directory / "unpaired/darknet_result.json")
    assert (report.summary.ar_1, report.classes[0].predictions) == (1, 2)
