"""The MOTChallenge format: one file per sequence, in which each frame is an image."""

import re
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from evalsvc.errors import InputError, LimitError, format_count, format_examples, quote_value
from evalsvc.formats.text.files import FileRows, ParsedLine, is_all_integers, is_integer_valued
from evalsvc.formats.text.ignore_regions import FlaggedAnnotations
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.sidecars import read_class_table
from evalsvc.io.source import Member, Source
from evalsvc.runtime.compute import Int64Array
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.raw import RawAnnotations
from evalsvc.structures.tables import ClassTable, ImageInfoTable

_PEDESTRIAN = 1
_DISTRACTORS = (2, 7, 8, 12)  # a person on a vehicle, a static person, a distractor, a reflection
_MOT20_DISTRACTOR = 6  # a non-motorized vehicle
_MOT20_NAME = re.compile(r"mot20(?!\d)", re.IGNORECASE)  # unlike 2DMOT2015
_FILE_NAME_BY_ROLE = {"ground_truth": "gt.txt", "predictions": "det.txt"}
_MAX_FRAMES = 2_000_000
_UNUSED_CLASSES_FINDING = Finding(
    code="columns_assumed",
    message="The eighth column of ground_truth is not used as the class, because it is missing, "
    "negative or fractional in some rows. All boxes get class 1.",
)


def is_mot_row(row: ParsedLine) -> bool:
    """Return whether `row` has MOTChallenge's frame, track id, pixel box and score."""
    frame, track, _left, _top, width, height, score, *extra_columns = row.numbers
    if row.name or not (frame.is_integer() and track.is_integer()) or min(width, height) <= 1:
        return False
    if not extra_columns:
        return track == -1  # otherwise it may be a table of image, class, box and score
    return track == -1 or abs(score) <= 1 or set(extra_columns) == {-1}


def select_files(source: Source, members: list[Member]) -> list[Member]:
    """Return the `members` for the role of `source`: a sequence has both gt.txt and det.txt."""
    role_files = [
        member
        for member in members
        if get_path_tail(member.name) == _FILE_NAME_BY_ROLE[source.role]
    ]
    return role_files or [member for member in members if "seqmaps/" not in member.name]


def read_frames(rows: FileRows) -> tuple[Categorical, ImageInfoTable]:
    """Return each row's image key, and an image table with every frame of each sequence.

    Ids are frame numbers, or strings such as "MOT17-02/000001" if there are several sequences.
    Raises `InputError` for an invalid frame number or a duplicate sequence.
    """
    numbers = rows.get_column(0)
    rows.reject_rows(
        ~is_integer_valued(numbers) | (numbers < 0), "a row that starts with a frame number"
    )
    frame = numbers.astype(np.int64)
    file_index = rows.file_index
    file_starts = np.searchsorted(file_index, np.arange(1, len(rows.files)))

    ids: list[Key] = []
    names: list[str | None] = []
    sizes = []
    codes = []
    sequences = set()
    files = zip(rows.files, np.split(frame, file_starts), _read_sequence_infos(rows), strict=True)
    for member, file_frames, info_text in files:
        directory = _get_sequence_directory(member)
        sequence = directory.name
        if sequence in sequences:
            detail = (
                f"{rows.source.role} has two files for sequence {quote_value(sequence)}. Keep one."
            )
            raise InputError("duplicate_files", detail)
        sequences.add(sequence)
        info = _parse_sequence_info(info_text)
        first_frame = int(file_frames.min(initial=1))
        last_frame = max(int(file_frames.max(initial=0)), info.get("seqlength", 0))
        _check_frame_count(rows.source, len(ids) + last_frame - first_frame + 1)

        frame_range = range(first_frame, last_frame + 1)  # a frame without objects is an image too
        codes.append(len(ids) + file_frames - first_frame)
        keys = [f"{sequence}/{number:06d}" for number in frame_range]
        ids += frame_range if len(rows.files) == 1 else keys
        if rows.source.role == "ground_truth":
            image_directory = str(directory / "img1")
            names += [f"{image_directory}/{number:06d}.jpg" for number in frame_range]
        else:
            names += keys
        sizes.append(
            np.tile([info.get("imwidth", 0), info.get("imheight", 0)], (len(frame_range), 1))
        )
    table = ImageInfoTable(ids, names, np.concatenate(sizes).astype(np.float64))
    return Categorical(np.concatenate(codes).astype(np.int32), ids), table


def read_labels(rows: FileRows) -> Categorical:
    """Return the eighth column as the class, unless it is a world coordinate or a placeholder."""
    if (rows.width > 7).all():
        label = rows.get_column(7)
        if is_all_integers(label) and (label >= 0).all() and label.any():
            return Categorical.from_values(label.astype(np.int64))
    return Categorical.from_runs([_PEDESTRIAN], [len(rows.line)])


def flag_rows(rows: FileRows, raw: RawAnnotations) -> FlaggedAnnotations:
    """Flag the rows of `raw` that are ignored (flag 0, distractors) or dropped (not people)."""
    is_ignored = rows.parse_ignore_flags(6)
    label = np.array(raw.label.values, np.int64)[raw.label.codes]
    if len(raw.label.values) > 1:
        advice = "This may be the VisDrone video format, which is not supported."
        rows.reject_rows(rows.width == 10, "a MOTChallenge row", advice)

    eighth_column = rows.numbers[rows.start[np.isin(rows.width, (8, 9))] + 7]
    if len(np.unique(eighth_column)) > len(raw.label.values) == 1:
        raw = replace(raw, findings=(*raw.findings, _UNUSED_CLASSES_FINDING))

    is_person = np.isin(label, (_PEDESTRIAN, *_DISTRACTORS))
    names = read_class_table(rows.source, rows.files)
    if names is not None:  # as CVAT exports it
        classes = ClassTable(list(range(1, len(names) + 1)), names.names)
        return FlaggedAnnotations(replace(raw, classes=classes, difficult=is_ignored))
    if (~is_person & ~is_ignored).any():  # another dataset in the same layout
        return FlaggedAnnotations(replace(raw, difficult=is_ignored))
    sequences = zip(rows.files, _read_sequence_infos(rows), strict=True)
    is_mot20 = np.array(
        [bool(_MOT20_NAME.search(f"{file.name} {info}")) for file, info in sequences]
    )
    is_excluded = ~is_person & ~(is_mot20[rows.file_index] & (label == _MOT20_DISTRACTOR))
    pedestrians = replace(
        raw,
        label=Categorical.from_runs([_PEDESTRIAN], [len(raw)]),
        classes=ClassTable([_PEDESTRIAN], ["pedestrian"]),
        difficult=is_ignored | (label != _PEDESTRIAN),
        findings=(*raw.findings, *_check_excluded_rows(label[is_excluded])),
    )
    return FlaggedAnnotations(pedestrians, is_excluded=is_excluded)


def _check_excluded_rows(label: Int64Array) -> list[Finding]:
    if not len(label):
        return []
    message = (
        f"Skipped {format_count(len(label), 'row')} in ground_truth whose class "
        f"({format_examples(np.unique(label).tolist())}) is not a pedestrian or a distractor."
    )
    if _MOT20_DISTRACTOR in label:
        message += (
            " Class 6 is a distractor in MOT20. For that, pass the sequence's directory with its "
            "seqinfo.ini, or its parent directory."
        )
    return [Finding(code="classes_skipped", message=message)]


def _get_sequence_directory(member: Member) -> PurePosixPath:
    """Return the sequence path: "a/b" for "a/b/gt/gt.txt", "a/b/gt.txt" and "a/b.txt"."""
    path = PurePosixPath(member.name)
    if path.name not in _FILE_NAME_BY_ROLE.values():
        return path.parent / path.stem
    return path.parent.parent if path.parent.name == path.stem else path.parent


def _read_sequence_infos(rows: FileRows) -> list[str]:
    """Return the seqinfo.ini of each file's sequence, in lower case, or "" if it has none."""
    texts = {each.name: each.read_text().lower() for each in rows.source.find_by_suffix("ini")}
    return [
        texts.get(str(_get_sequence_directory(each) / "seqinfo.ini"), "") for each in rows.files
    ]


def _parse_sequence_info(text: str) -> dict[str, int]:
    """Return the integer entries in the `text` of a seqinfo.ini."""
    entries = re.findall(r"(?m)^(\w+) *= *([0-9]{1,9})\s*$", text)
    return {name: int(value) for name, value in entries}


def _check_frame_count(source: Source, frame_count: int) -> None:
    if frame_count > _MAX_FRAMES:
        detail = (
            f"{source.role} spans {frame_count:,} frames, but the limit is {_MAX_FRAMES:,}. "
            "Number the frames of each sequence from 1."
        )
        raise LimitError("too_many_frames", detail)
