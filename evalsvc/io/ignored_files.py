"""Filter out logs, notes and previews in a dataset, which must not affect the result."""

import re
from collections.abc import Iterator

from evalsvc.io.image_paths import IMAGE_DIRECTORIES, IMAGE_SUFFIXES, get_path_tail, get_stem
from evalsvc.io.label_detection import is_label_file
from evalsvc.io.sidecars import is_names_file
from evalsvc.io.source import Member, Source

_NOTE_FILE_PATTERN = re.compile(
    r"(.*[_. -])?(logs?|notes?|results?|out|output|stdout|stderr|info|stats|summary|todo|version"
    r"|changelog|metadata)([_. -].*)?\.(txt|xml)",
    re.IGNORECASE,
)
_PREVIEW_DIRECTORY_PATTERN = re.compile(
    r".*(visuali[sz]ations?|previews?|thumbnails?)|vis|viz|thumbs|plots|masks"
    r"|Segmentation(Class|Object).*",
    re.IGNORECASE,
)
_BACKGROUND_DIRECTORY_PATTERN = re.compile(
    r"(^|/)(backgrounds?|negatives?|empty)(/|$)", re.IGNORECASE
)


def remove_ignored_files(source: Source) -> Source:
    """Return `source` without members that are logs, notes or preview images."""
    return source.skip_members((*_find_documentation_files(source), *_find_previews(source)))


def _find_documentation_files(source: Source) -> Iterator[Member]:
    """Yield notes. In a label directory, only the name distinguishes one from an invalid file."""
    groups: dict[tuple[str, str], list[Member]] = {}
    for member in source.find_by_suffix("txt", "xml"):
        groups.setdefault((member.directory, member.suffix), []).append(member)
    label_groups = {key for key, members in groups.items() if any(map(is_label_file, members))}
    if not label_groups:
        return
    for key, members in groups.items():
        for member in members:
            is_candidate = key not in label_groups or _NOTE_FILE_PATTERN.fullmatch(
                get_path_tail(member.name)
            )
            if is_candidate and not is_names_file(member) and _is_documentation_file(member):
                yield member


def _is_documentation_file(member: Member) -> bool:
    """An empty or header-only file is not a note: it represents an image without boxes."""
    text = member.read_text().strip()
    if not text:
        return get_stem(member.name).lower() in ("log", "notes")
    return not text.lower().startswith(("class", "#")) and not is_label_file(member)


def _find_previews(source: Source) -> Iterator[Member]:
    images = source.find_by_suffix(*IMAGE_SUFFIXES)
    if not images:
        return
    labels = source.find_by_suffix("txt", "xml")
    label_directories = {member.directory for member in labels}
    label_path_parts = {part for directory in label_directories for part in directory.split("/")}
    directories = {image.directory for image in images}
    preview_directories = {
        directory
        for directory in directories
        if any(
            map(_PREVIEW_DIRECTORY_PATTERN.fullmatch, set(directory.split("/")) - label_path_parts)
        )
    }
    standard_directories = {
        directory
        for directory in directories - preview_directories
        if IMAGE_DIRECTORIES & set(directory.lower().split("/"))
    }

    # If a standard image directory exists, an image outside it needs its own label file.
    labelled_stems = {get_stem(member.name) for member in labels}
    labelled_stems -= {
        get_stem(image.name) for image in images if image.directory in standard_directories
    }
    expected_directories = standard_directories | set(
        filter(_BACKGROUND_DIRECTORY_PATTERN.search, directories)
    )
    image_stems = {
        get_stem(image.name) for image in images if image.directory not in preview_directories
    }
    for image in images:
        is_labelled = get_stem(image.name) in labelled_stems
        if image.directory in preview_directories:
            # "masks" may be a class (face masks), not segmentation masks of other images.
            is_original = is_labelled and get_stem(image.name) not in image_stems
            if not (is_original and get_path_tail(image.directory).lower() == "masks"):
                yield image
        elif (
            standard_directories and image.directory not in expected_directories and not is_labelled
        ):
            yield image
