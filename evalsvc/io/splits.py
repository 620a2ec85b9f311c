"""Detect splits from directories, image lists, file names and data.yaml, and select one.

A dataset file is an annotation file that covers many images, such as COCO JSON or a CSV table.
"""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from evalsvc.io.data_yaml import get_split_entries
from evalsvc.io.image_paths import IMAGE_SUFFIXES, get_directory_parts, get_path_tail, get_stem
from evalsvc.io.label_detection import is_label_file
from evalsvc.io.path_index import find_indices_by_path
from evalsvc.io.sidecars import read_data_yaml
from evalsvc.io.source import Member, Source
from evalsvc.io.split_names import (
    ALL_SPLITS,
    SPLIT_NAME,
    canonicalize_split,
    extract_split_name,
    make_several_splits_error,
    make_unknown_split_error,
    resolve_split_name,
)
from evalsvc.structures.key_index import UNKNOWN
from evalsvc.structures.raw import Role
from evalsvc.structures.tables import IdTable

MemberNames = set[str]  # the names of members
# Whether a JSON or CSV member may contain boxes. The caller supplies it, as it needs the formats.
BoxPredicate = Callable[[Member, Role], bool]

_VOC_LIST = re.compile(r"(.*/)?ImageSets/(?:Main/)?([^/]+)\.txt", re.IGNORECASE)
_OTHER_LIST = re.compile(
    rf"(.*/)?((?:[^/]*[_-])?{SPLIT_NAME.pattern})(?:[_-]?(?:set|list|files|ids))?\.txt",
    re.IGNORECASE,
)
_VOC_CLASS_LIST = re.compile(r"\s*\S+ +(-1|0|1)\s")  # such as cat_val.txt


def select_split_files(
    source: Source,
    annotation_files: Sequence[Member],
    requested: str | None,
    may_contain_boxes: BoxPredicate,
) -> Source:
    """Return `source` with only the files of the `requested` split.

    Args:
        source: The ground truth input.
        annotation_files: The members that contain boxes.
        requested: A split name, "all" or None.
        may_contain_boxes: Tests whether a JSON or CSV member may contain boxes.

    Raises:
        InputError: The dataset has several splits, and `requested` is None or unknown.
    """
    layout = _DatasetLayout(
        _remove_unlabelled_splits(source, annotation_files), annotation_files, may_contain_boxes
    )
    declared = (
        layout.filter_annotated_splits(layout.find_list_splits()) | layout.find_data_yaml_splits()
    )
    directory_splits = (
        layout.filter_annotated_splits(layout.find_directory_splits())
        or layout.find_directory_token_splits()
    )
    splits = layout.find_file_name_splits() | directory_splits | declared
    choices = layout.list_distinct_splits(splits)
    has_partial_split = any(not layout.annotation_files <= files for files in declared.values())
    requires_split = len(choices) > 1 or has_partial_split

    if requested is None:
        if requires_split:
            raise make_several_splits_error(choices)
        return layout.select_files(None)
    if named_split := layout.filter_annotated_splits(
        {requested: layout.find_files_by_name(requested)}
    ):
        splits = named_split | splits
    if name := resolve_split_name(requested, splits):
        return replace(layout.select_files(splits[name]), split=name)
    if requires_split and requested != ALL_SPLITS:
        raise make_unknown_split_error(requested, choices)
    return layout.select_files(None)  # an attribute may still define the requested split


def _remove_unlabelled_splits(source: Source, annotation_files: Sequence[Member]) -> Source:
    """Remove splits with images but no labels (often test), which are not background images."""

    def find_canonical_splits(directory: str) -> set[str]:
        return set(filter(None, map(canonicalize_split, directory.split("/"))))

    label_splits = [
        find_canonical_splits(directory)
        for directory in {member.directory for member in annotation_files}
    ]
    labelled = set().union(*label_splits)
    images = source.find_by_suffix(*IMAGE_SUFFIXES)
    image_splits = {
        directory: find_canonical_splits(directory)
        for directory in {image.directory for image in images}
    }
    if not all(label_splits) or not any(kinds & labelled for kinds in image_splits.values()):
        return source
    unlabelled = {
        directory for directory, kinds in image_splits.items() if kinds and not kinds & labelled
    }
    return source.skip_members(image for image in images if image.directory in unlabelled)


def add_empty_voc_files(source: Source) -> Source:
    """Add an empty VOC annotation for each listed image that has no XML file.

    CVAT and Datumaro, detected by their labelmap.txt, write no XML for images without boxes.
    """
    xml_files = source.find_by_suffix("xml")
    texts = source.find_by_suffix("txt")
    if not xml_files or not any(get_path_tail(each.name) == "labelmap.txt" for each in texts):
        return source
    missing = {}
    present = {member.name for member in xml_files}
    for member in texts:
        match = _VOC_LIST.fullmatch(member.name)
        if match and not _VOC_CLASS_LIST.match(member.read_text()):
            for image_id in filter(None, map(str.strip, member.read_text().splitlines())):
                name = f"{match[1] or ''}Annotations/{image_id}.xml"
                missing[name] = Member(name, partial(io.BytesIO, b"<annotation/>"))
    if present.isdisjoint(missing):  # the XML files are in another directory
        return source
    added = [member for name, member in missing.items() if name not in present]
    return replace(source, members=(*source.members, *added))


class _DatasetLayout:
    """Each `find_*_splits` method maps split names to their annotation and image files."""

    def __init__(
        self, source: Source, annotation_files: Sequence[Member], may_contain_boxes: BoxPredicate
    ) -> None:
        self._may_contain_boxes = may_contain_boxes
        self._source = source
        self._lists = {
            member.name: member for member in source.find_by_suffix("txt") if _is_image_list(member)
        }
        self._annotation_members = [
            member for member in annotation_files if member.name not in self._lists
        ]
        self.annotation_files = {member.name for member in self._annotation_members}
        self._image_files = {member.name for member in source.find_by_suffix(*IMAGE_SUFFIXES)}
        self._has_dataset_files = bool(self._annotation_members) and not _is_per_image_format(
            self._annotation_members
        )
        self._files_by_directory: dict[str, MemberNames] = {}
        for name in self.annotation_files | self._image_files:
            self._files_by_directory.setdefault(name.rpartition("/")[0], set()).add(name)

    def filter_annotated_splits(self, splits: dict[str, MemberNames]) -> dict[str, MemberNames]:
        """Return the `splits` that have at least one annotation file."""
        return {name: files for name, files in splits.items() if files & self.annotation_files}

    def list_distinct_splits(self, splits: dict[str, MemberNames]) -> list[str]:
        """Return one name per distinct split: Roboflow's "valid" is "val" in its data.yaml."""
        name_by_files: dict[frozenset[str], str] = {}
        for name, files in splits.items():
            name_by_files.setdefault(frozenset(files & self.annotation_files), name)
        return list(name_by_files.values())

    def select_files(self, files: MemberNames | None) -> Source:
        """Return the source without image lists, restricted to `files` unless that is None."""
        members = [member for member in self._source.members if member.name not in self._lists]
        source = replace(
            self._source, members=tuple(members), image_lists=self._build_image_lists()
        )
        if files is None:
            return source
        unassigned_images: MemberNames = set()
        if not files & self._image_files:  # the images are not grouped by split
            source = replace(source, has_shared_images=self._has_excluded_dataset_file(files))
            files = files | self._find_candidate_images(files)
            if not self._has_dataset_files:
                labels = sorted(self.annotation_files)
                labelled_images = _find_matching_files(labels, self._image_files)
                unassigned_images = self._image_files - labelled_images - files
        skipped = tuple(member for member in members if member.name in unassigned_images)
        selected_directories = _find_split_directories(files)
        others = (self.annotation_files | self._image_files) - files
        members = [
            member
            for member in members
            if member.name in files
            or (
                member.name not in others
                and _find_split_directories([member.name]) <= selected_directories
            )
        ]
        return replace(
            source, members=tuple(members), skipped=skipped, excluded_files=sorted(others)
        )

    def _has_excluded_dataset_file(self, files: MemberNames) -> bool:
        others = (member for member in self._annotation_members if member.name not in files)
        role = self._source.role
        return self._has_dataset_files and any(
            self._may_contain_boxes(member, role) for member in others
        )

    def _find_candidate_images(self, labels: MemberNames) -> MemberNames:
        """Return the images for `labels`. A dataset file may use any outside other splits."""
        if not self._has_dataset_files:
            return _find_matching_files(sorted(labels), self._image_files)
        other_directories = _find_split_directories(
            self.annotation_files
        ) - _find_split_directories(labels)
        return self._image_files.difference(*map(self._list_files_under, other_directories))

    def _build_image_lists(self) -> dict[str, list[str]]:
        if not self._has_dataset_files:
            return {}
        lists = {}
        # A file named after one split may use images from several directories, as in LVIS val.
        has_directory_splits = not self.find_file_name_splits() and not _find_split_directories(
            self.annotation_files
        )
        if has_directory_splits:
            lists = {
                name: sorted(files & self._image_files)
                for name, files in self.find_directory_splits().items()
            }
        lists |= self._read_named_lists()
        for name, entries in self._read_data_yaml_entries().items():
            split_defining = [
                entry for entry in entries if has_directory_splits or _is_list_entry(entry)
            ]
            if paths := [
                path for entry in split_defining for path in self._resolve_entry_images(entry)
            ]:
                lists[name] = paths
        return lists

    def find_files_by_name(self, name: str) -> MemberNames:
        """Return the files under a directory `name`, and dataset files with that stem."""
        dataset_files = {
            each for each in self.annotation_files if get_path_tail(each).startswith(f"{name}.")
        }
        return self._list_files_under(name) | dataset_files

    def find_directory_splits(self) -> dict[str, MemberNames]:
        """Find splits in directories with standard split names, such as labels/val."""
        if names := _find_split_directories(self.annotation_files):
            splits = {name: self._list_files_under(name) for name in sorted(names)}
            # A directory that contains all annotation files is not a split.
            return {
                name: files for name, files in splits.items() if not self.annotation_files <= files
            }
        names = _find_split_directories(self._image_files)
        return {name: self._add_label_files(self._list_files_under(name)) for name in sorted(names)}

    def find_directory_token_splits(self) -> dict[str, MemberNames]:
        """Find splits such as train_labels and val_labels. A single such name is ambiguous."""
        paths = [
            set(directory.split("/"))
            for directory in {each.directory for each in self._annotation_members}
        ]
        common_parts = set.intersection(*paths) if paths else set()
        splits: dict[str, MemberNames] = {}
        for directory, files in self._files_by_directory.items():
            tokens = (
                extract_split_name(part)
                for part in directory.split("/")
                if part not in common_parts
            )
            if name := next(filter(None, tokens), None):
                splits.setdefault(name, set()).update(files)
        splits = self.filter_annotated_splits(splits)
        return splits if len(set(map(canonicalize_split, splits))) > 1 else {}

    def find_file_name_splits(self) -> dict[str, MemberNames]:
        """Find splits such as instances_val2017.json. Per-image file names are not used."""
        if not self._has_dataset_files:
            return {}
        splits: dict[str, MemberNames] = {}
        for file_name in sorted(self.annotation_files):
            if name := extract_split_name(get_path_tail(file_name)):
                splits.setdefault(name, set()).add(file_name)
        for name, files in splits.items():
            if directory := resolve_split_name(name, _find_split_directories(self._image_files)):
                files.update(self._list_files_under(directory) & self._image_files)
        return splits

    def find_list_splits(self) -> dict[str, MemberNames]:
        """Find splits defined by image lists, such as val.txt."""
        return {
            name: self._find_listed_files(paths) for name, paths in self._read_named_lists().items()
        }

    def _read_named_lists(self) -> dict[str, list[str]]:
        lists: dict[str, list[str]] = {}
        for path, member in self._lists.items():
            match = _VOC_LIST.fullmatch(path) or _OTHER_LIST.fullmatch(path)
            if match and not _VOC_CLASS_LIST.match(member.read_text()):
                lists.setdefault(match[2], []).extend(_read_paths(member, match[1] or ""))
        return lists

    def find_data_yaml_splits(self) -> dict[str, MemberNames]:
        """Find splits defined in data.yaml."""
        splits = {
            name: {file for entry in entries for file in self._resolve_entry_files(entry)}
            for name, entries in self._read_data_yaml_entries().items()
        }
        return self.filter_annotated_splits(splits)

    def _read_data_yaml_entries(self) -> dict[str, list[str]]:
        return get_split_entries(read_data_yaml(self._source) or {})

    def _resolve_entry_files(self, entry: str) -> MemberNames:
        if _is_list_entry(entry):
            return self._find_listed_files(self._read_entry_list(entry))
        return self._resolve_entry_directory(entry)

    def _resolve_entry_images(self, entry: str) -> list[str]:
        if _is_list_entry(entry):
            return self._read_entry_list(entry)
        return sorted(self._resolve_entry_directory(entry) & self._image_files)

    def _read_entry_list(self, entry: str) -> list[str]:
        texts = self._source.find_by_suffix("txt")
        row = find_indices_by_path([entry], _make_file_table([member.name for member in texts]))[0]
        if row == UNKNOWN:
            return []
        self._lists[texts[row].name] = texts[row]
        self.annotation_files.discard(texts[row].name)
        return _read_paths(texts[row], base="")

    def _resolve_entry_directory(self, entry: str) -> MemberNames:
        """Match the longest suffix of `entry`, which may be a path on another machine."""
        directories = get_directory_parts(f"{entry}/")
        for start in range(len(directories)):
            end = "/".join(("", *directories[start:], ""))
            files = {
                file
                for directory, directory_files in self._files_by_directory.items()
                if end in "/".join(("", *get_directory_parts(f"{directory}/"), ""))
                for file in directory_files
            }
            if files:
                return files if files & self.annotation_files else self._add_label_files(files)
        return set()

    def _list_files_under(self, name: str) -> MemberNames:
        directories = (
            directory for directory in self._files_by_directory if name in directory.split("/")
        )
        return {file for directory in directories for file in self._files_by_directory[directory]}

    def _add_label_files(self, images: MemberNames) -> MemberNames:
        return images | _find_matching_files(sorted(images), self.annotation_files)

    def _find_listed_files(self, paths: list[str]) -> MemberNames:
        return _find_matching_files(paths, self.annotation_files) | _find_matching_files(
            paths, self._image_files
        )


def _is_list_entry(entry: str) -> bool:
    """Return whether a data.yaml `entry` is an image list file, not a directory."""
    return entry.lower().endswith(".txt")


def _read_paths(member: Member, base: str) -> list[str]:
    return [base + line.strip() for line in member.read_text().splitlines() if line.strip()]


def _is_image_list(member: Member) -> bool:
    if "imagesets/" in member.name.lower():
        return True
    if not _OTHER_LIST.fullmatch(member.name):
        return False
    # test1.txt may instead be the label file of test1.jpg.
    first_line = member.read_text().strip().partition("\n")[0].strip()
    is_image_name = len(first_line.split()) == 1 or get_stem(first_line) != get_path_tail(
        first_line
    )
    return is_image_name and not is_label_file(member)


def _is_per_image_format(annotation_files: Sequence[Member]) -> bool:
    first = annotation_files[0]
    if first.suffix == "xml":
        return "<annotations" not in first.read_text()  # CVAT's root
    if first.suffix == "json" and len(annotation_files) > 1:
        return b'"imagePath"' in first.read()  # LabelMe
    return first.suffix == "txt"


def _find_split_directories(files: Iterable[str]) -> set[str]:
    parents = {file.rpartition("/")[0] for file in files}
    return {
        directory
        for parent in parents
        for directory in parent.split("/")
        if canonicalize_split(directory)
    }


def _make_file_table(files: Sequence[str]) -> IdTable:
    return IdTable(list(range(len(files))), list(files))


def _find_matching_files(paths: Sequence[str], files: MemberNames) -> MemberNames:
    """Return the `files` that belong to the same images as `paths`."""
    names = sorted(files)
    rows = find_indices_by_path(
        _strip_json_suffixes(paths), _make_file_table(_strip_json_suffixes(names))
    )
    return {names[row] for row in rows.tolist() if row != UNKNOWN}


def _strip_json_suffixes(paths: Sequence[str]) -> list[str]:
    """Strip ".json" from `paths`, so that LabelMe's a.json matches a.jpg."""
    return [path.removesuffix(".json") for path in paths]
