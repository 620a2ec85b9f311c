"""Read the sidecar files of a dataset: data.yaml and class name files."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from evalsvc.errors import InputError, format_examples
from evalsvc.io.data_yaml import parse_data_yaml
from evalsvc.io.image_paths import get_path_tail
from evalsvc.io.source import Member, Source
from evalsvc.schemas.option_types import parse_class_names
from evalsvc.structures.categorical import Categorical
from evalsvc.structures.key_index import casefold_name
from evalsvc.structures.raw import RawRecords
from evalsvc.structures.tables import ClassTable

_NamesByFile = dict[str, list[str]]

_NAMES_FILE_PATTERN = re.compile(
    r".*\.names|(classes|labels|names|_darknet)\.(txt|labels)", re.IGNORECASE
)
_NAMES_KEY_PATTERN = re.compile(r"^names *:", re.MULTILINE)


def read_data_yaml(source: Source) -> Mapping[str, Any] | None:
    """Parse the Ultralytics data.yaml in `source`, if any. Numbers are returned as strings."""
    for member in _find_data_yaml_files(source):
        return parse_data_yaml(member.read_text(), source.format_location(member.name))
    return None


def find_names_files(source: Source, label_files: Sequence[Member]) -> list[Member]:
    """Return the YAML files and then the names files that list classes, except `label_files`."""
    labels = {member.name for member in label_files}
    names_files = filter(is_names_file, source.members)
    return [*_find_data_yaml_files(source), *(m for m in names_files if m.name not in labels)]


def read_class_table(source: Source, label_files: Sequence[Member]) -> ClassTable | None:
    """Read the class names that apply to all of `source`, or return None if it lists none.

    Raises `InputError` if a file is invalid or contradicts another.
    """
    names_by_file = _read_names_files(source, label_files)
    if not names_by_file:
        return None
    names = _merge_class_names(source, names_by_file)
    return ClassTable(list(range(len(names))), list(names))


def attach_class_names[Raw: RawRecords](
    raw: Raw, source: Source, label_files: Sequence[Member]
) -> Raw:
    """Name the class indices of `raw` from the names files in `source`, unless it has names.

    Each label file takes the names in its own and its parent directories. Raises `InputError` if
    those contradict each other.
    """
    if raw.classes is not None or str in map(type, raw.label.values):
        return raw
    names_by_file = _read_names_files(source, label_files)
    if raw.images is None or _are_consistent(names_by_file.values()):
        return replace(raw, classes=read_class_table(source, label_files))

    paths = raw.images.get_names(raw.image.values)
    directories = Categorical.from_values([posixpath.dirname(path or "") for path in paths])
    selections = [_select_parent_files(names_by_file, str(each)) for each in directories.values]
    if len(set().union(*selections)) < len(names_by_file):  # the other may apply to any labels
        selections = [names_by_file]
    name_lists = [_merge_class_names(source, selection) for selection in selections]
    directory_index = directories.codes[raw.image.codes]
    class_index = np.array(raw.label.values, np.float64)[raw.label.codes]
    counts = np.array(list(map(len, name_lists)))
    is_unnamed = (class_index < 0) | (class_index >= counts[directory_index])
    raw.raise_if_any(is_unnamed, "unlisted_category", "label", "is not among its class names")

    # An index has different meanings in this input, so the names become the ids.
    names = Categorical.from_values(list(chain.from_iterable(name_lists)))
    offsets = np.cumsum(counts) - counts
    label = names.take(offsets[directory_index] + class_index.astype(np.int64))
    classes = ClassTable(list(names.values), list(map(str, names.values)))
    return replace(raw, label=label, classes=classes)


def _find_data_yaml_files(source: Source) -> list[Member]:
    yaml_files = source.find_by_suffix("yaml", "yml")
    return [member for member in yaml_files if _NAMES_KEY_PATTERN.search(member.read_text())]


def _read_names_files(source: Source, label_files: Sequence[Member]) -> _NamesByFile:
    names_by_file = {}
    for member in find_names_files(source, label_files):
        try:
            names_by_file[member.name] = parse_class_names(member.read_text())
        except ValueError as error:
            detail = f"{source.format_location(member.name)}: {error}."
            raise InputError("invalid_class_names", detail) from None
    return names_by_file


def _select_parent_files(names_by_file: _NamesByFile, directory: str) -> _NamesByFile:
    """Return the entries in `directory` and its parents, or all entries if there is none."""
    parent_files = {
        file: names
        for file, names in names_by_file.items()
        if PurePosixPath(directory).is_relative_to(posixpath.dirname(file))
    }
    return parent_files or names_by_file


def _are_consistent(name_lists: Iterable[list[str]]) -> bool:
    """Return whether no index has two names. LabelImg lists only the classes used so far."""
    rows = zip_longest(*name_lists)
    return all(len(set(map(casefold_name, filter(None, row)))) <= 1 for row in rows)


def _merge_class_names(source: Source, names_by_file: _NamesByFile) -> list[str]:
    if not _are_consistent(names_by_file.values()):
        raise InputError(
            "several_files",
            f"{source.role} has files that give one class index different names: "
            f"{format_examples(names_by_file)}. Keep only the one that the labels were written "
            "with.",
        )
    return max(names_by_file.values(), key=len)


def is_names_file(member: Member) -> bool:
    """Return whether `member` is named like a class list, such as classes.txt or obj.names."""
    return _NAMES_FILE_PATTERN.fullmatch(get_path_tail(member.name)) is not None
