"""Open an input as a `Source`: decompress it, list its members and select the annotation files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from evalsvc.errors import InputError, format_examples
from evalsvc.formats import json_files
from evalsvc.formats.labeling_tools import labelme
from evalsvc.formats.tabular import open_images
from evalsvc.formats.tabular.csv_layout import find_csv_layout, is_size_table
from evalsvc.formats.text import benchmarks
from evalsvc.formats.text import labels as text_labels
from evalsvc.io.archives import (
    compute_decompression_limit,
    decompress_content,
    list_archive_members,
    list_local_members,
)
from evalsvc.io.ignored_files import remove_ignored_files
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.label_detection import is_label_file
from evalsvc.io.local_paths import list_local_files
from evalsvc.io.source import Content, Member, Source
from evalsvc.io.split_names import canonicalize_split
from evalsvc.io.splits import add_empty_voc_files, select_split_files
from evalsvc.structures.raw import Role

_DATASET_FILE_PATTERN = re.compile(
    r"\.(json|jsonl|ndjson|odgt|csv|tsv|parquet)(\.(gz|zst))?$", re.IGNORECASE
)
_JSON_WITH_BOXES = {
    "ground_truth": re.compile(rb'"annotations"\s*:\s*\[|"objects"\s*:\s*\[?\s*\{'),
    "predictions": re.compile(rb'"(scores?|confidence)"\s*:'),
}
_HEAD_BYTES = 1 << 12
_DATA_YAML_KEY = re.compile(rb"^(names|train|val) *:", re.MULTILINE)


def open_source(data: Path | Content, role: Role, split: str | None) -> Source:
    """Open a file, directory, archive or bytes, and select its annotation files.

    For ground truth, `split` selects the members. Raises `InputError` if `data` has no annotation
    file, or if the file or split to read is ambiguous.
    """
    source = unpack_input(data, role)
    if not source.members or (role == "predictions" and _has_tensors(source)):
        return source
    if role == "ground_truth":
        return select_annotation_files(select_split(source, split))
    source = remove_ignored_files(source.skip_members(source.find_by_suffix("npy")))
    _reject_mixed_splits(_find_annotation_files(source))
    return select_annotation_files(source)


def unpack_input(data: Path | Content, role: Role) -> Source:
    """Return a source with the members of `data` if it has any, and else with its content."""
    name = ""
    if isinstance(data, Path):
        if (files := list_local_files(data)) is not None:
            return _require_members(Source(role, members=list_local_members(files, role)))
        name = data.name
        data = _read_file(data)
    limit = compute_decompression_limit(len(data))
    content = decompress_content(data, limit, role)
    if (members := list_archive_members(content, limit, role)) is not None:
        return _require_members(Source(role, members=members, max_unpacked_bytes=limit))
    if len(set(_DATA_YAML_KEY.findall(content[:_HEAD_BYTES]))) > 1:
        raise InputError(
            "no_annotations",
            f"{role} is a data.yaml, which only points to the labels. Upload a zip of its "
            "directory, or pass its path to the evalsvc command or the Python API.",
        )
    return Source(role, content, name=name)


def _require_members(source: Source) -> Source:
    if not source.members:
        raise InputError("no_annotations", f"{source.role} contains no files.")
    return source


def _read_file(path: Path) -> Content:
    """Read with NumPy, whose huge pages fill twice as fast, unless `path` is a pipe."""
    return np.fromfile(path, np.uint8).data.toreadonly() if path.is_file() else path.read_bytes()


def select_split(source: Source, split: str | None) -> Source:
    """Return the ground truth `source` without the files of other splits, notes and previews."""
    source = add_empty_voc_files(source)
    return remove_ignored_files(
        select_split_files(source, _find_annotation_files(source), split, _may_contain_boxes)
    )


def select_annotation_files(source: Source) -> Source:
    """Set the per-image `annotation_files` of `source`, or its `content` to the dataset file."""
    files = _find_annotation_files(source)
    if not _DATASET_FILE_PATTERN.search(files[0].name):
        return replace(source, annotation_files=files)
    if len(files) > 1 and labelme.has_labelme_documents(files):
        return source.skip_members(source.find_by_suffix("txt", "xml"))
    dataset_file, *others = _select_dataset_files(files, source.role)
    if not others:
        content = decompress_content(dataset_file.read(), source.max_unpacked_bytes, source.role)
        return replace(source, content=content, name=dataset_file.name)
    if json_files.are_per_image_files([dataset_file, *others]):
        return replace(source, annotation_files=source.find_by_suffix("json"))
    file_names = format_examples(member.name for member in (dataset_file, *others))
    raise InputError(
        "several_files",
        f"{source.role} contains multiple annotation files: {file_names}. Pass only one.",
    )


def _find_annotation_files(source: Source) -> list[Member]:
    """Return the per-image annotation files, or else the files that may each contain a dataset."""
    xml_files = source.find_by_suffix("xml")
    if source.role == "ground_truth" and any(map(is_label_file, xml_files)):
        return xml_files
    text_files = benchmarks.filter_benchmark_files(source, text_labels.find_label_files(source))
    has_text_labels = any(map(is_label_file, text_files))
    # A validation run's directory may have predictions.json beside labels without scores.
    if has_text_labels and (
        source.role == "ground_truth" or not text_labels.lacks_scores(text_files)
    ):
        return text_files
    dataset_files = [
        member
        for member in source.members
        if _DATASET_FILE_PATTERN.search(member.name) and not is_size_table(member)
    ]
    if has_text_labels:
        scored_files = [each for each in dataset_files if _may_contain_boxes(each, source.role)]
        return scored_files or text_files
    if source.role == "ground_truth" and len(dataset_files) > 1:
        dataset_files = [member for member in dataset_files if not open_images.is_sidecar(member)]
    if annotation_files := dataset_files or xml_files or text_files:
        return annotation_files
    file_names = format_examples(member.name for member in source.members)
    detail = f"{source.role} contains no supported annotation file. Found: {file_names}."
    raise InputError("no_annotations", detail)


def _has_tensors(source: Source) -> bool:
    """Return whether `source` has .npy predictions. Beside annotation files, they are a cache."""
    if not source.find_by_suffix("npy"):
        return False
    has_dataset_file = any(_DATASET_FILE_PATTERN.search(member.name) for member in source.members)
    if has_dataset_file and source.find_by_suffix("jpg", "jpeg", "png"):
        return False
    return not any(map(is_label_file, source.find_by_suffix("txt")))


def _reject_mixed_splits(annotation_files: Sequence[Member]) -> None:
    directories = {member.directory for member in annotation_files}
    split_names = [
        set(filter(canonicalize_split, directory.split("/"))) for directory in directories
    ]
    splits = sorted(set.union(*split_names) - set.intersection(*split_names))
    if len(splits) > 1:
        detail = f"predictions contains the splits {format_examples(splits)}. Pass only one split."
        raise InputError("several_splits", detail)


def _select_dataset_files(files: Sequence[Member], role: Role) -> Sequence[Member]:
    """Return the JSON files or tables in `files` that contain boxes, or all if none is detected."""
    # The COCO annotations directory also has captions and keypoints for the same images.
    instances = [each for each in files if get_path_tail(each.name).startswith("instances_")]
    files = instances or files
    if len(files) == 1:
        return files
    return [each for each in files if _may_contain_boxes(each, role)] or files


def _may_contain_boxes(member: Member, role: Role) -> bool:
    if member.suffix in ("csv", "tsv"):
        content = member.read()
        layout = find_csv_layout(content)
        return layout is not None and bool(layout.header.box_columns)
    if member.suffix in ("json", "jsonl", "ndjson"):
        return _JSON_WITH_BOXES[role].search(member.read()) is not None
    return True
