"""Serializes parsed ground truth as an .npz file, which is loaded without any reader.

The file has a JSON `header` and arrays. Those of an IoU type or of the federation are named
`<part>/<column>`, and are read only when that part is evaluated.
"""

import hashlib
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalsvc.engine.columns import Annotations
from evalsvc.engine.protocols.federation import Federation, RaggedArray
from evalsvc.errors import InputError, LimitError, UnavailableError
from evalsvc.geometry.boxes import Boxes
from evalsvc.geometry.masks import Masks
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.geometry.shapes import StoredColumns
from evalsvc.runtime.compute import Float64Array, IndexArray
from evalsvc.runtime.resource_limits import is_out_of_memory
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.raw import DecodedShapes, NativeProtocol, find_no_shapes
from evalsvc.structures.tables import ClassTable, ImageInfoTable

FORMAT_VERSION = 1

_FEDERATION = "federation"
_FEDERATION_LISTS = ("verified", "not_exhaustive", "ancestors")


class SerializedGroundTruth(NamedTuple):
    """The bytes of an .npz file, and a hash that depends only on the labels in it."""

    content: bytes
    labels_hash: str


class _Part(NamedTuple):
    """The shapes of one IoU type, or the federation."""

    columns: StoredColumns
    header: dict[str, Any]


def serialize_ground_truth(ground_truth: GroundTruth) -> SerializedGroundTruth:
    """Decode all of `ground_truth`, and serialize everything but its `options` and `findings`.

    The `InputError` of invalid shapes is stored, and raised when that IoU type is evaluated.
    """
    annotations = ground_truth.annotations
    native_protocol = ground_truth.native_protocol
    labels: dict[str, Any] = {
        "image_ids": ground_truth.images.ids,
        "image_names": ground_truth.images.names,
        "class_ids": ground_truth.classes.ids,
        "class_names": ground_truth.classes.names,
        "unlabelled_images": sorted(ground_truth.unlabelled_images, key=repr),
        "has_no_image_sizes": bool(ground_truth.has_no_image_sizes),
        "protocol": native_protocol and native_protocol.name,
    }
    columns: dict[str, NDArray[Any]] = {
        "image_sizes": ground_truth.images.sizes,
        "image_records": np.frombuffer(ground_truth.images.records, np.uint8),
        "class_records": np.frombuffer(ground_truth.classes.records, np.uint8),
        "image": annotations.image,
        "label": annotations.label,
        "area": annotations.area,
        "crowd": annotations.crowd,
        "ignored": annotations.ignored,
        "has_ignore_flag": ground_truth.has_ignore_flag,
        **annotations.boxes.to_columns(),
    }
    encoders: dict[str, Callable[[], _Part | None]] = {
        iou_type: partial(_encode_shapes, ground_truth, iou_type)
        for iou_type in SHAPE_KINDS
        if iou_type != "bbox"
    }
    encoders[_FEDERATION] = partial(_encode_federation, ground_truth)
    part_headers = {}
    for part_name, encode in encoders.items():
        if part := _encode_part_or_error(encode):
            part_headers[part_name] = part.header
            columns |= {f"{part_name}/{name}": column for name, column in part.columns.items()}
    # For these types, a file without shapes can be evaluated, unlike one with invalid shapes.
    labels["invalid_iou_types"] = [
        iou_type
        for iou_type, kind in SHAPE_KINDS.items()
        if kind.from_boxes and "error" in part_headers.get(iou_type, {})
    ]

    header = labels | {
        "format_version": FORMAT_VERSION,
        "available_iou_types": ground_truth.available_iou_types,
        "protocol_warning": native_protocol and native_protocol.warning.model_dump(),
        "parts": part_headers,
    }
    file = io.BytesIO()
    header_column = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(file, allow_pickle=False, header=header_column, **columns)
    return SerializedGroundTruth(file.getvalue(), _compute_labels_hash(labels, columns))


def _encode_part_or_error(encode: Callable[[], _Part | None]) -> _Part | None:
    try:
        return encode()
    except InputError as error:
        if is_out_of_memory(error):  # not a property of the file
            raise
        arguments = {"code": error.code, "detail": error.detail, "fix": error.fix}
        return _Part({}, {"error": arguments, "status": error.status})


def _encode_shapes(ground_truth: GroundTruth, iou_type: IouType) -> _Part | None:
    decoded = ground_truth.decode_shapes(iou_type)
    if decoded is None:
        return None
    annotations = ground_truth.attach_shapes(decoded)
    shapes = annotations.shapes
    if isinstance(shapes, Masks):  # the layout of the buffer must not affect the hash
        shapes = shapes.compact_buffer()
    columns = {**shapes.to_columns(), "area": annotations.area, "ignored": annotations.ignored}
    return _Part(columns, {"findings": [finding.model_dump() for finding in decoded.findings]})


def _encode_federation(ground_truth: GroundTruth) -> _Part | None:
    native_protocol = ground_truth.native_protocol
    federation = ground_truth.get_federation(native_protocol.name) if native_protocol else None
    if federation is None:
        return None
    columns: dict[str, NDArray[Any]] = {}
    for name in _FEDERATION_LISTS:
        if lists := getattr(federation, name):
            columns |= {f"{name}_start": lists.start, f"{name}_values": lists.values}
    for name, rows in federation.class_groups.items():
        columns[f"group_{name}"] = np.array(rows, np.int32)
    if federation.appends_new_copies:  # a column, so that it is part of the hash
        columns["appends_new_copies"] = np.array(True)
    return _Part(columns, {"class_groups": list(federation.class_groups)})


def _compute_labels_hash(labels: dict[str, Any], columns: StoredColumns) -> str:
    """Hash everything but messages. Rows store the result, so equal labels must keep it."""
    digest = hashlib.sha256(json.dumps(labels, sort_keys=True).encode())
    for name, column in sorted(columns.items()):
        digest.update(f"{name} {column.shape}".encode())
        digest.update(np.ascontiguousarray(column).ravel().data)
    return digest.hexdigest()


def deserialize_ground_truth(
    content: bytes, options: GroundTruthOptions, findings: Sequence[Finding]
) -> GroundTruth:
    """Read the `content` from `serialize_ground_truth`, and add `options` and `findings`.

    Raises `UnavailableError` if the file has a newer format version.
    """
    columns = np.load(io.BytesIO(content), allow_pickle=False)
    header = json.loads(columns["header"].tobytes())
    if header["format_version"] > FORMAT_VERSION:
        raise UnavailableError(
            "newer_store",
            "This dataset version was stored by a newer evalsvc "
            f"(format_version={header['format_version']}). Upgrade to read it.",
        )
    images = ImageInfoTable(
        header["image_ids"],
        header["image_names"],
        columns["image_sizes"],
        records=columns["image_records"].tobytes(),
    )
    classes = ClassTable(
        header["class_ids"], header["class_names"], records=columns["class_records"].tobytes()
    )
    boxes = Boxes.from_columns(columns)
    annotations = Annotations(
        boxes=boxes,
        shapes=boxes,
        image=columns["image"],
        label=columns["label"],
        area=columns["area"],
        crowd=columns["crowd"],
        ignored=columns["ignored"],
        image_count=len(images),
        class_count=len(classes),
    )
    parts = {name: _StoredPart(content, name, each) for name, each in header["parts"].items()}
    federation = parts.pop(_FEDERATION, None)
    native_protocol = None
    if header["protocol"] is not None:
        native_protocol = NativeProtocol(
            header["protocol"],
            Finding(**header["protocol_warning"]),
            federation.read_federation if federation else None,
        )
    return GroundTruth(
        annotations=annotations,
        images=images,
        classes=classes,
        unlabelled_images=frozenset(header["unlabelled_images"]),
        has_no_image_sizes=header["has_no_image_sizes"],
        has_ignore_flag=columns["has_ignore_flag"],
        raw_shapes=parts,
        find_shapes=find_no_shapes,
        raw_area=None,
        raw_rows=np.arange(len(annotations), dtype=np.int32),
        available_iou_types=tuple(header["available_iou_types"]),
        native_protocol=native_protocol,
        options=options,
        findings=tuple(findings),
    )


@dataclass(frozen=True)
class _StoredPart:
    """A part of the file `content` that is read on demand. Implements `RawShapes`."""

    content: bytes
    name: Any  # an IoU type, or _FEDERATION
    header: dict[str, Any]

    def read_shapes(
        self, rows: IndexArray, image_sizes: Float64Array, fallback: Boxes | None
    ) -> DecodedShapes:
        columns = self._read_columns()
        return DecodedShapes(
            SHAPE_KINDS[self.name].shapes.from_columns(columns).take(rows),
            [Finding(**each) for each in self.header["findings"]],
            is_unlabelled=columns["ignored"].take(rows),
            area=columns["area"].take(rows),
        )

    def read_federation(self, images: ImageInfoTable, classes: ClassTable) -> Federation:
        columns = self._read_columns()
        lists = {
            name: RaggedArray(columns[f"{name}_start"], columns[f"{name}_values"])
            for name in _FEDERATION_LISTS
            if f"{name}_start" in columns
        }
        groups = {
            name: tuple(columns[f"group_{name}"].tolist()) for name in self.header["class_groups"]
        }
        return Federation(
            **lists, class_groups=groups, appends_new_copies="appends_new_copies" in columns
        )

    def _read_columns(self) -> StoredColumns:
        if arguments := self.header.get("error"):
            is_limit = self.header["status"] == LimitError.status
            raise LimitError(**arguments) if is_limit else InputError(**arguments)
        file = np.load(io.BytesIO(self.content), allow_pickle=False)
        prefix = f"{self.name}/"
        return {name.removeprefix(prefix): file[name] for name in file if name.startswith(prefix)}
