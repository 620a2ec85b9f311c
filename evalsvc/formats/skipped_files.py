"""Account for each file of an archive or a directory: it is used, or counted in a finding."""

import re

from evalsvc.errors import format_count, format_examples
from evalsvc.formats.tabular import open_images
from evalsvc.formats.tabular.csv_layout import is_size_table
from evalsvc.io.image_paths import IMAGE_SUFFIXES, get_path_tail
from evalsvc.io.path_index import find_indices_by_path
from evalsvc.io.sidecars import is_names_file
from evalsvc.io.source import Member, Source
from evalsvc.schemas.report import Finding
from evalsvc.structures.key_index import UNKNOWN
from evalsvc.structures.raw import RawRecords

# Documentation, configuration and caches, which cannot contain annotations.
_METADATA_FILE_PATTERN = re.compile(
    r"(readme|licen[cs]e).*|notes\.json|thumbs\.db|.*\.(cache|data|ini|md|npy|ya?ml)", re.IGNORECASE
)


def report_skipped_files(raw: RawRecords, source: Source) -> list[Finding]:
    """Return a finding if `source` has files other than images that `raw` was not read from."""
    names = [
        member.name
        for member in (*source.members, *source.skipped)
        if member.name not in raw.read_files
        and member.name != source.name
        and not _is_auxiliary_file(member)
        and not (raw.format == "voc" and member.name.endswith("labelmap.txt"))
    ]
    if not names:
        return []
    used_files = [source.name] if source.content else sorted(raw.read_files)
    message = (
        f"Skipped {format_count(len(names), 'file')} in {source.role} ({format_examples(names)}) "
        f"that the format {raw.format} does not use. The boxes are from "
        f"{format_examples(used_files, 2)}."
    )
    return [Finding(code="files_skipped", message=message)]


def report_skipped_images(raw: RawRecords, source: Source) -> list[Finding]:
    """Return a finding if `source` has image files that are not in the image table of `raw`."""
    members = (*source.members, *source.skipped)
    paths = [member.name for member in members if member.suffix in IMAGE_SUFFIXES]
    if not paths or raw.images is None or source.has_shared_images:
        return []
    rows = find_indices_by_path(paths, raw.images).tolist()
    names = [path for path, row in zip(paths, rows, strict=True) if row == UNKNOWN]
    if not names:
        return []
    message = (
        f"Skipped {format_count(len(names), 'image file')} in ground_truth "
        f"({format_examples(names)}) without labels. To evaluate an image that has no objects, "
        "list it in the annotation file or give it an empty label file."
    )
    return [Finding(code="images_skipped", message=message)]


def _is_auxiliary_file(member: Member) -> bool:
    return (
        member.suffix in IMAGE_SUFFIXES
        or _METADATA_FILE_PATTERN.fullmatch(get_path_tail(member.name)) is not None
        or is_names_file(member)
        or is_size_table(member)
        or open_images.is_sidecar(member)
    )
