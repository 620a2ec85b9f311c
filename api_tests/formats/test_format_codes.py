"""The error and finding codes that the readers produce."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from api_tests.support.codes import (
    ANNOTATION,
    BOX,
    GROUND_TRUTH,
    TRUE_POSITIVE,
    assert_has_finding,
    assert_rejected,
    make_case,
    make_ground_truth,
    make_zip,
    parametrize_cases,
)

COCO = json.dumps(GROUND_TRUTH)
LINE = "0 0.2 0.2 0.2 0.2"
HEADER = b"file_name,label,xmin,ymin,xmax,ymax,score\n"
SPLITS = make_zip(("train/a.txt", LINE), ("val/b.txt", LINE))
CVAT = b"""<annotations><image id="1" name="a.jpg" width="100" height="100">
<box label="cat" xtl="10" ytl="10" xbr="30" ybr="30"/><points label="cat" points="1,1"/>
</image></annotations>"""
SQUARE = [10, 10, 30, 10, 30, 30, 10, 30]
WITH_POLYGON = make_ground_truth(ANNOTATION | {"segmentation": [SQUARE]})


def make_two_row_parquet():
    record = {"image_id": 1, "label": "cat", "xmin": 1, "ymin": 1, "xmax": 5, "ymax": 5, "score": 1}
    pq.write_table(pa.Table.from_pylist([record] * 2), file := io.BytesIO())
    return file.getvalue()


@parametrize_cases(
    make_case("empty_file", "predictions is empty", predictions=b""),
    make_case("unknown_format", "put @ before", predictions=b"results.json"),
    make_case("unreadable_file", "ground_truth", b"PK\x03\x04 and no more"),
    make_case("swapped_files", "swapped", predictions=GROUND_TRUTH),
    make_case("invalid_json", "predictions", predictions=b'[{"image_id": 1,'),
    make_case("invalid_record", "predictions[1]", predictions=[TRUE_POSITIVE, BOX]),
    make_case("nested_too_deeply", "nested", b'{"info":' + b"[" * 200_000),
    make_case(
        "invalid_csv", "line 2 has 8 fields", predictions=HEADER + b"a.jpg,cat,1,1,5,5,1,1\n"
    ),
    make_case("missing_column", "file_name,width,height", image_sizes="name,size\na.jpg,3\n"),
    make_case("invalid_parquet", "cannot be read as Parquet", predictions=b"PAR1 broken PAR1"),
    make_case("invalid_xml", "is not valid XML", b"<annotation><object></annotation>"),
    make_case("no_image_names", "names no image", LINE.encode(), gt_format="yolo"),
    make_case("no_annotations", "contains no supported annotation file", make_zip(("a.jpg", ""))),
    make_case("several_files", "Pass only one", make_zip(("a.json", COCO), ("b.json", COCO))),
    make_case("several_splits", '"train", "val"', SPLITS, fix={"split": "val"}),
    make_case("unknown_split", 'Invalid split="test"', SPLITS, split="test"),
    make_case("duplicate_files", "is duplicated", make_zip(("a.txt", LINE), ("a.txt", LINE))),
    make_case(
        "invalid_class_names", "data.yaml", make_zip(("a.txt", LINE), ("data.yaml", "names: 3"))
    ),
    make_case("too_many_members", "more than 1 files", SPLITS, limits={"ARCHIVE_MEMBERS": 1}),
    make_case(
        "too_many_rows", "has 2 rows", predictions=make_two_row_parquet(), limits={"TABLE_ROWS": 1}
    ),
    make_case(
        "unpacks_too_large",
        "more than 50 bytes",
        gzip.compress(COCO.encode()),
        limits={"MIN_UNPACKED_BYTES": 50, "MAX_UNPACKED_BYTES": 50},
    ),
    make_case("invalid_mask", "annotations[0].segmentation is missing", iou_type="segm"),
    make_case(
        "invalid_keypoints",
        "annotations[0].keypoints",
        make_ground_truth(ANNOTATION | {"keypoints": [1, 2]}),
        [],
        iou_type="keypoints",
    ),
)
def test_error_codes(evaluate, code, words, fix):
    assert_rejected(evaluate, code, words, fix)


@parametrize_cases(
    make_case("annotation_id_missing", "not a number on 1 annotation", make_ground_truth(BOX)),
    make_case("annotation_id_zero", "annotation id 0", make_ground_truth(ANNOTATION | {"id": 0})),
    make_case(
        "duplicate_annotation_ids",
        "repeats 1 annotation id (1)",
        make_ground_truth(ANNOTATION, ANNOTATION),
    ),
    make_case("area_missing", "1 area derived from boxes", make_ground_truth(BOX)),
    make_case("iscrowd_missing", "missing on 1 annotation", make_ground_truth(BOX)),
    make_case(
        "iscrowd_text", '"0" is parsed as 0', make_ground_truth(ANNOTATION | {"iscrowd": "0"})
    ),
    make_case(
        "shapes_skipped", '1 shape of unsupported types in ground_truth ("points")', CVAT, []
    ),
    make_case(
        "boxes_as_masks", "segmentation is missing on 1 prediction", WITH_POLYGON, iou_type="segm"
    ),
    make_case(
        "short_polygons",
        "fewer than three points",
        make_ground_truth(ANNOTATION | {"segmentation": [SQUARE, [1, 1, 2, 2]]}),
        iou_type="segm",
    ),
)
def test_finding_codes(evaluate, code, words, fix):
    assert_has_finding(evaluate(), code, words, fix)
