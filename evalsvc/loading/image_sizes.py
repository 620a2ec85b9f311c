"""Apply image sizes from image files, a size table or the `image_sizes` option."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evalsvc.errors import InputError, format_count, format_examples, quote_value
from evalsvc.formats.tabular.csv_layout import is_size_table
from evalsvc.io.image_paths import (
    IMAGE_SUFFIXES,
    get_directory_parts,
    get_stem,
    strip_known_suffixes,
)
from evalsvc.io.image_sizes import read_member_size
from evalsvc.io.path_index import find_indices_by_path
from evalsvc.io.source import Member, Source
from evalsvc.loading.coordinates import EDGE_TOLERANCE, compute_max_edges
from evalsvc.runtime.compute import BoolArray, Float64Array, IndexArray
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key
from evalsvc.structures.key_index import UNKNOWN, find_indices_by_id
from evalsvc.structures.raw import RawAnnotations
from evalsvc.structures.tables import ImageInfoTable
lazy from evalsvc.formats.tabular import csv_table

_IMAGE_SAMPLE_SIZE = 50


def apply_image_sizes(
    raw: RawAnnotations, source: Source, size_table_csv: str | None
) -> RawAnnotations:
    """Fill in missing image sizes from `source`, and verify the others against its image files.

    `size_table_csv` is the `image_sizes` option and overrides other sizes. If the format lists only
    annotated images, the others are added. Raises `InputError` if a size table matches no image.
    """
    image_files = source.find_by_suffix(*IMAGE_SUFFIXES)
    if image_files and size_table_csv is None:
        raw = _verify_image_sizes(image_files, raw)
    if has_complete_image_list(raw) and size_table_csv is None and get_image_table(raw).sizes.all():
        return raw

    raw = replace(raw, images=get_image_table(raw))
    for member in filter(is_size_table, source.members):
        table = _read_sizes(member.read_text(), source.format_location(member.name))
        table = _remove_other_splits(table, raw, source)
        raw = _merge_size_table(raw, table, source, override=False)
    if image_files:
        table = make_image_file_table(image_files)
        are_unrelated = (
            len(get_image_table(raw)) > 0 and (_find_table_indices(table, raw) == UNKNOWN).all()
        )
        if not are_unrelated:
            raw = _merge_size_table(
                raw,
                replace(table, sizes=read_image_file_sizes(image_files)),
                source,
                override=False,
            )
    if size_table_csv is not None:
        table = _remove_other_splits(_read_sizes(size_table_csv, "image_sizes"), raw, source)
        raw = _merge_size_table(raw, table, source, override=True)
    return raw


def _remove_other_splits(
    table: ImageInfoTable, raw: RawAnnotations, source: Source
) -> ImageInfoTable:
    if not source.excluded_files:
        return table
    excluded_rows = set(find_indices_by_path(source.excluded_files, table).tolist())
    selected_rows = set(_find_table_indices(table, raw).tolist())
    return table.take(
        [row for row in range(len(table)) if row in selected_rows or row not in excluded_rows]
    )


def get_image_table(raw: RawAnnotations) -> ImageInfoTable:
    """Return the image table of `raw`, or one with the ids of its rows."""
    return raw.images or ImageInfoTable.from_ids(raw.image.values)


def has_complete_image_list(raw: RawAnnotations) -> bool:
    """Return whether the format of `raw` also lists the images without objects."""
    return raw.format in ("coco", "cvat", "odgt", "label_studio", "hugging_face")


def _read_sizes(text: str, location: str) -> ImageInfoTable:
    return csv_table.read_image_sizes(text.encode(), location)


def _find_table_indices(table: ImageInfoTable, raw: RawAnnotations) -> IndexArray:
    images = get_image_table(raw)
    rows = find_indices_by_path(images.names, table)
    if (rows != UNKNOWN).all():
        return rows
    # An id that is only the stem of the name must not override the name's directories.
    pairs = zip(images.ids, images.names, strict=True)
    ids = [
        None if get_directory_parts(name) and get_stem(name) == key else key for key, name in pairs
    ]
    return np.where(rows == UNKNOWN, find_indices_by_path(ids, table), rows)


def _merge_size_table(
    raw: RawAnnotations, table: ImageInfoTable, source: Source, *, override: bool
) -> RawAnnotations:
    images = get_image_table(raw)
    rows = _find_table_indices(table, raw)
    if len(images) and (rows == UNKNOWN).all():
        raise InputError(
            "unknown_image",
            f"The image sizes for {source.role} ({format_examples(table.ids)}) match none of its "
            f"images ({format_examples(images.ids)}). Use the same file names in both.",
        )
    sizes = images.sizes.copy()
    to_fill = ((sizes == 0).any(axis=1) | override) & (rows != UNKNOWN)
    sizes[to_fill] = table.sizes[rows[to_fill]]
    raw = replace(raw, images=replace(images, sizes=sizes))
    if has_complete_image_list(raw) or source.has_shared_images:
        return raw
    unlabelled = table.take(sorted(set(range(len(table))) - set(rows.tolist())))
    if _has_stem_collisions(images, unlabelled):
        return _append_images_with_path_ids(raw, unlabelled)
    # 1.jpg may be train/1.jpg or test/1.jpg, so neither is known to have no annotations.
    unmatched_rows = np.flatnonzero(rows == UNKNOWN).tolist()
    used_ids = {*images.ids, *(get_stem(images.get_display_name(row)) for row in unmatched_rows)}
    return append_unlabelled_images(raw, unlabelled, used_ids)


def append_unlabelled_images(
    raw: RawAnnotations, unlabelled: ImageInfoTable, used_ids: set[Key]
) -> RawAnnotations:
    """Add the `unlabelled` images whose stem is not in `used_ids`, with that stem as their id."""
    new = unlabelled.take(
        [row for row, key in enumerate(unlabelled.ids) if get_stem(key) not in used_ids]
    )
    stems: list[Key] = [get_stem(key) for key in new.ids]
    return _append_images(raw, replace(new, ids=stems) if len(set(stems)) == len(new) else new)


def _has_stem_collisions(images: ImageInfoTable, unlabelled: ImageInfoTable) -> bool:
    """Return whether stems collide across directories, as in empty/1.jpg and pets/1.jpg."""
    paths = [images.get_display_name(row) for row in range(len(images))]
    directories = {get_stem(path): get_directory_parts(path) for path in paths}
    return len(set(map(strip_known_suffixes, paths))) == len(paths) and any(
        directories.get(get_stem(path)) and directories[get_stem(path)] != get_directory_parts(path)
        for path in unlabelled.ids
    )


def _append_images_with_path_ids(raw: RawAnnotations, unlabelled: ImageInfoTable) -> RawAnnotations:
    """Append `unlabelled` and use paths as image ids, since the stems are not unique."""
    images = get_image_table(raw)
    ids: list[Key] = [
        strip_known_suffixes(images.get_display_name(row)) for row in range(len(images))
    ]
    new_id = dict(zip(images.ids, ids, strict=True))
    image = raw.image.rename_values([new_id[key] for key in raw.image.values])
    raw = replace(raw, image=image, images=replace(images, ids=ids))

    row_by_path = {strip_known_suffixes(path): row for row, path in enumerate(unlabelled.ids)}
    new: list[Key] = [*sorted(row_by_path.keys() - set(ids))]
    return _append_images(
        raw, replace(unlabelled.take([row_by_path[str(key)] for key in new]), ids=new)
    )


def _append_images(raw: RawAnnotations, new: ImageInfoTable) -> RawAnnotations:
    images = get_image_table(raw)
    sizes = np.vstack([images.sizes, new.sizes])
    return replace(
        raw, images=ImageInfoTable(images.ids + new.ids, images.names + new.names, sizes)
    )


def _verify_image_sizes(image_files: Sequence[Member], raw: RawAnnotations) -> RawAnnotations:
    """If declared and actual sizes differ, use those that contain more of the annotations."""
    images = get_image_table(raw)
    if not images.sizes.any() or raw.boxes.format not in ("xywh", "xyxy"):
        return raw
    rows = find_indices_by_path(images.names, make_image_file_table(image_files))
    comparable = np.flatnonzero((rows != UNKNOWN) & images.sizes.all(axis=1))
    max_edges = _compute_annotation_edges(raw, images)
    overflows = np.asarray((max_edges > EDGE_TOLERANCE * images.sizes).any(axis=1))

    def measure_sizes(indices: Sequence[int]) -> Float64Array:
        sizes = images.sizes.copy()
        sizes[indices] = read_image_file_sizes([image_files[row] for row in rows[indices]])
        return np.where(sizes > 0, sizes, images.sizes)

    # Check a sample first: opening every image file would dominate the loading time.
    sampled = comparable[:: len(comparable) // _IMAGE_SAMPLE_SIZE + 1].tolist()
    sampled += comparable[overflows[comparable]].tolist()
    if np.array_equal(measure_sizes(sampled), images.sizes):
        return raw
    sizes = measure_sizes(comparable.tolist())
    differs = (sizes != images.sizes).any(axis=1)
    overflow_reduction = overflows.sum() - (max_edges > EDGE_TOLERANCE * sizes).any(axis=1).sum()
    # A resized image file does not invalidate the labels, and COCO masks need the declared size.
    is_scaled = np.allclose(
        _compute_aspect_ratios(sizes[differs]),
        _compute_aspect_ratios(images.sizes[differs]),
        rtol=0.02,
    )
    use_file_sizes = overflow_reduction > 0 or (
        overflow_reduction == 0 and not is_scaled and raw.format != "coco"
    )
    finding = _make_mismatch_finding(images, sizes, differs, use_file_sizes=bool(use_file_sizes))
    images = replace(images, sizes=sizes) if use_file_sizes else images
    return replace(raw, images=images, findings=(*raw.findings, finding))


def _compute_aspect_ratios(sizes: Float64Array) -> Float64Array:
    return sizes[:, 0] / sizes[:, 1]


def _compute_annotation_edges(raw: RawAnnotations, images: ImageInfoTable) -> Float64Array:
    """Return each image's largest right and bottom box edges, as (image count, 2)."""
    numbers = np.nan_to_num(raw.boxes.coordinates, posinf=0, neginf=0)
    corners = numbers[:, 2:] if raw.boxes.format == "xyxy" else numbers[:, :2] + numbers[:, 2:]
    image = find_indices_by_id(raw.image.values, images.ids)[raw.image.codes]
    is_listed = image != UNKNOWN
    return compute_max_edges(corners[is_listed], image[is_listed], len(images))


def _make_mismatch_finding(
    images: ImageInfoTable, sizes: Float64Array, differs: BoolArray, *, use_file_sizes: bool
) -> Finding:
    row = int(differs.argmax())
    declared = "{:g}x{:g}".format(*images.sizes[row])
    actual = "{:g}x{:g}".format(*sizes[row])
    size_source = "actual" if use_file_sizes else "declared"
    return Finding(
        code="image_size_mismatch",
        message=f"The declared and actual sizes of {format_count(differs.sum(), 'image')} differ: "
        f"{quote_value(images.get_display_name(row))} is declared as {declared}, but the image "
        f"file is {actual}. The {size_source} sizes are used. Set image_sizes to override them.",
    )


def make_image_file_table(image_files: Sequence[Member]) -> ImageInfoTable:
    """Return a table of the paths of `image_files`, without sizes."""
    names = [image_file.name for image_file in image_files]
    return ImageInfoTable.from_ids(names, names)


def read_image_file_sizes(image_files: Sequence[Member]) -> Float64Array:
    """Return the (N, 2) widths and heights of `image_files`, with 0 for an unreadable file."""
    return np.array(
        [read_member_size(image_file) for image_file in image_files], np.float64
    ).reshape(-1, 2)
