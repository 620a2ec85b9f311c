"""List the local files that a directory or a data.yaml refers to.

Only paths from a local caller reach this module; uploaded content never does.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from evalsvc.errors import InputError, format_examples
from evalsvc.io.data_yaml import get_split_entries, parse_data_yaml
from evalsvc.runtime.encoding import decode_text


def list_local_files(path: Path) -> dict[str, Path] | None:
    """Map archive-style names to the files of `path`; None unless it is a directory or YAML.

    Raises `InputError` if the YAML is invalid or refers to no existing file.
    """
    if path.is_dir():
        return {_make_member_name(file, path): file for file in _walk_files(path)}
    if path.suffix.lower() in (".yaml", ".yml"):
        return _list_dataset_files(path.absolute())
    return None


def _make_member_name(file: Path, root: Path) -> str:
    return decode_text(os.fsencode(file.relative_to(root).as_posix()))


def _walk_files(directory: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(directory, followlinks=True):
        for name in names:
            yield Path(parent, name)


def _list_dataset_files(data_yaml: Path) -> dict[str, Path]:
    """List only the files that `data_yaml` refers to, as its directory often has many others."""
    document = parse_data_yaml(decode_text(data_yaml.read_bytes()), data_yaml.name)
    yaml_directory = data_yaml.parent
    declared_root = str(document.get("path", ""))
    roots = (
        [yaml_directory / declared_root, Path(declared_root).absolute()] if declared_root else []
    )
    roots.append(yaml_directory)

    entries = [entry for paths in get_split_entries(document).values() for entry in paths]
    files = {file for entry in entries for file in _iter_entry_files(entry, roots)}
    if not files:
        detail = (
            f"None of the split paths in {data_yaml.name} ({format_examples(entries)}) contains "
            "files. "
            'Correct them or the "path" key.'
        )
        raise InputError("no_annotations", detail)
    common_parent = Path(os.path.commonpath({file.parent for file in files}))
    # Member names must include the directories that the entries refer to.
    root = next(
        (path for path in roots if common_parent.is_relative_to(path)), common_parent.parent.parent
    )
    return {_make_member_name(file, root): file for file in files} | {"data.yaml": data_yaml}


def _iter_entry_files(entry: str, roots: list[Path]) -> Iterator[Path]:
    candidates = _iter_candidate_paths(entry, roots)
    entry_path = next(
        (path for path in candidates if path.exists() or _get_label_directory(path).exists()), None
    )
    if entry_path is None:
        return
    if not entry_path.is_file():
        yield from _walk_files(entry_path)
        yield from _walk_files(_get_label_directory(entry_path))
        return
    yield entry_path
    for line in decode_text(entry_path.read_bytes()).splitlines():
        for image_path in _iter_candidate_paths(line.strip(), [entry_path.parent, *roots]):
            labels = _get_label_directory(image_path.parent) / f"{image_path.stem}.txt"
            if matched := [path for path in (image_path, labels) if os.path.isfile(path)]:  # noqa: PTH113
                yield from matched
                break


def _iter_candidate_paths(path: str, roots: list[Path]) -> Iterator[Path]:
    """Yield `path` under each of `roots`, and then each shorter tail of it.

    It may be a path on another machine, and Roboflow writes ../train/images for train/images.
    """
    parts = PurePosixPath(path.replace("\\", "/")).parts or (".",)
    for start in range(len(parts)):
        yield from (Path(os.path.normpath(root.joinpath(*parts[start:]))) for root in roots)


def _get_label_directory(image_directory: Path) -> Path:
    """Replace the last "images" component with "labels", as Ultralytics does."""
    before, matched, after = f"{image_directory.as_posix()}/".rpartition("/images/")
    return Path(f"{before}/labels/{after}") if matched else image_directory
