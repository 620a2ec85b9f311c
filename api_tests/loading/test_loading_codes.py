"""The error and finding codes of joining and validation."""

from api_tests.support.codes import (
    ANNOTATION,
    CAT,
    IMAGE,
    TRUE_POSITIVE,
    assert_has_finding,
    assert_rejected,
    make_case,
    make_ground_truth,
    parametrize_cases,
)

HEADER = b"file_name,label,xmin,ymin,xmax,ymax,score\n"
NAMED_PREDICTIONS = HEADER + b"a.jpg,cat,10,10,30,30,0.9\n"
DUPLICATE_CLASS_GROUND_TRUTH = make_ground_truth(
    ANNOTATION, ANNOTATION | {"id": 2, "category_id": 2}, categories=[CAT, CAT | {"id": 2}]
)
UNLISTED_IMAGE_ANNOTATION = ANNOTATION | {"id": 2, "image_id": 7}
UNLISTED_CLASS_ANNOTATION = ANNOTATION | {"id": 2, "category_id": 7}
XYXY_ANNOTATIONS = [ANNOTATION | {"id": n, "bbox": [50 + n, 60, 80 + n, 90]} for n in range(1, 7)]


@parametrize_cases(
    make_case("not_finite", "line 2", predictions=HEADER + b"a.jpg,cat,10,10,30,30,inf\n"),
    make_case(
        "absurd_box", "[0].bbox is beyond", predictions=[TRUE_POSITIVE | {"bbox": [0, 0, 1e20, 1]}]
    ),
    make_case(
        "negative_size",
        "with gt_box_format=xywh",
        make_ground_truth(ANNOTATION | {"bbox": [9, 9, -1, 1]}),
    ),
    make_case(
        "unknown_image",
        "predictions[0].image_id = 7",
        predictions=[TRUE_POSITIVE | {"image_id": 7}],
    ),
    make_case(
        "unlisted_image", "unlisted image_id (7)", make_ground_truth(UNLISTED_IMAGE_ANNOTATION)
    ),
    make_case(
        "unlisted_category",
        "unlisted category_id (7)",
        make_ground_truth(UNLISTED_CLASS_ANNOTATION),
    ),
    make_case(
        "ambiguous_image",
        '"a.jpg"',
        make_ground_truth(images=[IMAGE, IMAGE | {"id": 2}]),
        NAMED_PREDICTIONS,
    ),
    make_case(
        "ambiguous_class", 'have the name "cat"', DUPLICATE_CLASS_GROUND_TRUTH, NAMED_PREDICTIONS
    ),
    make_case(
        "invalid_class_map",
        "requires integer class ids",
        predictions=NAMED_PREDICTIONS,
        class_map="plus_one",
    ),
    make_case("invalid_class_map", "not an index into the 1 names", class_map=["cat"]),
    make_case(
        "too_many_classes", "has 2 classes", DUPLICATE_CLASS_GROUND_TRUTH, limits={"CLASSES": 1}
    ),
    make_case(
        "missing_image_size", "size", make_ground_truth(images=[{"id": 1}]), frame="letterbox:64x64"
    ),
)
def test_invalid_input_raises_error_code(evaluate, code, words, fix):
    assert_rejected(evaluate, code, words, fix)


@parametrize_cases(
    make_case("no_objects", "has no annotations", make_ground_truth(annotations=[])),
    make_case(
        "zero_area_objects",
        "[0].bbox has zero area",
        make_ground_truth(ANNOTATION | {"bbox": [1, 1, 0, 5]}),
    ),
    make_case(
        "duplicate_objects",
        "[1].bbox duplicates",
        make_ground_truth(ANNOTATION, ANNOTATION | {"id": 2}),
    ),
    make_case(
        "area_out_of_range", "Ignored 1 annotation", make_ground_truth(ANNOTATION | {"area": 1e11})
    ),
    make_case(
        "duplicate_image_ids", "repeats 1 image id (1)", make_ground_truth(images=[IMAGE, IMAGE])
    ),
    make_case(
        "duplicate_category_ids",
        "repeats 1 category id (1)",
        make_ground_truth(categories=[CAT, CAT]),
    ),
    make_case(
        "unlisted_image",
        "unlisted image_id (7)",
        make_ground_truth(ANNOTATION, UNLISTED_IMAGE_ANNOTATION),
    ),
    make_case(
        "unlisted_category",
        "unlisted category_id (7)",
        make_ground_truth(ANNOTATION, UNLISTED_CLASS_ANNOTATION),
    ),
    make_case(
        "image_id_type", "Image ids are strings", predictions=[TRUE_POSITIVE | {"image_id": "1"}]
    ),
    make_case(
        "category_id_type",
        "Category ids are strings",
        predictions=[TRUE_POSITIVE | {"category_id": "1"}],
    ),
    make_case(
        "unknown_classes",
        "Skipped 1 prediction",
        predictions=[TRUE_POSITIVE, TRUE_POSITIVE | {"category_id": 7}],
    ),
    make_case(
        "negative_size",
        "negative height",
        predictions=[TRUE_POSITIVE, TRUE_POSITIVE | {"bbox": [9, 9, 1, -1]}],
    ),
    make_case(
        "gt_box_format_suspect",
        "100% of the boxes exceed the image bounds",
        make_ground_truth(*XYXY_ANNOTATIONS),
        [],
        fix={"gt_box_format": "xyxy"},
    ),
)
def test_suspect_input_reports_finding_code(evaluate, code, words, fix):
    assert_has_finding(evaluate(), code, words, fix)
