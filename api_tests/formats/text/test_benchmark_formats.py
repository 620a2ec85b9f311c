"""Compare the KITTI, VisDrone, MOTChallenge and VOC result readers with pycocotools."""

import pytest

import evalsvc
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes, make_power_law_ground_truth, simulate_model
from api_tests.support.writers import FormatWriter, zip_files
from evalsvc import limits

IMAGES = [{"id": n, "file_name": f"{n:06d}.png", "width": 640, "height": 480} for n in range(1, 7)]
CLASSES = [{"id": n, "name": name} for n, name in enumerate(["pedestrian", "people", "bicycle"], 1)]
DATASET = make_power_law_ground_truth(1, images=6, classes=3, objects=60)
IMAGE_IDS = {image["id"]: n for n, image in enumerate(DATASET["images"], 1)}
CLASS_IDS = {category["id"]: n for n, category in enumerate(DATASET["categories"], 1)}


def renumber_ids(records):
    return [
        r | {"image_id": IMAGE_IDS[r["image_id"]], "category_id": CLASS_IDS[r["category_id"]]}
        for r in records
    ]


ANNOTATIONS = [
    a | {"area": a["bbox"][2] * a["bbox"][3]} for a in renumber_ids(DATASET["annotations"])
]
RESULTS = renumber_ids(simulate_model(DATASET, 1))
GROUND_TRUTH = {"images": IMAGES, "categories": CLASSES, "annotations": ANNOTATIONS}
GT = FormatWriter(GROUND_TRUTH, ANNOTATIONS)
DT = FormatWriter(GROUND_TRUTH, RESULTS)


def compute_approx_stats(ground_truth, predictions, **options):
    return pytest.approx(
        to_coco_stats(evalsvc.evaluate(ground_truth, predictions, **options).summary), abs=1e-9
    )


def evaluate_expecting_error(ground_truth, predictions, **options):
    with pytest.raises(evalsvc.InputError) as caught:
        evalsvc.evaluate(ground_truth, predictions, **options)
    return caught.value


@pytest.mark.parametrize("format_name", ["kitti", "visdrone", "voc_results", "mot"])
def test_benchmark_predictions_match_pycocotools(format_name):
    files = getattr(DT, f"to_{format_name}")()
    content = files if format_name == "mot" else zip_files(files)
    assert run_pycocotools(GROUND_TRUTH, RESULTS).stats.tolist() == compute_approx_stats(
        GROUND_TRUTH, content
    )


@pytest.mark.parametrize(
    ("format_name", "region"),
    [
        ("kitti", "DontCare -1 -1 -10 0 0 400 400 -1 -1 -1 -1000 -1000 -1000 -10\n"),
        ("visdrone", "0,0,400,400,0,0,0,0\n"),
        ("visdrone", "0,0,400,400,0,11,0,0,\n"),
    ],
)
def test_ignore_region_becomes_crowd_of_every_class(format_name, region):
    crowd = {"bbox": [0, 0, 400, 400], "area": 160_000, "iscrowd": 1}
    crowds = [
        crowd | {"id": 1000 * image + label, "image_id": image, "category_id": label}
        for image in range(1, 7)
        for label in range(1, 4)
    ]
    expected = run_pycocotools(
        GROUND_TRUTH | {"annotations": ANNOTATIONS + crowds}, RESULTS
    ).stats.tolist()
    assert expected[0] > run_pycocotools(GROUND_TRUTH, RESULTS).stats[0]
    ground_truth = zip_files(
        {name: region + text for name, text in getattr(GT, f"to_{format_name}")().items()}
    )
    report = evalsvc.evaluate(ground_truth, zip_files(getattr(DT, f"to_{format_name}")()))
    assert to_coco_stats(report.summary) == pytest.approx(expected, abs=1e-9)
    assert "benchmark_protocol" in [finding.code for finding in report.findings]


def test_ignore_region_count_is_limited(monkeypatch):
    monkeypatch.setattr(limits, "TABLE_ROWS", 2)
    ground_truth = zip_files({"a.txt": "0,0,9,9,0,0,0,0\n" * 3 + "5,5,9,9,1,1,0,0"})
    assert evaluate_expecting_error(ground_truth, []).code == "too_many_regions"


def test_kitti_calibration_files_are_skipped():
    ground_truth = zip_files({"calib/000001.txt": "P0:" + " 1.0" * 12} | GT.to_kitti())
    assert run_pycocotools(GROUND_TRUTH, RESULTS).stats.tolist() == compute_approx_stats(
        ground_truth, zip_files(DT.to_kitti())
    )


def test_reads_mot_sequence_directories():
    files = {}
    for name, left in [("MOT17-02", 10), ("MOT17-04", 50)]:
        files[f"{name}/seqinfo.ini"] = "[Sequence]\nseqLength=3\nimWidth=640\nimHeight=480\n"
        files[f"{name}/gt/gt.txt"] = (
            f"1,1,{left},10,20,40,1,1,1\n"
            "1,2,100,10,20,40,0,7,1\n"  # a static person
            "1,3,200,10,20,40,0,3,1\n"  # a car
        )
        files[f"{name}/det/det.txt"] = (
            "1,-1,100,10,20,40,.9\n"  # ignored: it matches a distractor
            "1,-1,200,10,20,40,.8\n"
            "3,-1,10,10,20,40,.7\n"  # on a frame without objects
            f"1,-1,{left},10,20,40,.6\n"
        )
    results = {f"{name[:8]}.txt": text for name, text in files.items() if "det" in name}
    for predictions in (files, results):
        report = evalsvc.evaluate(zip_files(files), zip_files(predictions))
        assert report.summary.map == pytest.approx(2 / 6)


def test_reads_mot_sequence_with_custom_classes():
    ground_truth = zip_files({"gt/gt.txt": GT.to_mot(), "gt/labels.txt": "cat\ndog\nbird"})
    assert run_pycocotools(GROUND_TRUTH, RESULTS).stats.tolist() == compute_approx_stats(
        ground_truth, DT.to_mot()
    )


def test_rejects_invalid_benchmark_files():
    assert evaluate_expecting_error(b"99999999,1,1,1,5,5,1,1,1", []).code == "too_many_frames"
    assert "line 2" in str(evaluate_expecting_error(b"1,1,1,1,5,5,1,1,1\n1,1,1,1,5", []))
    assert "swapped" in str(evaluate_expecting_error(DT.to_mot(), []))
    assert "swapped" in str(evaluate_expecting_error(zip_files(DT.to_visdrone()), []))
    assert "swapped" in str(evaluate_expecting_error(GROUND_TRUTH, zip_files(GT.to_kitti())))


@pytest.mark.parametrize(
    ("directory", "sequence_name", "expected_map"),
    [("MOT20-01", "", 1), ("a", "MOT20-01", 1), ("MOT17-02", "", 0.5), ("2DMOT2015/a", "", 0.5)],
)
def test_non_motorized_vehicle_is_a_distractor_only_in_mot20(
    directory, sequence_name, expected_map
):
    files = {
        f"{directory}/gt/gt.txt": "1,1,10,10,20,40,1,1,1\n1,2,100,10,20,40,0,6,1\n",
        f"{directory}/seqinfo.ini": f"[Sequence]\nname={sequence_name}\n",
    }
    report = evalsvc.evaluate(zip_files(files), b"1,-1,100,10,20,40,.9\n1,-1,10,10,20,40,.8\n")
    assert report.summary.map == pytest.approx(expected_map)
    assert ("classes_skipped" in get_finding_codes(report)) == (expected_map < 1)


def test_result_file_with_another_name_is_listed_in_a_finding():
    files = DT.to_voc_results() | {"bus.txt": "000001 0.9 10 10 50 50\n"}
    report = evalsvc.evaluate(GROUND_TRUTH, zip_files(files))
    assert '"bus.txt"' in {each.code: each.message for each in report.findings}["files_skipped"]


@pytest.mark.parametrize("scale", [1, 0.001])
def test_named_polygon_of_seven_points_is_not_kitti(scale):
    points = [10, 10, 50, 12, 60, 40, 70, 80, 40, 90, 20, 70, 5, 40]
    row = " ".join(["car", *(str(value * scale) for value in points)])
    assert "a.txt line 1" in str(evaluate_expecting_error(zip_files({"a.txt": row}), []))


@pytest.mark.parametrize(
    ("second_row_end", "is_reported"), [("3,1", False), ("1,1", False), ("-1,1", True)]
)
def test_unused_mot_class_column_is_reported(second_row_end, is_reported):
    content = f"1,1,10,10,20,40,1,1,1\n1,2,50,10,20,40,1,{second_row_end}\n".encode()
    assert ("columns_assumed" in get_finding_codes(evalsvc.evaluate(content, []))) == is_reported
