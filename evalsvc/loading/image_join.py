"""Join predictions to the images of the ground truth."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from evalsvc.errors import InputError, format_examples, quote_value
from evalsvc.io.image_paths import get_stem, restore_original_path
from evalsvc.io.path_index import (
    find_indices_by_file_name,
    find_indices_by_path,
    group_indices_by_stem,
)
from evalsvc.loading.lookup import check_id_types, format_encoding_advice
from evalsvc.runtime.compute import IndexArray
from evalsvc.schemas.option_types import JoinImages
from evalsvc.schemas.report import Finding
from evalsvc.structures.categorical import Categorical, Key, parse_integer_key
from evalsvc.structures.key_index import UNKNOWN, casefold_name, find_indices_by_id
from evalsvc.structures.raw import RawPredictions
from evalsvc.structures.tables import IdTable, ImageInfoTable
from evalsvc.structures.validation import format_with_count

_TYPED_FORMATS = ("coco", "per_image")  # formats that distinguish "1" from 1
_SAMPLE_SIZE = 8
_NUMBER_OFFSETS = {"plus_one": 1, "minus_one": -1}
_LAST_NUMBER = re.compile(r"(?<!\d)\d{1,18}(?=\D*$)")
_UPLOAD_PREFIX = re.compile(r"(?<![^/\\])[0-9a-f]{8}(-|__)(?=[^/\\]+$)")  # Label Studio adds it


class ImageJoin(NamedTuple):
    """The result of `join_images`."""

    rows: IndexArray  # for each prediction, its image's row in the ground truth
    listed_rows: IndexArray  # every image that the file lists, with or without boxes
    method: JoinImages
    findings: Sequence[Finding] = ()


class _JoinAttempt(NamedTuple):
    """The result of one join method, with a row for each distinct predicted image."""

    method: JoinImages
    display_names: Sequence[Key]  # for error messages
    rows: IndexArray

    def count_unknown_images(self, keys: Categorical) -> int:
        """Count the unmatched images that have at least one prediction in `keys`."""
        is_unknown = self.rows == UNKNOWN
        if is_unknown.any():  # an unknown image without boxes is not an error
            is_unknown &= np.bincount(keys.codes, minlength=len(self.rows)) > 0
        return int(is_unknown.sum())

    @property
    def is_one_to_one(self) -> bool:
        """Whether no two names match the same image. The ids "1" and 1 may do so."""
        known = self.rows[self.rows != UNKNOWN]
        return self.method == "id" or len(np.unique(known)) == len(known)


def join_images(
    raw: RawPredictions, images: ImageInfoTable, method: JoinImages | None
) -> ImageJoin:
    """Join `raw` to `images` by `method`, or by the first method that succeeds if it is None.

    Raises `InputError` if an image with predictions is unknown or ambiguous.
    """
    if method in _NUMBER_OFFSETS:
        renumbered = _renumber_images(raw, _NUMBER_OFFSETS[method])
        return join_images(renumbered, images, None)._replace(method=method)
    failed = []
    for attempt in _iter_join_attempts(raw, images, method):
        if method not in (None, attempt.method):
            continue
        if attempt.is_one_to_one and attempt.count_unknown_images(raw.image) == 0:
            if method is None and (attempt.rows == UNKNOWN).any():
                _reject_offset_numbers(raw, images)
            listed_rows = attempt.rows[attempt.rows != UNKNOWN]
            findings = _check_join(raw, images, attempt)
            rows = attempt.rows.take(raw.image.codes)
            return ImageJoin(rows, listed_rows, attempt.method, findings)
        failed.append(attempt)
    _reject_offset_numbers(raw, images)
    raise _make_join_error(
        raw, images, min(failed, key=lambda attempt: attempt.count_unknown_images(raw.image))
    )


def _iter_join_attempts(
    raw: RawPredictions, images: ImageInfoTable, method: JoinImages | None
) -> Iterator[_JoinAttempt]:
    """Yield the join attempts, most reliable first."""
    keys = raw.image.values
    names = []
    if method != "id" and raw.images and any(raw.images.names):
        names = raw.images.get_names(keys)
    if any(names):
        rows = _find_images_by_name(names, images)
        display_names = [name or key for name, key in zip(names, keys, strict=True)]
        yield _JoinAttempt("file_name", display_names, rows)
        # Ids that match by coincidence must not override conflicting file names.
        has_name_match = (find_indices_by_file_name(names, images) != UNKNOWN).any() or (
            rows != UNKNOWN
        ).any()
        requires_name_join = any(images.names) and (raw.has_local_ids or has_name_match)
        if method is None and requires_name_join:
            return
    yield _JoinAttempt("id", keys, find_indices_by_id(keys, images.ids))
    yield _JoinAttempt("file_name", keys, _find_images_by_name(keys, images))


def _find_images_by_name(paths: Sequence[Key | None], images: ImageInfoTable) -> IndexArray:
    """Find `paths` as they are written, and else by the names that the images had before export."""
    rows = find_indices_by_path(paths, images)
    if (rows != UNKNOWN).all():
        return rows
    table_paths = [
        name or (key if isinstance(key, str) else None)
        for key, name in zip(images.ids, images.names, strict=True)
    ]
    # The upload prefix is removed from one side at a time, since a date can look like one.
    for queries, targets in (
        (paths, _remove_upload_prefixes(table_paths)),
        (_remove_upload_prefixes(paths), table_paths),
    ):
        table = IdTable(list(range(len(images))), _restore_original_paths(targets))
        matched_rows = find_indices_by_path(_restore_original_paths(queries), table)
        rows = np.where(rows == UNKNOWN, matched_rows, rows)
    return rows


def _remove_upload_prefixes(paths: Sequence[Key | None]) -> list[str | None]:
    return [None if path is None else _UPLOAD_PREFIX.sub("", str(path)) for path in paths]


def _restore_original_paths(paths: Sequence[Key | None]) -> list[str | None]:
    return [None if path is None else restore_original_path(str(path)) for path in paths]


def _check_join(
    raw: RawPredictions, images: ImageInfoTable, attempt: _JoinAttempt
) -> list[Finding]:
    if attempt.method == "id":
        if raw.format not in _TYPED_FORMATS:
            return []
        return check_id_types(
            "image", raw.image.values, attempt.rows, images.ids, "the predictions"
        )
    for name, row in zip(attempt.display_names, attempt.rows.tolist(), strict=True):
        exported = "" if row == UNKNOWN else images.get_display_name(row)
        if ".rf." in exported and get_stem(exported) != get_stem(name):
            message = (
                "The predictions join Roboflow's renamed images by their original names, as "
                f"{quote_value(name)} joins {quote_value(exported)}. If the export resized "
                "or augmented the images, predict on the exported images."
            )
            return [Finding(code="renamed_images", message=message)]
    return []


def _renumber_images(raw: RawPredictions, offset: int) -> RawPredictions:
    """Add `offset` to the last number in each image id and name."""

    def renumber_text(text: str) -> str:
        return _LAST_NUMBER.sub(lambda digits: f"{int(digits[0]) + offset:0{len(digits[0])}}", text)

    def renumber_key(key: Key) -> Key:
        return renumber_text(key) if isinstance(key, str) else key + offset

    image = raw.image._replace(values=list(map(renumber_key, raw.image.values)))
    if raw.images is None:
        return replace(raw, image=image)
    ids = list(map(renumber_key, raw.images.ids))
    names = [name and renumber_text(name) for name in raw.images.names]
    return replace(raw, image=image, images=replace(raw.images, ids=ids, names=names))


def _reject_offset_numbers(raw: RawPredictions, images: ImageInfoTable) -> None:
    """Raise `InputError` if one side numbers its images from 0, and the other from 1."""
    is_predicted_from_zero = _has_number_zero(raw.image.values)
    if is_predicted_from_zero == _has_number_zero([*images.ids, *filter(None, images.names)]):
        return
    method: JoinImages = "plus_one" if is_predicted_from_zero else "minus_one"
    attempts = _iter_join_attempts(_renumber_images(raw, _NUMBER_OFFSETS[method]), images, None)
    if any((attempt.rows != UNKNOWN).all() for attempt in attempts):
        sides = ["the predictions", "the ground truth"]
        zero_based, one_based = sides if is_predicted_from_zero else reversed(sides)
        detail = (
            f"The images of {zero_based} are numbered from 0, and those of {one_based} from 1. "
            f"Set join_images={method} to renumber the predicted images."
        )
        raise InputError("unknown_image", detail, fix={"join_images": method})


def _has_number_zero(keys: Iterable[Key]) -> bool:
    numbers = (_LAST_NUMBER.search(str(key)) for key in keys)
    return any(number and int(number[0]) == 0 for number in numbers)


def _make_join_error(
    raw: RawPredictions, images: ImageInfoTable, attempt: _JoinAttempt
) -> InputError:
    is_unknown = attempt.rows[raw.image.codes] == UNKNOWN
    if not is_unknown.any():
        ambiguous_row = int(np.bincount(attempt.rows[attempt.rows != UNKNOWN]).argmax())
        colliding_names = format_examples(
            compress(attempt.display_names, attempt.rows == ambiguous_row)
        )
        detail = (
            f"The predicted images {colliding_names} all match the ground truth image "
            f"{quote_value(images.get_display_name(ambiguous_row))}. Use one file name for each "
            "image."
        )
        return InputError("ambiguous_image", detail)

    row = int(is_unknown.argmax())
    display_name = attempt.display_names[raw.image.codes[row]]
    if attempt.method == "file_name" and images.names.count(str(display_name)) > 1:
        all_ids_match = (find_indices_by_id(raw.image.values, images.ids) != UNKNOWN).all()
        detail = (
            f"Several ground truth images have the file name {quote_value(str(display_name))}. "
            "Identify them by id, with join_images=id."
        )
        return InputError(
            "ambiguous_image", detail, {"join_images": "id"} if all_ids_match else None
        )

    ground_truth_keys = (
        images.ids if attempt.method == "id" else map(images.get_display_name, range(len(images)))
    )
    problem = (
        f"{raw.locate(row, 'image')} = {quote_value(display_name)} does not match exactly one "
        "ground truth image"
    )
    cause = "Check that both use the same split."
    if (attempt.rows != UNKNOWN).any():
        cause += (
            " If the image has no objects, list it in the ground truth. For label files, add an "
            "empty one, add the image files, or list every image in a table of sizes "
            "(an image_sizes.csv beside the labels, or the option image_sizes)."
        )
    cause = format_encoding_advice(attempt.display_names, images.names) or cause
    advice = (
        f"The predictions have {format_examples(attempt.display_names, 3)}; the ground truth has "
        f"{format_examples(ground_truth_keys, 3)}. {cause}"
    )
    if stem_collisions := group_indices_by_stem(images).get(casefold_name(get_stem(display_name))):
        candidates = format_examples(map(images.get_display_name, stem_collisions))
        advice = f"The ground truth has {candidates}. Include the directory in each image name."
    return InputError("unknown_image", format_with_count(problem, int(is_unknown.sum()), advice))


def has_alternative_join(raw: RawPredictions, join: ImageJoin, images: ImageInfoTable) -> bool:
    """Return whether a sampled key could be one image's id and another's numeric file stem."""
    if raw.has_local_ids:
        return False
    for row in range(0, len(raw), len(raw) // _SAMPLE_SIZE + 1):
        image = join.rows[row]
        aliases = (
            raw.image.values[raw.image.codes[row]],
            images.ids[image],
            images.get_display_name(image),
        )
        numbers = {parse_integer_key(get_stem(alias)) for alias in aliases}
        if len(numbers) > 1 and all(isinstance(number, int) for number in numbers):
            return True
    return False
