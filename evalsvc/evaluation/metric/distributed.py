"""Merge the images of all ranks so that each image is evaluated once."""

from collections.abc import Sequence
from itertools import accumulate, chain, zip_longest

from evalsvc.errors import format_count, quote_value
from evalsvc.evaluation.metric.state import MetricState
from evalsvc.loading.sanitize import WarningMessages
from evalsvc.structures.categorical import Key

_MIN_IMAGES_FOR_UNIQUENESS = 20  # fewer do not show that a dataset's targets never repeat


def index_first_occurrences(image_ids: Sequence[Key | None]) -> dict[Key | None, int]:
    """Map each id to the index of its first occurrence, which is the copy that is evaluated."""
    first_indices: dict[Key | None, int] = {}
    for index, image_id in enumerate(image_ids):
        first_indices.setdefault(image_id, index)
    return first_indices


def deduplicate_images(ranks: Sequence[MetricState], warnings: WarningMessages) -> MetricState:
    """Merge the states of `ranks` into one that has each image once, with an id.

    Ids break ties in score, as in pycocotools. Without usable ids, `DistributedSampler` padding is
    detected from the data. Adds a message to `warnings` if the result may be wrong.
    """
    state = _interleave_ranks(ranks)
    image_ids = state.image_ids
    if None not in image_ids and (unique := _deduplicate_by_id(state, len(ranks), warnings)):
        return unique
    if 0 < (missing_count := image_ids.count(None)) < len(image_ids):
        warnings["some_ids"] = (
            f'"image_id" is missing from {missing_count:,} of {len(image_ids):,} targets, so no '
            'id is used. Add "image_id" to each target.'
        )
    if len({len(rank.image_ids) for rank in ranks}) == 1:
        state = _remove_sampler_padding(state, len(ranks), warnings)
    return state.renumber_images()


def _interleave_ranks(ranks: Sequence[MetricState]) -> MetricState:
    """Restore the order of `DistributedSampler`, which assigns images to ranks round-robin."""
    if len(ranks) == 1:
        return ranks[0]
    offsets = [0, *accumulate(len(rank.image_ids) for rank in ranks)]
    rounds = zip_longest(*map(range, offsets, offsets[1:], strict=False))
    order = [index for index in chain.from_iterable(rounds) if index is not None]
    return MetricState.from_parts(ranks).select_images(order)


def _deduplicate_by_id(
    state: MetricState, rank_count: int, warnings: WarningMessages
) -> MetricState | None:
    """Return None if the ids do not identify images, as when they are indices within a batch."""
    first_indices = index_first_occurrences(state.image_ids)
    duplicates = [
        (first_indices[image_id], index)
        for index, image_id in enumerate(state.image_ids)
        if first_indices[image_id] != index
    ]
    for first, index in duplicates:
        if not state.has_equal_targets(first, index):
            warnings["shared_ids"] = (
                f"Different targets share the image_id {quote_value(state.image_ids[index])}, so "
                "no id is used and each target counts as a separate image. Give each image a "
                "unique id."
            )
            return None
    exceeds_padding = len(duplicates) >= rank_count
    if exceeds_padding and not all(state.has_equal_predictions(*pair) for pair in duplicates):
        warnings["no_reset"] = (
            f"update() received {format_count(len(duplicates), 'repeated image')}, some with "
            "different predictions, and only the first occurrence is evaluated. Call reset() after "
            "each epoch, and give each image a unique image_id."
        )
    return state.select_images(list(first_indices.values()))


def _remove_sampler_padding(
    state: MetricState, rank_count: int, warnings: WarningMessages
) -> MetricState:
    """Remove the first images where the sampler repeats them, fewer than one for each rank."""
    total_count = len(state.image_ids)
    ambiguous_count = 0
    for unique_count in range(max(total_count - rank_count + 1, 1), total_count):
        pairs = [(index % unique_count, index) for index in range(unique_count, total_count)]
        if not all(state.has_equal_targets(*pair) for pair in pairs):
            continue
        # Different images can have equal targets, so a duplicate needs more evidence.
        if all(state.has_equal_predictions(*pair) for pair in pairs):
            return state.select_images(range(unique_count))
        is_similar = all(state.has_similar_scores(*pair) for pair in pairs)
        if is_similar and any(_has_unique_targets(state, i, unique_count) for i, _ in pairs):
            return state.select_images(range(unique_count))
        if is_similar or any(state.targets.counts[unique_count:]):
            ambiguous_count = ambiguous_count or len(pairs)
    if ambiguous_count:
        warnings["padding"] = (
            f"The last {format_count(ambiguous_count, 'image')} repeated the targets of the first "
            "but not the predictions. That may be DistributedSampler padding, and it was not "
            "removed. "
            'Add "image_id" to each target to deduplicate exactly.'
        )
    return state


def _has_unique_targets(state: MetricState, index: int, image_count: int) -> bool:
    """Return whether none of the first `image_count` images shares the targets at `index`.

    That is false for an image without annotations, and for frames from a fixed camera.
    """
    if image_count < _MIN_IMAGES_FOR_UNIQUENESS or not state.targets.counts[index]:
        return False
    others = (other for other in range(image_count) if other != index)
    return not any(state.has_equal_targets(index, other) for other in others)
