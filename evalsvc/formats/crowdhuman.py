"""Reader for CrowdHuman's .odgt: one JSON line per image, with `gtboxes` or `dtboxes`."""

import msgspec
import numpy as np

from evalsvc.formats.json.columns import make_box_column
from evalsvc.formats.json.records import (
    Box,
    decode_json,
    peek_leading_record,
    read_array,
    read_records,
    to_json_array,
)
from evalsvc.io.source import Source
from evalsvc.runtime.compute import Int64Array
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key, make_id_column
from evalsvc.structures.raw import (
    FieldKind,
    Locator,
    RawAnnotations,
    RawBoxes,
    RawPredictions,
    make_grouped_locator,
)
from evalsvc.structures.tables import ClassTable, ImageInfoTable

_PERSON = "person"
_IGNORE_REGION = "mask"  # a crowd, a reflection or a picture of someone
_PROTOCOL_FINDING = Finding(
    code="benchmark_protocol",
    message="ground_truth is in CrowdHuman format. Its full-body boxes (fbox) are evaluated, with "
    "ignore regions as crowds. The official "
    "protocol reports AP at IoU 0.5 and the log-average miss rate, clips boxes to the image, and "
    "does not limit max detections to 100 per image.",
)


class OdgtExtra(msgspec.Struct, gc=False, frozen=True):
    """The `extra` field of an annotation."""

    ignore: int = 0


class OdgtAnnotation(msgspec.Struct, gc=False):
    """An entry of `gtboxes`. `fbox` is the full-body box in xywh format."""

    fbox: Box
    tag: str = _PERSON
    extra: OdgtExtra = OdgtExtra()


class OdgtAnnotatedImage(msgspec.Struct, gc=False):
    """One line of a ground truth file."""

    id: Key = msgspec.field(name="ID")
    gtboxes: list[OdgtAnnotation]
    width: float = 0
    height: float = 0


class OdgtDetection(msgspec.Struct, gc=False):
    """An entry of `dtboxes`. `box` is in xywh format."""

    box: Box
    score: float
    tag: Key = 1


class OdgtPredictedImage(msgspec.Struct, gc=False):
    """One line of a predictions file."""

    id: Key = msgspec.field(name="ID")
    dtboxes: list[OdgtDetection]


def has_ground_truth(source: Source) -> bool:
    """Return whether the first record of `source` has `gtboxes`."""
    return "gtboxes" in peek_leading_record(source.text, "gtboxes")


def has_predictions(source: Source) -> bool:
    """Return whether the first record of `source` has `dtboxes`."""
    return "dtboxes" in peek_leading_record(source.text, "dtboxes", "gtboxes")


def read_ground_truth(source: Source) -> RawAnnotations:
    """Read the `gtboxes` of `source`, with ignore regions as crowds. Raises InputError."""
    images = read_records(to_json_array(source.text), OdgtAnnotatedImage, source.role)
    counts = np.array([len(image.gtboxes) for image in images], np.int64)
    people = [person for image in images for person in image.gtboxes]
    tags = [_PERSON if person.tag == _IGNORE_REGION else person.tag for person in people]
    class_ids = {tag: number for number, tag in enumerate(dict.fromkeys(tags), start=1)}
    is_ignored = [person.tag == _IGNORE_REGION or person.extra.ignore != 0 for person in people]
    ids = [image.id for image in images]
    sizes = np.array([(image.width, image.height) for image in images], np.float64).reshape(-1, 2)
    return RawAnnotations(
        format="odgt",
        image=Categorical.from_runs(ids, counts),
        label=Categorical.from_values([class_ids[tag] for tag in tags]),
        locate=_make_locator(source.role, "gtboxes", counts),
        boxes=RawBoxes(make_box_column([person.fbox for person in people]), "xywh"),
        crowd=np.array(is_ignored, np.bool_),
        images=ImageInfoTable(ids, [str(key) for key in ids], sizes),
        classes=ClassTable(list(class_ids.values()), list(class_ids)),
        findings=(_PROTOCOL_FINDING,),
    )


def read_predictions(source: Source) -> RawPredictions:
    """Read the `dtboxes` of `source`. Raises InputError for an invalid record."""
    chunks = read_array(to_json_array(source.text), _read_chunk, OdgtPredictedImage, source.role)
    ids, counts, label, box, score = map(np.concatenate, zip(*chunks, strict=True))
    return RawPredictions(
        format="odgt",
        image=Categorical.from_runs(ids, counts),
        label=Categorical.from_values(label),
        locate=_make_locator(source.role, "dtboxes", counts),
        boxes=RawBoxes(box, "xywh"),
        score=score,
    )


def _read_chunk(chunk: bytes) -> tuple[np.ndarray, ...]:
    images = decode_json(chunk, list[OdgtPredictedImage])
    detections = [detection for image in images for detection in image.dtboxes]
    return (
        make_id_column([image.id for image in images]),
        np.array([len(image.dtboxes) for image in images], np.int64),
        make_id_column([detection.tag for detection in detections]),
        make_box_column([detection.box for detection in detections]),
        np.array([detection.score for detection in detections], np.float64),
    )


def _make_locator(root: str, field: str, counts: Int64Array) -> Locator:
    def format_location(image: int, index: int, part: FieldKind) -> str:
        if part == "image":
            return f"{root}[{image}].ID"
        return f"{root}[{image}].{field}[{index}]: the {part}"

    return make_grouped_locator(counts, format_location)
