"""Select a split within one COCO file or table. `splits` handles splits in separate files."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from evalsvc.errors import format_count, format_examples
from evalsvc.io.image_paths import get_path_tail, get_stem
from evalsvc.io.path_index import find_indices_by_path
from evalsvc.io.source import Source
from evalsvc.io.split_names import (
    ALL_SPLITS,
    canonicalize_split,
    make_several_splits_error,
    make_unknown_split_error,
    resolve_split_name,
)
from evalsvc.runtime.compute import IndexArray
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Key, parse_integer_key
from evalsvc.structures.key_index import UNKNOWN, find_indices, find_indices_by_id
from evalsvc.structures.raw import RawAnnotations, Split
from evalsvc.structures.tables import IdTable


def select_split_rows(raw: RawAnnotations, source: Source, requested: str | None) -> RawAnnotations:
    """Set `raw.split` to `requested`, as defined by a column, an attribute or image lists.

    Raises `InputError` if `requested` is unknown, or is None although there are several splits.
    """
    listed = _read_listed_splits(raw, source)
    if requested is None:
        if choices := _list_distinct_splits(listed, raw):
            raise make_several_splits_error(choices)
        # A "subset" column may contain values that are not splits, such as "day" and "night".
        if len(raw.splits) > 1 and any(map(canonicalize_split, raw.splits)):
            raise make_several_splits_error(raw.splits)
        return raw
    if name := resolve_split_name(requested, raw.splits):
        return replace(raw, split=raw.splits[name])
    if name := resolve_split_name(requested, listed):
        findings = (*raw.findings, *_report_unassigned_images(raw, listed))
        return replace(raw, split=listed[name], findings=findings)
    splits = {**listed, **raw.splits}
    is_resolved = requested == ALL_SPLITS or source.split is not None
    if not is_resolved and (splits or source.members):
        raise make_unknown_split_error(requested, splits)
    return raw


def _read_listed_splits(raw: RawAnnotations, source: Source) -> dict[str, Split]:
    if not source.image_lists or raw.images is None:
        return {}
    # Resolve all lists together, so that train/1.jpg does not match val/1.jpg.
    paths = list(chain.from_iterable(source.image_lists.values()))
    remaining = iter(_find_image_indices(paths, raw.images).tolist())
    splits = {}
    for name, split_paths in source.image_lists.items():
        if split_rows := set(islice(remaining, len(split_paths))) - {UNKNOWN}:
            splits[name] = Split({raw.images.ids[row] for row in split_rows})
    return splits


def _find_image_indices(paths: Sequence[str], images: IdTable) -> IndexArray:
    """Resolve paths or ids. 1.jpg matches the image with id 1 only if that has no file name."""
    unnamed = [None if name else key for key, name in zip(images.ids, images.names, strict=True)]
    stem_rows = find_indices([get_stem(path) for path in paths], unnamed, parse_integer_key)
    name_rows = find_indices_by_path(paths, images)
    path_rows = np.where(name_rows == UNKNOWN, stem_rows, name_rows)
    id_rows = find_indices_by_id([get_path_tail(path) for path in paths], images.ids)
    return max(path_rows, id_rows, key=lambda rows: np.count_nonzero(rows != UNKNOWN))


def _list_distinct_splits(splits: dict[str, Split], raw: RawAnnotations) -> list[str]:
    """Return one name per distinct split, or none if every split contains all images."""
    name_by_images: dict[frozenset[Key], str] = {}
    for name, split in splits.items():
        name_by_images.setdefault(frozenset(split.images), name)
    if len(name_by_images) == 1 and not _find_unassigned_images(raw, splits):
        return []
    return list(name_by_images.values())


def _find_unassigned_images(raw: RawAnnotations, splits: dict[str, Split]) -> list[str]:
    """Return the display names of annotated images that are in none of `splits`."""
    if raw.images is None:
        return []
    listed = set(chain.from_iterable(split.images for split in splits.values()))
    labelled = set(find_indices_by_id(raw.image.values, raw.images.ids).tolist()) - {UNKNOWN}
    return [
        raw.images.get_display_name(row)
        for row in sorted(labelled)
        if raw.images.ids[row] not in listed
    ]


def _report_unassigned_images(raw: RawAnnotations, splits: dict[str, Split]) -> list[Finding]:
    if not (display_names := _find_unassigned_images(raw, splits)):
        return []
    message = (
        f"Skipped {format_count(len(display_names), 'image')} with annotations "
        f"({format_examples(display_names)}) missing from every split's image list and directory. "
        "Set split=all to include them."
    )
    return [Finding(code="images_in_no_split", message=message)]


def group_images_by_split(ids: Iterable[Key], names: Iterable[object]) -> dict[str, Split]:
    """Group `ids` by the parallel split `names`, skipping empty and non-string names."""
    images: dict[str, set[Key]] = {}
    for image, name in zip(ids, names, strict=True):
        if name and isinstance(name, str):
            images.setdefault(name, set()).add(image)
    return {name: Split(image_ids) for name, image_ids in images.items()}
