"""Detect a file's format from its content and read it. Register each new format here."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from evalsvc.errors import InputError, quote_value
from evalsvc.formats import crowdhuman, darknet, per_image, unsupported, yolo_tensors
from evalsvc.formats import table_files as tables
from evalsvc.formats.coco import dataset as coco_dataset
from evalsvc.formats.coco import results as coco_results
from evalsvc.formats.in_memory import reading as in_memory
from evalsvc.formats.in_memory.deserialization import deserialize_upload, is_serialized
from evalsvc.formats.in_memory.layouts import InMemory
from evalsvc.formats.json.records import DOCUMENT_FIELDS, peek_first_record, to_json_array
from evalsvc.formats.labeling_tools import label_studio, labelme, xml_files
from evalsvc.formats.skipped_files import report_skipped_files
from evalsvc.formats.sources import open_source
from evalsvc.formats.text import labels as text_labels
from evalsvc.formats.text.benchmarks import LAYOUTS, reject_mixed_dota_tasks
from evalsvc.io import sidecars
from evalsvc.io.archives import translate_archive_errors
from evalsvc.io.source import Source
from evalsvc.schemas.options import GroundTruthOptions, PredictionOptions
from evalsvc.structures.raw import RawAnnotations, RawPredictions

# A path, a file's bytes, or data in memory.
Input = str | os.PathLike[str] | bytes | memoryview | InMemory
# Data in memory needs no reading options, so it is read as it is opened.
OpenedPredictions = Source | RawPredictions
PredictionInterpretations = Sequence[RawPredictions]  # more than one only if the file is ambiguous


_MAX_JSON_LINE_BYTES = 1 << 22


class FormatReader[Options, Result](NamedTuple):
    """The names of a format, a predicate that detects it, and the function that reads it."""

    formats: tuple[str, ...]
    detect: Callable[[Source], object]
    read: Callable[[Source, Options], Result]


def read_raw_ground_truth(
    ground_truth: Input, options: GroundTruthOptions
) -> tuple[RawAnnotations, Source]:
    """Return the annotations in `ground_truth` as written, and the source that contains them."""
    content = _resolve_input(ground_truth, in_memory.read_ground_truth)
    if isinstance(content, RawAnnotations):
        return content, Source("ground_truth")
    with unsupported.identify_unsupported_format(content, "ground_truth"):
        source = open_source(content, "ground_truth", options.split)
        return read_ground_truth_source(source, options), source


def read_ground_truth_source(source: Source, options: GroundTruthOptions) -> RawAnnotations:
    """Read the opened `source` in the declared or detected format. Raises `InputError`."""
    raw = _select_reader(source, _GROUND_TRUTH_READERS, options.gt_format).read(source, options)
    return raw.add_findings(report_skipped_files(raw, source))


def open_predictions(data: Input) -> OpenedPredictions:
    """Open a path or bytes as a `Source`, or read in-memory `data`. Raises `InputError`."""
    with translate_archive_errors("predictions"):
        content = _resolve_input(data, in_memory.read_predictions)
        if isinstance(content, RawPredictions):
            return content
        with unsupported.identify_unsupported_format(content, "predictions"):
            return open_source(content, "predictions", None)


def read_predictions(
    opened: OpenedPredictions, options: PredictionOptions
) -> PredictionInterpretations:
    """Return each possible interpretation of `opened` under `options`, or raise `InputError`."""
    with translate_archive_errors("predictions"):
        if isinstance(opened, Source):
            files = text_labels.find_label_files(opened)
            if options.format is None:
                reject_mixed_dota_tasks(opened, files)
            with unsupported.identify_unsupported_format(opened, "predictions"):
                reader = _select_reader(opened, _PREDICTION_READERS, options.format)
                layouts = reader.read(opened, options)
            if not opened.content:
                layouts = [sidecars.attach_class_names(each, opened, files) for each in layouts]
            findings = report_skipped_files(layouts[0], opened)
            layouts = [each.add_findings(findings) for each in layouts]
        else:
            layouts = [opened]
    layouts[0].validate_values()  # the other interpretations have the same values
    return layouts


def _resolve_input[Result](
    data: Input, read_in_memory: Callable[[InMemory], Result | bytes]
) -> Path | bytes | memoryview | Result:
    if isinstance(data, str | os.PathLike):
        return Path(data)
    return data if isinstance(data, bytes | memoryview) else read_in_memory(data)


def _select_reader[Options, Result](
    source: Source, readers: Sequence[FormatReader[Options, Result]], declared_format: str | None
) -> FormatReader[Options, Result]:
    if not source.members and not tables.is_parquet(source) and not source.first_character:
        raise InputError(
            "empty_file",
            f"{source.role} is empty (no content). For zero boxes, pass the JSON array [].",
        )
    if is_serialized(source):  # the format option does not apply to in-memory data
        declared_format = None
    for reader in readers:
        is_match = (
            reader.detect(source) if declared_format is None else declared_format in reader.formats
        )
        if is_match:
            return reader

    start = quote_value(str(source.text[:60], "utf-8", "replace"))
    formats = ", ".join(name for reader in readers for name in reader.formats)
    is_file_name = re.fullmatch(rb"[\w./\\ :~-]{1,250}\.\w{2,7}", source.text)
    advice = (
        "With curl, put @ before the file name to upload its content."
        if is_file_name
        else "A CSV file requires a header row."
    )
    raise InputError(
        "unknown_format",
        f"{source.role} starts with {start}, and is in none of the known formats ({formats}). "
        f"{advice}",
    )


def _is_json(source: Source) -> bool:
    return source.first_character in (b"{", b"[")


def _is_json_lines(source: Source) -> bool:
    """Return whether the first line is a complete JSON object that is a prediction record."""
    line = re.match(rb"\s*(\{[^\n]*\}),?[ \t\r]*(\n|$)", source.text[:_MAX_JSON_LINE_BYTES])
    record = peek_first_record(b"[" + bytes(line[1])) if line else {}
    return bool(record) and record.keys().isdisjoint(DOCUMENT_FIELDS)


def _read_json_lines(source: Source, options: PredictionOptions) -> PredictionInterpretations:
    array = replace(source, content=to_json_array(source.text))
    layouts = _select_reader(array, _PREDICTION_READERS, None).read(array, options)
    return [replace(each, format="jsonl") for each in layouts]


def _read_coco_predictions(source: Source, _: PredictionOptions) -> PredictionInterpretations:
    read = (
        coco_dataset.read_predictions
        if source.first_character == b"{"
        else coco_results.read_results
    )
    return [read(source.text, source.role)]


def _make_ground_truth_table_reader(
    name: tables.TableFormat, detect: Callable[[Source], bool]
) -> FormatReader[GroundTruthOptions, RawAnnotations]:
    return FormatReader((name,), detect, lambda source, _: tables.read_ground_truth(source, name))


def _make_prediction_table_reader(
    name: tables.TableFormat, detect: Callable[[Source], bool]
) -> FormatReader[PredictionOptions, PredictionInterpretations]:
    return FormatReader((name,), detect, lambda source, _: [tables.read_predictions(source, name)])


_GROUND_TRUTH_READERS: Sequence[FormatReader[GroundTruthOptions, RawAnnotations]] = (
    FormatReader(
        (),
        is_serialized,
        lambda source, _: in_memory.to_raw_ground_truth(deserialize_upload(source)),
    ),
    _make_ground_truth_table_reader("parquet", tables.is_parquet),
    FormatReader(("labelme",), labelme.is_labelme, lambda source, _: labelme.read_labelme(source)),
    FormatReader(
        ("odgt",),
        crowdhuman.has_ground_truth,
        lambda source, _: crowdhuman.read_ground_truth(source),
    ),
    _make_ground_truth_table_reader("json_table", tables.is_json_table),
    FormatReader(
        ("label_studio",),
        label_studio.is_label_studio,
        lambda source, _: label_studio.read_label_studio(source),
    ),
    _make_ground_truth_table_reader("hugging_face", tables.is_hugging_face),
    FormatReader(("coco",), _is_json, coco_dataset.read_ground_truth),
    FormatReader(("voc", "cvat"), xml_files.is_xml, lambda source, _: xml_files.read_xml(source)),
    *(
        FormatReader((layout.format,), layout.matches_source, layout.read_ground_truth)
        for layout in LAYOUTS
        if layout.protocol_description
    ),
    _make_ground_truth_table_reader("csv", tables.is_csv),
    FormatReader(text_labels.FORMATS, text_labels.is_text, text_labels.read_ground_truth),
)
_PREDICTION_READERS: Sequence[FormatReader[PredictionOptions, PredictionInterpretations]] = (
    FormatReader(
        (),
        is_serialized,
        lambda source, _: [in_memory.to_raw_predictions(deserialize_upload(source))],
    ),
    _make_prediction_table_reader("parquet", tables.is_parquet),
    FormatReader(("npz",), yolo_tensors.is_npz, yolo_tensors.read_tensors),
    FormatReader(
        ("odgt",),
        crowdhuman.has_predictions,
        lambda source, _: [crowdhuman.read_predictions(source)],
    ),
    FormatReader(("jsonl",), _is_json_lines, _read_json_lines),
    FormatReader(
        ("per_image",), per_image.is_per_image, lambda source, _: [per_image.read_per_image(source)]
    ),
    FormatReader(
        ("darknet",), darknet.is_darknet, lambda source, _: [darknet.read_darknet(source)]
    ),
    _make_prediction_table_reader("json_table", tables.is_json_table),
    FormatReader(("coco",), _is_json, _read_coco_predictions),
    *(
        FormatReader((layout.format,), layout.matches_source, layout.read_predictions)
        for layout in LAYOUTS
    ),
    _make_prediction_table_reader("csv", tables.is_csv),
    FormatReader(text_labels.FORMATS, text_labels.is_text, text_labels.read_predictions),
)
