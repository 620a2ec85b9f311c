"""The files of a dataset version: its upload, and the columns that were parsed from it.

Releases up to 0.2.0 stored only the upload. Such a version is converted once. A conversion or a
repair writes both files under a new blob prefix and then updates the row, so a crash or a
concurrent request leaves either the old files or the new ones.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from evalsvc.errors import CorruptDataError, EvalsvcError, InputError, UnavailableError, quote_value
from evalsvc.runtime.logs import log, log_event
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding
from evalsvc.server.services.integrity import stored_files
from evalsvc.server.services.integrity.stored_files import COLUMNS, GROUND_TRUTH
from evalsvc.server.services.legacy_readers import read_legacy_ground_truth
from evalsvc.server.services.store import Store
from evalsvc.server.storage.database import DatabaseRow
from evalsvc.server.storage.ground_truth_file import (
    SerializedGroundTruth,
    deserialize_ground_truth,
    serialize_ground_truth,
)
from evalsvc.structures.ground_truth import GroundTruth

NO_LEGACY_READER = 0  # the `reader_revision` of a version that was pushed with its columns


def count_labels(ground_truth: GroundTruth) -> dict[str, int]:
    """Return the counts that a version's row has, by column name."""
    return {
        "images": len(ground_truth.images),
        "classes": len(ground_truth.classes),
        "objects": len(ground_truth.annotations),
    }


def prepare_files(
    upload: memoryview, columns: SerializedGroundTruth
) -> tuple[dict[str, bytes | memoryview], dict[str, Any]]:
    """Return a version's files by name, and the values of its row that describe them."""
    files: dict[str, bytes | memoryview] = {GROUND_TRUTH: upload, COLUMNS: columns.content}
    checksums = stored_files.compute_checksums(files)
    return files, {"checksums": checksums, "labels_hash": columns.labels_hash}


def read_ground_truth(store: Store, version: DatabaseRow) -> GroundTruth:
    """Return the ground truth of the `version` row, and convert the version if it has no columns.

    Raises `CorruptDataError` if the columns are corrupt or missing, and `NotFoundError` if the
    version has been deleted.
    """
    try:
        if version["labels_hash"] is None:
            return _read_and_convert(store, version)
        content = bytes(stored_files.read_verified_file(store.blobs, version, COLUMNS))
    except UnavailableError as error:
        if error.code != "missing_blob":
            raise
        current = store.catalog.get_version(version["name"], version["version"])
        if current["folder"] != version["folder"]:  # a concurrent conversion or repair
            return read_ground_truth(store, current)
        # If the upload is missing too, this process may have the wrong blob store.
        store.blobs.read_blob(version["folder"], GROUND_TRUTH)
        raise stored_files.make_corrupt_blob_error(version, COLUMNS, "missing") from None
    options = GroundTruthOptions.parse(version["options"])
    return deserialize_ground_truth(content, options, _parse_findings(version))


def _read_and_convert(store: Store, version: DatabaseRow) -> GroundTruth:
    upload = stored_files.read_verified_file(store.blobs, version, GROUND_TRUTH)
    ground_truth = _parse_legacy_upload(version, upload)
    try:
        _replace_files(store, version, upload, serialize_ground_truth(ground_truth))
    except Exception:  # such as a full disk, or too little memory for the masks
        log.warning("Could not convert %s.", _describe_version(version), exc_info=True)
    return ground_truth


def convert_versions(store: Store) -> Iterator[str | None]:
    """Convert each version that has no columns, and yield None or the reason why that failed."""
    for version in store.catalog.list_unconverted_versions():
        try:
            upload = stored_files.read_verified_file(store.blobs, version, GROUND_TRUTH)
            columns = serialize_ground_truth(_parse_legacy_upload(version, upload))
            _replace_files(store, version, upload, columns)
        except EvalsvcError as error:
            current = store.catalog.find_version(version["name"], version["version"])
            if current and current["labels_hash"] is None:  # not deleted or converted meanwhile
                yield f"Could not convert {_describe_version(version)}: {error}"
        else:
            yield None


def restore_files(
    store: Store, version: DatabaseRow, upload: memoryview, parsed: SerializedGroundTruth
) -> str | None:
    """Repair or convert the `version` row, given its `upload` and what that is `parsed` as now.

    Returns the hash of the version's labels, or None if it cannot be converted.
    """
    labels_hash: str | None = version["labels_hash"]
    columns = None
    if labels_hash is not None:
        with suppress(CorruptDataError, UnavailableError):
            content = stored_files.read_verified_file(store.blobs, version, COLUMNS)
            columns = SerializedGroundTruth(bytes(content), labels_hash)
            stored_files.read_verified_file(store.blobs, version, GROUND_TRUTH)
            return labels_hash
    if columns is None and labels_hash == parsed.labels_hash:
        columns = parsed
    if columns is None and version["reader_revision"] != NO_LEGACY_READER:
        with suppress(CorruptDataError):
            columns = serialize_ground_truth(_parse_legacy_upload(version, upload))
    if columns is None or labels_hash not in (None, columns.labels_hash):
        return labels_hash  # a version never gets other labels
    _replace_files(store, version, upload, columns)
    return columns.labels_hash


def _parse_legacy_upload(version: DatabaseRow, upload: memoryview) -> GroundTruth:
    content = stored_files.decompress_ground_truth(upload)
    options = GroundTruthOptions.parse(version["options"])
    try:
        ground_truth = read_legacy_ground_truth(content, options, version["reader_revision"])
    except InputError as error:
        raise _make_conversion_error(version, f"is now rejected ({error})") from None
    for name, count in count_labels(ground_truth).items():
        if count != version[name]:
            problem = f"now has {name}={count}, but had {name}={version[name]} when it was pushed"
            raise _make_conversion_error(version, problem)
    return replace(ground_truth, findings=_parse_findings(version))


def _replace_files(
    store: Store, version: DatabaseRow, upload: memoryview, columns: SerializedGroundTruth
) -> None:
    files, values = prepare_files(upload, columns)
    update_row = partial(store.catalog.replace_version_blobs, version)
    if store.save_blobs_and_row("datasets", files, values, update_row):
        store.delete_orphans([version["folder"]])
        event = "version_repaired" if version["labels_hash"] else "version_converted"
        log_event(event, dataset=version["name"], version=version["version"])


def _parse_findings(version: DatabaseRow) -> tuple[Finding, ...]:
    return tuple(Finding(**each) for each in version["findings"])


def _describe_version(version: DatabaseRow) -> str:
    return f"version {version['version']} of the dataset {quote_value(version['name'])}"


def _make_conversion_error(version: DatabaseRow, problem: str) -> CorruptDataError:
    return CorruptDataError(
        "conversion_failed",
        f"The upload of {_describe_version(version)} {problem}, so it was not converted. This is "
        "a defect in evalsvc: please report it. Push the file again to store it as a new version.",
    )
