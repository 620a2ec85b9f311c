"""Parse and normalize the paths of image and label files."""

import re
from collections import Counter
from functools import lru_cache

from evalsvc.errors import InputError, quote_value
from evalsvc.structures.categorical import Key

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "png", "bmp", "webp", "tif", "tiff", "gif"),
    *("avif", "dng", "heic", "heif", "jfif", "jp2", "jpe", "mpo", "pfm", "pgm", "ppm"),
)
IMAGE_DIRECTORIES = frozenset({"images", "jpegimages"})
# These directory names indicate a file type and do not identify an image.
_GENERIC_DIRECTORIES = IMAGE_DIRECTORIES | {"labels", "annotations", "", ".", ".."}
_KNOWN_SUFFIXES = re.compile(rf"(\.({'|'.join(IMAGE_SUFFIXES)}|txt|xml)){{1,3}}$", re.IGNORECASE)
_OTHER_SUFFIX = re.compile(r"\.[a-z]\w{1,4}$", re.IGNORECASE)
_ROBOFLOW_SUFFIX = re.compile(
    r"(_[a-z]{3,4}[-._]rf[-._][0-9a-f]+)*(_[a-z]{3,4})?\.rf\.\w+$", re.IGNORECASE
)


def get_path_tail(path: object, parts: int = 1) -> str:
    """Return the last `parts` components of `path`, joined by forward slashes."""
    return "/".join(str(path).replace("\\", "/").rsplit("/", parts)[-parts:])


def get_stem(path: object, parts: int = 1) -> str:
    """Return the last `parts` components without image or label suffixes; "frame.0012" is kept."""
    return _KNOWN_SUFFIXES.sub("", get_path_tail(path, parts))


def strip_label_suffix(path: Key | None) -> Key | None:
    """Remove a .txt or .xml suffix from `path` if it is a string."""
    return path.removesuffix(".txt").removesuffix(".xml") if isinstance(path, str) else path


def strip_known_suffixes(path: object) -> str:
    """Return all of `path`, with forward slashes and without image or label suffixes."""
    return _KNOWN_SUFFIXES.sub("", str(path).replace("\\", "/"))


def restore_original_path(path: str) -> str:
    """Return a key for `path` that has no suffix, and that Roboflow's renaming does not change.

    Roboflow renames "a (1).png" to "a-1-_png.rf.<hash>.jpg".
    """
    directory, separator, name = path.replace("\\", "/").rpartition("/")
    stem = _ROBOFLOW_SUFFIX.sub("", get_stem(name))
    if stem == name:
        stem = _OTHER_SUFFIX.sub("", name)
    return directory + separator + re.sub(r"\W+", "-", stem)


def get_directory_parts(path: object) -> tuple[str, ...]:
    """Return the lowercase non-generic directories: ("cam0",) for cam0/images/1.jpg."""
    return _parse_directory_parts(str(path).replace("\\", "/").rpartition("/")[0])


@lru_cache(maxsize=1024)
def _parse_directory_parts(parent: str) -> tuple[str, ...]:
    return tuple(name for name in parent.lower().split("/") if name not in _GENERIC_DIRECTORIES)


def make_file_ids(paths: list[str]) -> list[Key]:
    """Derive unique image ids from `paths`: stems, or longer forms if the stems collide.

    Raises `InputError` if a path is duplicated.
    """
    stems: list[Key] = [get_stem(path) for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    if duplicates := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(
            "duplicate_files",
            f"The image path {quote_value(duplicates[0])} is duplicated. Remove or rename the "
            "duplicate.",
        )
    full_stems: list[Key] = [get_stem(path, parts=path.count("/") + 1) for path in paths]
    return full_stems if len(set(full_stems)) == len(paths) else list(paths)
