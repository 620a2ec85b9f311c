"""The text formats of KITTI, VisDrone, MOTChallenge, DOTA and VOC, as entries of `LAYOUTS`."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from evalsvc.errors import InputError, format_examples
from evalsvc.formats.text import mot
from evalsvc.formats.text.benchmark_reader import BenchmarkLayout
from evalsvc.formats.text.files import FileRows, ParsedLine, is_integer_valued
from evalsvc.formats.text.ignore_regions import FlaggedAnnotations
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.source import Member, Source
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.raw import RawAnnotations
from evalsvc.structures.tables import ClassTable

_KITTI_NON_LABEL_DIRECTORIES = re.compile(r"(^|/)(calib|planes|ImageSets)/")
_VISDRONE_CLASSES = [
    "pedestrian",
    "people",
    "bicycle",
    "car",
    "van",
    "truck",
    "tricycle",
    "awning-tricycle",
    "bus",
    "motor",
]
_VISDRONE_REGIONS = (0, 11)  # "ignored regions" and "others"
# Result file names of the VOC devkit, py-faster-rcnn (a salt after "comp4"), SSD ports and DOTA.
# A name that ends in a serial number is a per-image label file.
_VOC_RESULTS = re.compile(
    r"(comp\d(_[\da-f-]+)?_det_[^_]+|det_(train|val|trainval|test)(?=_\D)|task2)"
    r"(?!.*(\d{4}|_\d{3})\.txt)_(?P<label>.+)\.txt",
    re.IGNORECASE,
)
_DOTA_RESULTS = re.compile(r"task1_(?P<label>.+)\.txt", re.IGNORECASE)
_EIGHT_NUMBERS = r"((?:[-+.\deE]+ +){7}[-+.\deE]+)"
_CLASS_NAME = r"(\S*[^-+.\deE\s].*?)"  # the first token is not a number
_DOTA_REWRITES = (
    (r"(?i)^(imagesource|gsd|acquisition dates?) *:.*", ""),
    (rf"^{_EIGHT_NUMBERS} +{_CLASS_NAME} +[12]$", r"\2 \1 difficult"),
    (rf"^{_EIGHT_NUMBERS} +{_CLASS_NAME}( +0)?$", r"\2 \1"),
)


def _select_kitti_files(source: Source, files: list[Member]) -> list[Member]:
    return [member for member in files if not _KITTI_NON_LABEL_DIRECTORIES.search(member.name)]


def _is_kitti_row(row: ParsedLine) -> bool:
    """Tell `row` from a polygon or a pose of as many numbers, which start with coordinates."""
    truncation, occlusion, alpha, *_ = row.numbers
    has_valid_levels = truncation <= 2 and occlusion in (-1, 0, 1, 2, 3)
    return bool(row.name) and has_valid_levels and abs(alpha) <= 10  # -10 means unknown


def _read_kitti_labels(rows: FileRows) -> Categorical:
    """Return the classes. Reject KITTI tracking rows, which start with a frame and a track id."""
    is_tracked = [bool(re.match(r"\d+ -?\d+ ", str(name))) for name in rows.name.values]
    rows.reject_rows(
        np.array(is_tracked, np.bool_)[rows.name.codes], "a row that starts with a class"
    )
    return rows.name.parse_integer_values()


def _flag_kitti_rows(rows: FileRows, raw: RawAnnotations) -> FlaggedAnnotations:
    is_dont_care = [str(name).lower() == "dontcare" for name in raw.label.values]
    return FlaggedAnnotations(raw, is_region=np.array(is_dont_care, np.bool_)[raw.label.codes])


def _is_visdrone_row(row: ParsedLine) -> bool:
    *box, score, category, truncation, occlusion = row.numbers
    is_in_pixels = max(box[1:]) > 2
    has_valid_levels = {truncation, occlusion} <= {-1, 0, 1, 2}
    is_score = score <= 1  # MOTChallenge has the width there
    return not row.name and is_in_pixels and is_score and category.is_integer() and has_valid_levels


def _read_visdrone_labels(rows: FileRows) -> Categorical:
    category = rows.get_column(5)
    rows.reject_rows(~is_integer_valued(category), "a row whose sixth number is a class id")
    return Categorical.from_values(category.astype(np.int64))


def _get_visdrone_classes(rows: FileRows, label: Categorical) -> ClassTable | None:
    if not set(label.values) <= set(range(12)):
        return None  # another dataset in the same layout
    return ClassTable(list(range(1, 11)), list(_VISDRONE_CLASSES))


def _flag_visdrone_rows(rows: FileRows, raw: RawAnnotations) -> FlaggedAnnotations:
    is_ignored = rows.parse_ignore_flags(4)
    category = rows.get_column(5)
    # In another dataset, these ids are ordinary classes, whose objects count.
    is_region = np.isin(category, _VISDRONE_REGIONS) & (is_ignored | (raw.classes is not None))
    return FlaggedAnnotations(replace(raw, difficult=is_ignored), is_region=is_region)


def _select_class_files(
    pattern: re.Pattern[str], source: Source, files: list[Member]
) -> list[Member]:
    return [member for member in files if pattern.fullmatch(get_path_tail(member.name))]


def _read_labels_from_file_names(pattern: re.Pattern[str], rows: FileRows) -> Categorical:
    names = [pattern.sub(r"\g<label>", get_path_tail(member.name)) for member in rows.files]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        duplicates = format_examples(
            rows.files[file].name for file, class_name in enumerate(names) if class_name == name
        )
        detail = f"{rows.source.role} has several files for one class: {duplicates}. Keep only one."
        raise InputError("several_files", detail)
    file_indices, codes = np.unique(
        rows.file_index, return_inverse=True
    )  # a class may have an empty file
    return Categorical(
        codes.astype(np.int32), [names[file] for file in file_indices]
    ).parse_integer_values()


LAYOUTS = (
    BenchmarkLayout(
        format="voc",
        row_description="an image, a score and 4 box numbers",
        has_name=True,
        widths=(5,),
        box_column=1,
        box_format="xyxy",
        score_column=0,
        is_match=lambda row: bool(row.name) or max(row.numbers[1:]) > 2,  # unlike YOLO's rows
        select_files=partial(_select_class_files, _VOC_RESULTS),
        read_images=lambda rows: (rows.name, None),
        read_labels=partial(_read_labels_from_file_names, _VOC_RESULTS),
    ),
    BenchmarkLayout(
        format="dota",
        row_description="an image, a score and 4 corners",
        has_name=True,
        widths=(9,),
        box_column=1,
        box_format="corners",
        score_column=0,
        select_files=partial(_select_class_files, _DOTA_RESULTS),
        read_images=lambda rows: (rows.name, None),
        read_labels=partial(_read_labels_from_file_names, _DOTA_RESULTS),
    ),
    BenchmarkLayout(
        format="dota",
        row_description="4 corners, a class and an optional difficulty of 0, 1 or 2",
        has_name=True,
        widths=(8,),
        box_column=0,
        box_format="corners",
        score_column=8,
        rewrites=_DOTA_REWRITES,
        is_match=lambda row: bool(row.name),
        flag_rows=lambda rows, raw: FlaggedAnnotations(replace(raw, difficult=rows.difficult)),
        protocol_description=(
            "ground_truth is in the DOTA format. The official metrics use oriented "
            "boxes, IoU above 0.5 and 11 recall points. Set protocol=dota to reproduce them."
        ),
        protocol="dota",
    ),
    BenchmarkLayout(
        format="kitti",
        row_description="a class and KITTI's 14 numbers, with a score in every row or in none",
        has_name=True,
        widths=(14, 15),
        box_column=3,
        box_format="xyxy",
        score_column=14,
        is_match=_is_kitti_row,
        select_files=_select_kitti_files,
        read_labels=_read_kitti_labels,
        flag_rows=_flag_kitti_rows,
        protocol_description=(
            "KITTI's DontCare regions count as crowds of every class. The official "
            "metrics differ: they have three difficulty levels, require IoU 0.7 for cars and 0.5 "
            "otherwise, ignore a van predicted as a car and a sitting person predicted as a "
            "pedestrian, and average over 40 recall points."
        ),
    ),
    BenchmarkLayout(
        format="visdrone",
        row_description="left, top, width, height, score, class, truncation and occlusion",
        has_name=False,
        widths=(8,),
        box_column=0,
        box_format="xywh",
        score_column=4,
        is_match=_is_visdrone_row,
        read_labels=_read_visdrone_labels,
        read_classes=_get_visdrone_classes,
        flag_rows=_flag_visdrone_rows,
        protocol_description=(
            "VisDrone's ignored regions and its class 'others' count as crowds of every "
            "class. The official metrics differ: they first drop the annotations and predictions "
            "that are at least half inside ignored regions, and use 500 max detections per image."
        ),
    ),
    BenchmarkLayout(
        format="mot",
        row_description="frame, id, left, top, width, height, score and up to 3 more numbers",
        has_name=False,
        widths=(7, 8, 9, 10),
        box_column=2,
        box_format="xywh",
        score_column=6,
        is_match=mot.is_mot_row,
        select_files=mot.select_files,
        read_images=mot.read_frames,
        read_labels=mot.read_labels,
        flag_rows=mot.flag_rows,
        protocol_description=(
            "Each frame is an image, and track ids are not evaluated. Rows with the flag 0 are "
            "ignored, as are MOTChallenge's distractors, such as static people and reflections. "
            "The official detection metrics differ: they match only at IoU 0.5, and also ignore "
            "heavily occluded pedestrians."
        ),
    ),
)


def filter_benchmark_files(source: Source, files: list[Member]) -> list[Member]:
    """Return `files` without benchmark extras: KITTI calibration, MOTChallenge detections."""
    for layout in LAYOUTS:
        if layout.protocol_description:
            selected = layout.select_files(source, files)
            if len(selected) < len(files) and layout.matches_source(source):
                return selected
    return files


def reject_mixed_dota_tasks(source: Source, files: list[Member]) -> None:
    """Raise `InputError` if `files` contain both DOTA Task1 and Task2 results."""
    if not _select_class_files(_DOTA_RESULTS, source, files):
        return
    if all(layout.matches_source(source) for layout in LAYOUTS if not layout.protocol_description):
        raise InputError(
            "format_required",
            f"{source.role} contains results for both DOTA tasks. Set format=dota for the oriented "
            "boxes in Task1_*.txt, or format=voc for the axis-aligned boxes in Task2_*.txt.",
        )
