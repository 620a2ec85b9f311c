"""A dataset's image files. They are keyed by file name, so all versions share them."""

import io
from collections import defaultdict
from collections.abc import Hashable

from PIL import Image

from evalsvc import limits
from evalsvc.errors import InputError, LimitError, NotFoundError, quote_value
from evalsvc.io import image_sizes
from evalsvc.io.image_paths import IMAGE_SUFFIXES, get_path_tail
from evalsvc.io.path_index import find_indices_by_file_name, normalize_stem
from evalsvc.server.services import datasets
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.integrity.stored_files import IMAGE_MEDIA_TYPES
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow
from evalsvc.structures.key_index import UNKNOWN, casefold_name
from evalsvc.structures.tables import ImageInfoTable


def _make_unknown_image_error(name: str) -> NotFoundError:
    return NotFoundError(
        "unknown_image",
        f"The dataset has no image {quote_value(name)}. Use a file_name from its ground truth.",
    )


def _find_images_with_same_stem(store: Store, dataset: str, file_name: str) -> ImageInfoTable:
    """Return the images whose normalized stem equals that of `file_name`, using a cached index."""
    version = store.catalog.get_version(dataset)
    images = datasets.load_ground_truth(store, version).images
    index = store.cache.get_or_load(
        f"{version['folder']}/names", lambda: _index_rows_by_stem(images)
    )
    return images.take(index.get(normalize_stem(file_name), []))


def _index_rows_by_stem(images: ImageInfoTable) -> dict[Hashable, list[int]]:
    rows = defaultdict(list)
    for row, names in enumerate(zip(images.ids, images.names, strict=True)):
        for name in {normalize_stem(each) for each in names if isinstance(each, str)}:
            rows[name].append(row)
    return rows


def _resolve_display_name(images: ImageInfoTable, file_name: str) -> str:
    """Return the display name of the image that `file_name` refers to."""
    [row] = find_indices_by_file_name([file_name], images)
    if row == UNKNOWN:
        raise _make_unknown_image_error(file_name)
    display_name = images.get_display_name(int(row))
    # A mask called 2.png is not the image file 2.jpg.
    has_suffix = display_name.lower().endswith(IMAGE_SUFFIXES)
    if has_suffix and casefold_name(get_path_tail(display_name)) != casefold_name(
        get_path_tail(file_name)
    ):
        raise _make_unknown_image_error(file_name)
    return display_name


def add_image_file(store: Store, dataset: str, file_name: str, content: memoryview) -> None:
    """Store `content` as the file of the image `file_name`, replacing any existing file.

    Raises `NotFoundError` if `dataset` has no such image, `LimitError` if `content` is too large,
    and `InputError` if the name or the image format is invalid.
    """
    display_name = _resolve_display_name(
        _find_images_with_same_stem(store, dataset, file_name), file_name
    )
    if len(display_name) > limits.LABEL_CHARACTERS or "\0" in display_name:
        detail = (
            f"Invalid image file name {quote_value(display_name)}. "
            f"Use up to {limits.LABEL_CHARACTERS} characters, and no NUL."
        )
        raise InputError("invalid_name", detail)
    if len(content) > limits.IMAGE_FILE_BYTES:
        raise LimitError(
            "body_too_large",
            f"The image file {quote_value(file_name)} has {len(content):,} bytes, and the limit is "
            f"{limits.IMAGE_FILE_BYTES:,}. Resize or compress it.",
        )
    try:
        with Image.open(io.BytesIO(content), formats=list(IMAGE_MEDIA_TYPES)) as image:
            media_type = IMAGE_MEDIA_TYPES.get(image.format or "", "image/jpeg")  # MPO is a JPEG
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        detail = (
            f"{quote_value(file_name)} is not a valid image file, or has too many pixels. "
            f"Upload one of these formats: {', '.join(IMAGE_MEDIA_TYPES)}."
        )
        raise InputError("invalid_photo", detail) from None
    replaced = store.catalog.find_image_file(dataset, display_name)
    files = {stored_files.IMAGE_FILE: content}
    row = {
        "dataset": dataset,
        "title": display_name,
        "media_type": media_type,
        "checksums": stored_files.compute_checksums(files),
    }
    if not store.save_blobs_and_row("photos", files, row, store.catalog.add_image_file):
        raise datasets.make_deleted_dataset_error(dataset)
    if replaced:
        store.delete_orphans([replaced["folder"]])


def read_image_file(store: Store, dataset: str, display_name: str) -> tuple[memoryview, str]:
    """Return the content and media type of a stored image file, or raise `NotFoundError`."""
    row = store.catalog.find_image_file(dataset, display_name)
    if row is None:
        raise NotFoundError(
            "unknown_image",
            f"No image file is stored for {quote_value(display_name)}. Upload it first.",
        )
    return stored_files.read_verified_file(store.blobs, row, stored_files.IMAGE_FILE), row[
        "media_type"
    ]


def read_image_size(store: Store, image_row: DatabaseRow) -> tuple[int, int]:
    """Return the (width, height) of the image file in `image_row`, after EXIF rotation."""

    def read_header() -> tuple[int, int]:
        content = io.BytesIO(
            stored_files.read_verified_file(store.blobs, image_row, stored_files.IMAGE_FILE)
        )
        return image_sizes.read_image_size(content)

    return store.cache.get_or_load(image_row["folder"], read_header)
