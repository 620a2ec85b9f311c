"""Ignore regions, in which a prediction of any class is neither a true nor a false positive."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalsvc import limits
from evalsvc.errors import LimitError
from evalsvc.runtime.compute import BoolArray
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.raw import RawAnnotations


class FlaggedAnnotations(NamedTuple):
    """Ground truth boxes without shapes or areas, with masks of ignore regions and dropped rows."""

    raw: RawAnnotations
    is_region: BoolArray | None = None
    is_excluded: BoolArray | None = None


def expand_ignore_regions(flagged: FlaggedAnnotations) -> RawAnnotations:
    """Replace each ignore region with one crowd per annotated class, as a COCO crowd has one class.

    Drops the excluded rows. Raises `LimitError` if the crowds exceed `limits.TABLE_ROWS`.
    """
    raw = flagged.raw
    all_false = np.zeros(len(raw), np.bool_)
    is_region = all_false if flagged.is_region is None else flagged.is_region
    is_excluded = all_false if flagged.is_excluded is None else flagged.is_excluded
    object_rows = np.flatnonzero(~is_region & ~is_excluded)
    region_rows = np.flatnonzero(is_region)
    class_codes, codes = np.unique(raw.label.codes[object_rows], return_inverse=True)

    crowd_count = len(region_rows) * len(class_codes)
    if crowd_count > limits.TABLE_ROWS:
        raise LimitError(
            "too_many_regions",
            f"ground_truth has {len(region_rows):,} ignore regions and {len(class_codes):,} "
            f"classes, which expand to {crowd_count:,} crowd annotations. "
            f"The limit is {limits.TABLE_ROWS:,}. Evaluate fewer images at a time.",
        )
    rows = np.concatenate([object_rows, region_rows.repeat(len(class_codes))])
    codes = np.concatenate([codes, np.tile(np.arange(len(class_codes)), len(region_rows))])
    is_crowd = is_region[rows]
    return replace(
        raw,
        image=raw.image.take(rows),
        label=Categorical(codes.astype(np.int32), [raw.label.values[code] for code in class_codes]),
        locate=lambda row, part: raw.locate(int(rows[row]), part),
        boxes=raw.boxes._replace(coordinates=raw.boxes.coordinates[rows]),
        crowd=is_crowd,
        difficult=None if raw.difficult is None else raw.difficult[rows] & ~is_crowd,
    )
