"""Load the arrays of an .npz file, grouped by image."""

import io
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.errors import InputError
from evalsvc.io.source import Member, Source
from evalsvc.structures.categorical import Key

_ID_FILE_NAMES = ("image_id.npy", "image_ids.npy")
Tensor = NDArray[Any]


def is_npz(source: Source) -> bool:
    """Return whether `source` has any .npy member."""
    return bool(source.find_by_suffix("npy"))


def iter_image_tensors(source: Source) -> Iterator[tuple[Key, list[Tensor]]]:
    """Yield each image's id and tensors, or raise `InputError`.

    The arrays are either named "image/head", or have one row for each element of `image_id`.
    """
    members = source.find_by_suffix("npy")
    id_members = [member for member in members if member.name in _ID_FILE_NAMES]
    if not id_members:
        by_image: dict[str, list[Member]] = {}
        for member in members:
            name = member.name.removesuffix(".npy")
            by_image.setdefault(name.rpartition("/")[0] or name, []).append(member)
        for image, image_members in by_image.items():
            tensors = (_load_array(member, source) for member in image_members)
            yield (
                image,
                [each[0] if each.ndim in (3, 5) and len(each) == 1 else each for each in tensors],
            )
        return
    ids = _load_array(id_members[0], source).ravel()
    batches = [_load_array(member, source) for member in members if member not in id_members]
    if (
        ids.dtype.kind not in "iuU"
        or not batches
        or any(each.shape[:1] != ids.shape for each in batches)
    ):
        detail = (
            f"{source.role} has image_id of dtype {ids.dtype} and length {len(ids)}, and arrays of "
            f"shapes {[batch.shape for batch in batches]}. Expected integer or string ids, and "
            "a row for each id in every other array."
        )
        raise InputError("invalid_record", detail)
    for row, image in enumerate(ids.tolist()):
        yield image, [batch[row] for batch in batches]


def _load_array(member: Member, source: Source) -> Tensor:
    try:
        return np.asarray(np.lib.format.read_array(io.BytesIO(member.read()), allow_pickle=False))
    except (ValueError, MemoryError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(
            "invalid_record", f"{source.format_location(member.name)}: {error}."
        ) from None
