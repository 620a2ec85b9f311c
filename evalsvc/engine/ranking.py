"""The order in which detections are matched and accumulated."""

from typing import NamedTuple

import numpy as np

from evalsvc.engine.columns import Detections
from evalsvc.engine.protocols.base import Protocol
from evalsvc.engine.sorting import argsort_by_group, compute_group_starts, sort_rows
from evalsvc.runtime.compute import (
    AreaRangeBits,
    IndexArray,
    batch_groups,
    compile_kernel,
    map_in_parallel,
    split_rows,
)

_BATCH_ROWS = 100_000


class Ranking(NamedTuple):
    """The D detections, sorted by class, descending score, image and file order.

    A rank index is an index into these columns.
    """

    class_start: IndexArray  # (classes + 1,) the first rank index of each class
    row: IndexArray  # (D,) the index into `Detections`
    image: IndexArray  # (D,)
    rank_in_image: IndexArray  # (D,) within its image and class; `max_detections` limits this
    area_range_bits: AreaRangeBits  # (D,) where it is a false positive unless matched


def rank_detections(
    detections: Detections, image_start: IndexArray, class_count: int, protocol: Protocol
) -> Ranking:
    """Sort `detections`. `image_start` is their (images + 1,) cumulative count by image."""
    by_image = argsort_by_group(detections.image, image_start)
    row = sort_rows(by_image, detections.label, class_count, detections.score, descending=True)
    area_range_bits = protocol.compute_area_range_bits(detections.area)
    ranking = Ranking(
        compute_group_starts(detections.label, class_count),
        row,
        image=np.empty_like(row),
        rank_in_image=np.empty_like(row),
        area_range_bits=np.empty_like(area_range_bits),
    )
    map_in_parallel(
        lambda rank_indices: _gather_ranked_columns(
            ranking, rank_indices.start, rank_indices.stop, detections.image, area_range_bits
        ),
        split_rows(len(row)),
    )
    map_in_parallel(
        lambda labels: _compute_ranks_in_image(
            ranking, labels.start, labels.stop, len(image_start) - 1
        ),
        batch_groups(ranking.class_start, _BATCH_ROWS),
    )
    return ranking


@compile_kernel
def _gather_ranked_columns(
    ranking: Ranking, first: int, stop: int, image: IndexArray, area_range_bits: AreaRangeBits
) -> None:
    for rank_index in range(np.uint64(first), np.uint64(stop)):
        row = np.uint32(ranking.row[rank_index])
        ranking.image[rank_index] = image[row]
        ranking.area_range_bits[rank_index] = area_range_bits[row]


@compile_kernel
def _compute_ranks_in_image(ranking: Ranking, first: int, stop: int, image_count: int) -> None:
    counts = np.zeros(image_count, np.int32)
    for label in range(first, stop):
        rank_indices = slice(ranking.class_start[label], ranking.class_start[label + 1])
        images = ranking.image[rank_indices].view(np.uint32)
        ranks_in_image = ranking.rank_in_image[rank_indices]
        for rank_index in range(len(images)):
            ranks_in_image[rank_index] = counts[images[rank_index]]
            counts[images[rank_index]] += 1
        if label + 1 < stop:
            for image in images:
                counts[image] = 0
