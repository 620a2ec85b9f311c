"""The files in the blob store. Each read verifies the file against its database row."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

from isal.isal_zlib import crc32
from PIL import Image

from evalsvc.errors import CorruptDataError, quote_value
from evalsvc.io.archives import (
    compute_decompression_limit,
    decompress_content,
    translate_archive_errors,
)
from evalsvc.io.source import Content
from evalsvc.schemas.report import Report
from evalsvc.server.storage.blobs import BlobStore
from evalsvc.server.storage.database import DatabaseRow

GROUND_TRUTH = "ground_truth"
COLUMNS = "ground_truth.npz"
REPORT = "report.json"
PREDICTIONS = "predictions.npz"
IMAGE_FILE = "photo"
UPLOAD = "predictions"

# The formats that browsers display. SVG is excluded because it can contain scripts.
IMAGE_MEDIA_TYPES = {
    "JPEG": "image/jpeg",
    "PNG": "image/png",
    "WEBP": "image/webp",
    "GIF": "image/gif",
    "BMP": "image/bmp",
}
_ZIP_MEMBER_COUNT = slice(-12, -10)


def compute_checksums(files: Mapping[str, bytes | memoryview]) -> dict[str, int]:
    """Return the CRC-32 of each of `files`, by name."""
    return {name: crc32(content) for name, content in files.items()}


def compute_version_id(
    decompressed: Content, options: Mapping[str, Any], revision: int | str | None = None
) -> str:
    """Hash a decompressed ground truth file and its parsing `options` into a version id.

    `revision` distinguishes the versions that were parsed differently from one file. It is the
    hash of the labels, or in 0.2.0 the readers' revision.
    """
    options_text = json.dumps(options, sort_keys=True)
    if revision is not None:
        options_text += f" as revision {revision}"
    digest = hashlib.sha256(options_text.encode())
    digest.update(decompressed)
    return digest.hexdigest()[:16]


def decompress_ground_truth(content: Content) -> Content:
    """Return `content` decompressed. Raises `InputError` if its compression is invalid."""
    with translate_archive_errors("ground_truth"):
        return decompress_content(
            content, compute_decompression_limit(len(content)), "ground_truth"
        )


def read_verified_file(blobs: BlobStore, owner: DatabaseRow, name: str) -> memoryview:
    """Return the file `name` of the version, run, image file or job row `owner`.

    Raises `CorruptDataError` if it fails verification.
    """
    content = blobs.read_blob(owner["folder"], name)
    if expected := owner.get("checksums"):
        is_intact = crc32(content) == expected[name]
    else:
        is_intact = _is_intact_without_checksum(owner, name, content)
    if not is_intact:
        raise make_corrupt_blob_error(owner, name, "corrupt")
    return content


def _is_intact_without_checksum(owner: DatabaseRow, name: str, content: memoryview) -> bool:
    """Verify a file that an earlier release stored without a checksum, by its structure or row."""
    try:
        if name == GROUND_TRUTH:
            decompressed = decompress_ground_truth(content)
            return any(
                compute_version_id(decompressed, owner["options"], revision) == owner["version"]
                for revision in (None, owner.get("reader_revision"))
            )
        if name == PREDICTIONS:
            archive = zipfile.ZipFile(io.BytesIO(content))
            member_count = int.from_bytes(content[_ZIP_MEMBER_COUNT], "little")
            return archive.testzip() is None and len(archive.namelist()) == member_count
        if name == REPORT:
            return bool(Report.model_validate_json(bytes(content)).summary == owner["summary"])
        if name == UPLOAD and owner["fingerprint"]:
            return bool(owner["fingerprint"].startswith(f"{len(content)}-{crc32(content):x}-"))
        if name == IMAGE_FILE:
            Image.open(io.BytesIO(content), formats=list(IMAGE_MEDIA_TYPES)).verify()
    except MemoryError:
        raise
    except Exception:  # parsers raise many exception types on corrupt input
        return False
    return True


def format_recovery_hint(owner: DatabaseRow, name: str) -> str:
    """Return a message that says what the file `name` of `owner` is and how to restore it."""
    if name in (GROUND_TRUTH, COLUMNS):
        return (
            f"It is version {owner['version']} of the dataset {quote_value(owner['name'])}. "
            "Push the same file again, with the same options"
        )
    if name == IMAGE_FILE:
        title = quote_value(owner["title"])
        dataset = quote_value(owner["dataset"])
        return f"It is the image file {title} of the dataset {dataset}. Push it again"
    if name == UPLOAD:
        return f"It is the upload of job {owner['id']}. Submit it again"
    return f"It belongs to run {owner['id']}. Delete the run and submit it again"


def make_corrupt_blob_error(owner: DatabaseRow, name: str, state: str) -> CorruptDataError:
    """Return the error for the file `name` of `owner`, whose `state` is corrupt or missing."""
    return CorruptDataError(
        "damaged_blob",
        f"The stored file {owner['folder']}/{name} is {state}. "
        f"{format_recovery_hint(owner, name)}, or restore the file from a backup.",
    )
