"""Open Images sidecar files: verified image labels, the class hierarchy and class names."""

import io
import re
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

import msgspec
import numpy as np

from evalsvc.engine.columns import view_rows_as_bytes
from evalsvc.engine.protocols.federation import Federation, RaggedArray
from evalsvc.errors import InputError, format_count, quote_value
from evalsvc.formats.json.records import decode_json, translate_decode_errors
from evalsvc.formats.tabular.csv_layout import unlimited_csv
from evalsvc.formats.tabular.headers import TableHeader
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.source import Member, Source, to_utf8
from evalsvc.io.split_names import canonicalize_split, extract_split_name
from evalsvc.runtime.compute import BoolArray, IndexArray
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import NativeProtocol, RawAnnotations
from evalsvc.structures.tables import ClassTable, ImageInfoTable
lazy from evalsvc.formats.tabular.csv_table import read_cells

_HEAD_BYTES = 1 << 12
_NAME_ROW = re.compile(r'"?/[mg]/\w+"?,')  # FiftyOne calls the file classes.csv
_PROTOCOL_WARNING = Finding(
    code="open_images_as_coco",
    message="ground_truth is in the Open Images format. Under other protocols, an unmatched "
    "group-of box is not a false negative, and predictions of unverified classes count as false "
    "positives. Set protocol=open_images to apply its rules.",
    fix={"protocol": "open_images"},
)
_EXPANDED_FINDING = Finding(
    code="hierarchy_already_applied",
    message="Every box in ground_truth already has a row for each of its superclasses, so the "
    "boxes were not copied up the class hierarchy again.",
)

Ancestors = dict[Key, set[Key]]  # all superclasses of each class


class _HierarchyNode(msgspec.Struct, rename="pascal"):
    label_name: str
    subcategory: list[_HierarchyNode] = msgspec.field(default_factory=list)


@dataclass(frozen=True)
class _VerifiedLabels:
    """Human-verified image-level labels: whether each class is present in an image."""

    image: Categorical
    label: Categorical
    is_present: BoolArray


def is_sidecar(member: Member) -> bool:
    """Return whether `member` is a class hierarchy, an image label table or a class name table."""
    return _is_hierarchy(member) or _is_label_table(member) or _is_name_table(member)


def _read_head(member: Member) -> str:
    return str(to_utf8(member.read_head(_HEAD_BYTES)), "utf-8", "replace")


def _is_hierarchy(member: Member) -> bool:
    return member.suffix == "json" and '"Subcategory"' in _read_head(member)


def _is_label_table(member: Member) -> bool:
    if member.suffix != "csv":
        return False
    words = set(re.findall(r"\w+", _read_head(member).lower()))
    return {"imageid", "labelname", "confidence"} <= words and "xmin" not in words


def _is_name_table(member: Member) -> bool:
    if member.suffix != "csv":
        return False
    return "class-description" in member.name.lower() or bool(_NAME_ROW.match(_read_head(member)))


def _is_from_other_split(member: Member, source: Source) -> bool:
    words = [extract_split_name(get_path_tail(name)) for name in (member.name, source.name)]
    return len({canonicalize_split(word) for word in words if word}) > 1


def apply_conventions(raw: RawAnnotations, header: TableHeader, source: Source) -> RawAnnotations:
    """Return `raw`, with the protocol and the sidecars of `source` if it is from Open Images.

    Without sidecars, that takes the exact `header` and normalized boxes. Raises `InputError` if a
    sidecar is malformed or the hierarchy has a cycle.
    """
    if header.resembles_open_images and any(map(is_sidecar, source.members)):
        return _apply_sidecars(raw, source)
    if header.is_open_images and raw.boxes.format == "xyxy_normalized":
        return replace(raw, native_protocol=NativeProtocol("open_images", _PROTOCOL_WARNING))
    return raw


def _apply_sidecars(raw: RawAnnotations, source: Source) -> RawAnnotations:
    ancestors = _read_ancestors(source)
    labels, findings = _read_verified_labels(source)
    is_expanded = _is_expanded(raw, ancestors)
    if is_expanded:
        findings.append(_EXPANDED_FINDING)
    image_ids = list(raw.images.ids if raw.images else raw.image.values)
    class_ids = list(raw.label.values)
    if labels is not None:
        # An image without boxes may still have a class verified as absent.
        image_ids = list(dict.fromkeys([*image_ids, *labels.image.values]))
        class_ids += labels.label.values
    class_ids += sorted(
        {ancestor for key in class_ids for ancestor in ancestors.get(key, ())}, key=str
    )
    class_ids = list(dict.fromkeys(class_ids))
    names = _read_class_names(source)

    def build_federation(images: ImageInfoTable, classes: ClassTable) -> Federation:
        superclasses = _to_ancestor_indices(ancestors, classes)
        checked = (
            None
            if labels is None
            else _propagate_verified_labels(labels, images, classes, superclasses)
        )
        needs_copies = ancestors and not is_expanded
        return Federation(verified=checked, ancestors=superclasses if needs_copies else None)

    return replace(
        raw,
        images=_extend_image_table(raw.images, image_ids),
        classes=ClassTable(class_ids, [names.get(str(key), str(key)) for key in class_ids]),
        native_protocol=NativeProtocol("open_images", _PROTOCOL_WARNING, build_federation),
        findings=(*raw.findings, *findings),
    )


def _is_expanded(raw: RawAnnotations, ancestors: Ancestors) -> bool:
    """Return whether some boxes have superclasses, and each already has a row for all of them."""
    if not any(ancestors.get(key) for key in raw.label.values):
        return False
    classes = ClassTable(list(raw.label.values), [None] * len(raw.label.values))
    if not all(ancestors.get(key, set()).issubset(classes.ids) for key in classes.ids):
        return False
    rows, label = _to_ancestor_indices(ancestors, classes).gather_lists(raw.label.codes)
    image, boxes = raw.image.codes, raw.boxes.coordinates
    copies = view_rows_as_bytes([image[rows], label, boxes[rows]])
    return bool(np.isin(copies, view_rows_as_bytes([image, raw.label.codes, boxes])).all())


def _extend_image_table(images: ImageInfoTable | None, ids: list[Key]) -> ImageInfoTable:
    """Return a table of `ids`, which must start with the ids of `images`."""
    extended = ImageInfoTable.from_ids(ids)
    if images is not None:
        extended.names[: len(images)] = images.names
        extended.sizes[: len(images)] = images.sizes
    return extended


def _read_class_names(source: Source) -> dict[str, str]:
    tables = (member.read_text() for member in source.members if _is_name_table(member))
    rows = (row for text in tables for row in unlimited_csv.reader(io.StringIO(text, newline="")))
    return {row[0]: row[1] for row in rows if len(row) == 2}


def _read_verified_labels(source: Source) -> tuple[_VerifiedLabels | None, list[Finding]]:
    images = []
    labels = []
    flags = []
    findings = []
    for member in filter(_is_label_table, source.members):
        location = source.format_location(member.name)
        if _is_from_other_split(member, source):
            message = f"Skipped {location}, which is named after another split than {source.name}."
            findings.append(Finding(code="image_labels_skipped", message=message))
            continue
        cells, header = read_cells(to_utf8(member.read()), location)
        confidence = cells.parse_numbers(header.column["score"])
        is_verified = (confidence == 0) | (confidence == 1)  # machine labels are in between
        if unverified_count := np.count_nonzero(~is_verified):
            message = (
                f"Skipped {format_count(unverified_count, 'row')} of {location}: only a "
                "Confidence of 0 or 1 is a verified label."
            )
            findings.append(Finding(code="image_labels_skipped", message=message))
        rows = np.flatnonzero(is_verified)
        images.append(cells.parse_keys(header.column["image_id"]).take(rows))
        labels.append(cells.parse_keys(header.column["label"]).take(rows))
        flags.append(confidence[rows] == 1)
    if not flags:
        return None, findings
    columns = Categorical.concatenate(images), Categorical.concatenate(labels)
    return _VerifiedLabels(*columns, np.concatenate(flags)), findings


def _read_ancestors(source: Source) -> Ancestors:
    parents: Ancestors = {}
    files = list(filter(_is_hierarchy, source.members))
    for member in files:
        content = to_utf8(member.read())
        with translate_decode_errors(source.format_location(member.name), content):
            nodes = list(
                decode_json(content, _HierarchyNode).subcategory
            )  # the root, "Entity", is not a class
        while nodes:
            node = nodes.pop()
            nodes += node.subcategory
            for child in node.subcategory:
                parents.setdefault(child.label_name, set()).add(node.label_name)
    try:
        topological_order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        cycle = " > ".join(map(quote_value, error.args[1][:20]))
        location = source.format_location(files[0].name)
        detail = f"{location} has a cycle of subcategories: {cycle}. Remove it."
        raise InputError("hierarchy_cycle", detail) from None

    ancestors: Ancestors = {}
    for key in topological_order:
        direct_parents = parents.get(key, set())
        ancestors[key] = direct_parents.union(*(ancestors[parent] for parent in direct_parents))
    return ancestors


def _to_ancestor_indices(ancestors: Ancestors, classes: ClassTable) -> RaggedArray:
    index_by_id = {key: row for row, key in enumerate(classes.ids)}
    pairs = [
        (row, index_by_id[ancestor])
        for key, row in index_by_id.items()
        for ancestor in sorted(ancestors.get(key, ()), key=str)
        if ancestor in index_by_id
    ]
    subclasses, superclasses = np.array(pairs, np.int32).reshape(-1, 2).T.copy()
    return RaggedArray.from_groups(subclasses, superclasses, len(classes))


def _propagate_verified_labels(
    labels: _VerifiedLabels, images: ImageInfoTable, classes: ClassTable, superclasses: RaggedArray
) -> RaggedArray:
    """List each image's verified classes. Presence propagates up the hierarchy, absence down."""
    image = find_indices_by_id(labels.image.values, images.ids)[labels.image.codes]
    label = find_indices_by_id(labels.label.values, classes.ids)[labels.label.codes]
    is_known = (image != UNKNOWN) & (label != UNKNOWN)
    all_images: list[IndexArray] = [image[is_known]]
    all_labels: list[IndexArray] = [label[is_known]]
    for is_present, relatives in (
        (True, superclasses),
        (False, superclasses.invert_mapping(len(classes))),
    ):
        rows = np.flatnonzero(is_known & (labels.is_present == is_present))
        source_indices, relative = relatives.gather_lists(label[rows])
        all_images.append(image[rows][source_indices])
        all_labels.append(relative)
    return RaggedArray.from_groups(
        np.concatenate(all_images), np.concatenate(all_labels), len(images)
    )
