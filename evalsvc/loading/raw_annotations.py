"""Read a ground truth, and apply its angle convention, image sizes and split."""

import unicodedata
from collections.abc import Callable
from dataclasses import replace

from evalsvc.formats.registry import Input, read_raw_ground_truth
from evalsvc.formats.skipped_files import report_skipped_images
from evalsvc.io.archives import translate_archive_errors
from evalsvc.io.row_splits import select_split_rows
from evalsvc.io.source import Source
from evalsvc.loading.image_sizes import apply_image_sizes
from evalsvc.loading.orientation import apply_angle_convention, scale_oriented_boxes
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.structures.categorical import Key
from evalsvc.structures.raw import RawAnnotations


def read_annotations(input_data: Input, options: GroundTruthOptions) -> RawAnnotations:
    """Return the annotations in `input_data`, validated and with `options` applied."""
    with translate_archive_errors("ground_truth"):
        raw, source = read_raw_ground_truth(input_data, options)
        raw = apply_ground_truth_options(raw, source, options)
    return merge_equivalent_classes(raw, _normalize_spacing)


def apply_ground_truth_options(
    raw: RawAnnotations, source: Source, options: GroundTruthOptions
) -> RawAnnotations:
    """Apply `options` and the image files and tables of `source` to `raw`, and validate it."""
    raw = apply_angle_convention(raw, options.gt_angle)
    raw = apply_image_sizes(raw, source, options.image_sizes)
    raw = raw.add_findings(report_skipped_images(raw, source))
    raw = scale_oriented_boxes(raw, options.gt_angle)
    raw = select_split_rows(raw, source, options.split)
    raw.validate_values()
    return raw


def merge_equivalent_classes(
    raw: RawAnnotations, normalize: Callable[[str], str]
) -> RawAnnotations:
    """Merge the classes whose names are equal under `normalize`, keeping the first spelling."""
    if raw.format == "coco":  # it has ids
        return raw
    canonical_keys: dict[Key, Key] = {}

    def canonicalize_key(key: Key) -> Key:
        return canonical_keys.setdefault(normalize(key) if isinstance(key, str) else key, key)

    classes = raw.classes
    if classes is not None:
        classes = classes.take(
            [row for row, key in enumerate(classes.ids) if canonicalize_key(key) == key]
        )
    label = raw.label.rename_values([canonicalize_key(key) for key in raw.label.values])
    return replace(raw, label=label, classes=classes)


def _normalize_spacing(name: str) -> str:
    """Remove differences that are hard to see: Unicode forms, and the kind and count of spaces."""
    return " ".join(unicodedata.normalize("NFKC", name).split())
