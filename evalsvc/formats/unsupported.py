"""Detection of unsupported formats, so that an error can name the format and an alternative."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from evalsvc.errors import InputError
from evalsvc.io.archives import (
    compute_decompression_limit,
    decompress_content,
    list_archive_members,
    list_local_members,
    translate_archive_errors,
)
from evalsvc.io.image_paths import IMAGE_SUFFIXES
from evalsvc.io.local_paths import list_local_files
from evalsvc.io.source import Content, Source

_InputData = Path | Content | Source

_HEAD_BYTES = 1 << 14
_MAX_SNIFFED_FILES = 20
# The error codes that input in an unsupported format can cause.
_FORMAT_ERROR_CODES = (
    "unknown_format",
    "no_annotations",
    "several_files",
    "swapped_files",
    "invalid_record",
    "invalid_json",
    "invalid_csv",
    "missing_column",
    "no_image_names",
)


class UnsupportedFormat(NamedTuple):
    """A format that is detected but has no reader, with advice on how to convert it."""

    name: str
    signature: bytes  # a pattern for the file's first bytes
    advice: str


def _make_json_signature(*keys: str) -> bytes:
    return rb"\s*[\[{]" + b"".join(rb'(?=.*"%b"\s*:)' % key.encode() for key in keys)


_ZIP_ENTRY = rb"PK\x03\x04.{26}"  # then comes the first file's name
_COCO_ADVICE = "Convert it to COCO JSON."
_RECORDS_ADVICE = "Save the boxes as COCO JSON, CSV or Parquet."
_ZIP_ADVICE = "Pack the files as a zip or a tar."
_CSV_ADVICE = "Save the sheet as CSV."
_NUMBER = rb"-?[\d.]+[ \t]+"
_FORMATS = (
    UnsupportedFormat("a RAR archive", rb"Rar!\x1a\x07", _ZIP_ADVICE),
    UnsupportedFormat("a 7z archive", rb"7z\xbc\xaf\x27\x1c", _ZIP_ADVICE),
    UnsupportedFormat("an xz file", rb"\xfd7zXZ\x00", "Compress it with gzip or zstd."),
    UnsupportedFormat("a bzip2 file", rb"BZh\d1AY", "Compress it with gzip or zstd."),
    UnsupportedFormat("an Excel workbook (.xlsx)", rb".{0,200}<(\w+:)?workbook\b", _CSV_ADVICE),
    UnsupportedFormat("an Excel workbook (.xls)", rb"\xd0\xcf\x11\xe0", _CSV_ADVICE),
    UnsupportedFormat("an OpenDocument sheet", rb"application/vnd\.oasis", _CSV_ADVICE),
    UnsupportedFormat(
        "a PyTorch file (.pt)", _ZIP_ENTRY + rb"[^/]{1,250}/data\.pkl", _RECORDS_ADVICE
    ),
    UnsupportedFormat(
        "a Python pickle", rb"\x80[\x02-\x05]", f"Loading one can run code. {_RECORDS_ADVICE}"
    ),
    UnsupportedFormat(
        "a single NumPy array (.npy)", rb"\x93NUMPY", f"{_RECORDS_ADVICE} Raw output goes in .npz."
    ),
    UnsupportedFormat("a MATLAB file", rb"MATLAB \d", _RECORDS_ADVICE),
    UnsupportedFormat("an HDF5 file", rb"\x89HDF", _RECORDS_ADVICE),
    UnsupportedFormat("an SQLite database", rb"SQLite format 3", _RECORDS_ADVICE),
    UnsupportedFormat(
        "an Arrow or Feather file", rb"ARROW1|\xff{4}..\x00\x00", "Save it as Parquet."
    ),
    UnsupportedFormat(
        "a TFRecord file",
        rb".{4}\x00{4}.{4}\n",
        "Use the annotation files that it was generated from.",
    ),
    UnsupportedFormat(
        "a Kaggle submission",
        rb"[^\n]{0,50},PredictionString",
        "Write a table with a row for each box.",
    ),
    UnsupportedFormat(
        "CreateML's JSON", _make_json_signature("annotations", "coordinates", "label"), _COCO_ADVICE
    ),
    UnsupportedFormat(
        "VIA's JSON",
        _make_json_signature(r"(shape_attributes|_via_\w+)"),
        "Export it from VIA as COCO.",
    ),
    UnsupportedFormat(
        "VIA's CSV", rb"[^\n]*region_shape_attributes", "Export it from VIA as COCO."
    ),
    UnsupportedFormat(
        "Supervisely's JSON",
        _make_json_signature("(classTitle|geometry_config|exterior)"),
        "Export it from Supervisely as COCO.",
    ),
    UnsupportedFormat(
        "BDD100K's JSON",
        _make_json_signature("(box2d|poly2d)"),
        "Convert it with bdd100k's to_coco.",
    ),
    UnsupportedFormat(
        "Cityscapes' JSON", _make_json_signature("imgHeight", "objects"), _COCO_ADVICE
    ),
    UnsupportedFormat(
        "Datumaro's own JSON",
        _make_json_signature("(dm_format_version|items)", "categories", "(label_id|labels)"),
        "Export it from Datumaro as coco_instances.",
    ),
    UnsupportedFormat(
        "FiftyOne's own JSON",
        _make_json_signature("(sample_fields|_media_type|_cls)")
        + b"|"
        + _make_json_signature("labels", "bounding_box"),
        "Export it from FiftyOne as COCODetectionDataset.",
    ),
    UnsupportedFormat(
        "Labelbox's JSON", _make_json_signature("(data_row|DataRow ID)"), _COCO_ADVICE
    ),
    UnsupportedFormat(
        "VoTT's JSON",
        _make_json_signature("asset", "regions"),
        "Export it from VoTT as Pascal VOC.",
    ),
    UnsupportedFormat("a SageMaker manifest", _make_json_signature("source-ref"), _COCO_ADVICE),
    UnsupportedFormat(
        "GeoJSON",
        _make_json_signature("features", "geometry"),
        f"{_COCO_ADVICE} Use pixel coordinates.",
    ),
    UnsupportedFormat(
        "FAIR1M's XML", rb"[^<]{0,9}<.*<possibleresult>", "Convert it to DOTA's text files."
    ),
    UnsupportedFormat(
        "WIDER FACE's text",
        rb"[^\n]+\n\d+\s*\n(%b){4}[\d.]|# *\d+--[^\n]+\.jpg" % _NUMBER,  # or RetinaFace's form
        "Write a table with a row for each face: file_name, x, y, w, h and any score.",
    ),
    UnsupportedFormat(
        "the annotation lines of Keras YOLO",
        rb"[^\n]+\.\w{3,4}( +(-?[\d.]+,){4}\d+)+\s*(\n|$)",
        "Export it as YOLO or COCO, or write a table with a row for each box.",
    ),
    UnsupportedFormat(
        "KITTI's tracking format",
        rb"\d+ -?\d+ [A-Za-z]\w* (%b){13}" % _NUMBER,
        "Write a file for each frame, without the frame and the track id.",
    ),
    UnsupportedFormat(
        "DOTA's text with class numbers",
        rb"((imagesource|gsd):[^\n]*\n){0,2}(%b){8}\d+[ \t]+[012]\s*(\n|$)" % _NUMBER,
        "Replace each class number with the class name.",
    ),
)


@contextmanager
def identify_unsupported_format(data: _InputData, role: str) -> Iterator[None]:
    """Replace a parsing InputError with `unknown_format` if `data` is in an unsupported format.

    `role` names the input in the message. `data` is inspected only after an error, so valid input
    is never misidentified or slowed down.
    """
    try:
        yield
    except InputError as error:
        detected = _detect_format(data, role, error) if error.code in _FORMAT_ERROR_CODES else None
        if detected is None:
            raise
        detail = f"{role} looks like {detected.name}, which is not supported. {detected.advice}"
        raise InputError("unknown_format", detail) from None


def _detect_format(data: _InputData, role: str, error: InputError) -> UnsupportedFormat | None:
    with suppress(InputError), translate_archive_errors(role):
        for head in _iter_file_heads(data, role, error):
            for candidate in _FORMATS:
                if re.match(candidate.signature, head, re.DOTALL):
                    return candidate
    return None


def _iter_file_heads(data: _InputData, role: str, error: InputError) -> Iterator[bytes]:
    """Yield the first bytes of `data`, and of the archive members that may have caused `error`."""
    if isinstance(data, Source):
        yield bytes(data.content[:_HEAD_BYTES])
        members = () if data.content else data.members
    elif isinstance(data, Path) and (files := list_local_files(data)) is not None:
        members = list_local_members(files, role)
    else:
        content = data.read_bytes() if isinstance(data, Path) else data
        limit = compute_decompression_limit(len(content))
        content = decompress_content(content, limit, role)
        yield bytes(content[:_HEAD_BYTES])
        members = list_archive_members(content, limit, role) or ()
    if workbooks := [
        member for member in members if member.name in ("xl/workbook.xml", "mimetype")
    ]:
        candidates = workbooks
    elif error.code == "no_annotations":
        candidates = [member for member in members if member.suffix not in IMAGE_SUFFIXES]
    elif named_in_error := [
        member for member in members if f" file {member.name} line " in error.detail
    ]:
        candidates = named_in_error
    elif error.code == "unknown_format":
        candidates = [member for member in members if member.suffix in ("xml", "json")]
    elif any(member.suffix in ("xml", "csv", "parquet") for member in members):
        return  # one of these files may have caused the error
    else:  # a cache or a model next to the labels is not the cause
        candidates = [member for member in members if member.suffix == "json"]
    for member in candidates[:_MAX_SNIFFED_FILES]:
        yield member.read_head(_HEAD_BYTES)
