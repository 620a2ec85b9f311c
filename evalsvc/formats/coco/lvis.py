"""The fields that LVIS adds to a COCO document."""

from itertools import chain

import msgspec
import numpy as np

from evalsvc.engine.protocols.federation import Federation, RaggedArray
from evalsvc.formats.json.records import read_records
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import NativeProtocol
from evalsvc.structures.tables import ClassTable, ImageInfoTable

_FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}
_PROTOCOL_FINDING = Finding(
    code="lvis_as_coco",
    message="ground_truth is in LVIS format, where most classes are not annotated in most images. "
    "Other protocols count correct predictions of those classes as false positives. Set "
    "protocol=lvis.",
    fix={"protocol": "lvis"},
)


class LvisImage(msgspec.Struct, gc=False):
    """An image with its verified-absent and incompletely annotated categories."""

    id: Key
    neg_category_ids: list[Key]
    not_exhaustive_category_ids: list[Key]


class LvisCategory(msgspec.Struct, gc=False):
    """A category with its frequency group: "r", "c" or "f"."""

    id: Key
    frequency: str


def detect_lvis_protocol(images: ImageInfoTable) -> NativeProtocol | None:
    """Return the LVIS protocol if any of `images` has `neg_category_ids`, else None."""
    is_lvis = b'"neg_category_ids"' in images.records
    return NativeProtocol("lvis", _PROTOCOL_FINDING, _read_federation) if is_lvis else None


def _read_federation(images: ImageInfoTable, classes: ClassTable) -> Federation:
    images_by_id = {
        image.id: image for image in read_records(images.records, LvisImage, "ground_truth.images")
    }
    entries = [images_by_id[key] for key in images.ids]
    categories = read_records(classes.records, LvisCategory, "ground_truth.categories")
    frequency = {category.id: category.frequency for category in categories}
    return Federation(
        verified=_group_labels_by_image([entry.neg_category_ids for entry in entries], classes),
        not_exhaustive=_group_labels_by_image(
            [entry.not_exhaustive_category_ids for entry in entries], classes
        ),
        class_groups={
            name: tuple(row for row, key in enumerate(classes.ids) if frequency[key] == letter)
            for letter, name in _FREQUENCIES.items()
        },
    )


def _group_labels_by_image(category_ids: list[list[Key]], classes: ClassTable) -> RaggedArray:
    label = find_indices_by_id(list(chain.from_iterable(category_ids)), classes.ids)
    image = np.repeat(np.arange(len(category_ids)), list(map(len, category_ids)))
    is_known = label != UNKNOWN
    return RaggedArray.from_groups(
        image[is_known].astype(np.int32), label[is_known], len(category_ids)
    )
