"""Map file paths to row indices in a table of images or files."""

from collections.abc import Hashable, Sequence
from functools import cache
from itertools import product

from evalsvc.io.image_paths import get_directory_parts, get_path_tail, get_stem, strip_label_suffix
from evalsvc.runtime.compute import IndexArray
from evalsvc.structures.categorical import Key, parse_integer_key
from evalsvc.structures.key_index import UNKNOWN, KeyNormalizer, casefold_name, find_first_indices
from evalsvc.structures.tables import IdTable

DirectoryParts = tuple[str, ...]


def find_indices_by_file_name(names: Sequence[Key | None], images: IdTable) -> IndexArray:
    """Return each name's index in `images` by unique path, stem or file name, or UNKNOWN."""
    normalizers: list[KeyNormalizer] = [
        str,
        get_stem,
        get_path_tail,
        lambda path: casefold_name(get_stem(path, parts=2)),
        normalize_stem,
    ]
    # Text ids are often file names too. Numeric ids are not: image 1 need not be 1.jpg.
    text_ids = [key if isinstance(key, str) else None for key in images.ids]
    return find_first_indices(names, list(product((text_ids, images.names), normalizers)))


def normalize_stem(path: Key) -> Hashable:
    """Return a key that is equal for any two paths that `find_indices_by_file_name` matches."""
    return parse_integer_key(casefold_name(get_stem(path)))


def find_indices_by_path(paths: Sequence[Key | None], images: IdTable) -> IndexArray:
    """Like `find_indices_by_file_name`, but directories break ties and can reject a match."""
    table_directories = [
        get_directory_parts(name) or get_directory_parts(key)
        for key, name in zip(images.ids, images.names, strict=True)
    ]
    if not any(table_directories):
        return find_indices_by_file_name(paths, images)
    # A common .txt suffix is no evidence that two files belong to the same image.
    names = set(images.names)
    paths = [path if path in names else strip_label_suffix(path) for path in paths]
    rows = find_indices_by_file_name(paths, images)
    query_directories = [get_directory_parts(path) for path in paths]
    query_names = set().union(*set(query_directories))
    table_names = set().union(*set(table_directories))

    @cache
    def has_conflict(query_parts: DirectoryParts, table_parts: DirectoryParts) -> bool:
        """Different directories conflict only if one of them also occurs on the other side."""
        shared = _count_common_directories(query_parts, table_parts)
        if shared == min(len(query_parts), len(table_parts)):
            return False
        query_directory = query_parts[-1 - shared]
        table_directory = table_parts[-1 - shared]
        is_elsewhere_in_table = (
            query_directory in table_names and query_directory not in table_parts
        )
        is_elsewhere_in_query = (
            table_directory in query_names and table_directory not in query_parts
        )
        return is_elsewhere_in_table or is_elsewhere_in_query

    unresolved = [
        index
        for index, row in enumerate(rows.tolist())
        if row == UNKNOWN or has_conflict(query_directories[index], table_directories[row])
    ]
    stem_collisions = group_indices_by_stem(images) if unresolved else {}
    for index in unresolved:
        query_parts = query_directories[index]
        candidates = stem_collisions.get(casefold_name(get_stem(paths[index])), [])
        compatible = {
            row: table_directories[row]
            for row in candidates
            if not has_conflict(query_parts, table_directories[row])
        }
        rows[index] = _find_closest_candidate(query_parts, compatible)
    return rows


def group_indices_by_stem(images: IdTable) -> dict[str, list[int]]:
    """Group the row indices of `images` by casefolded file stem."""
    rows: dict[str, list[int]] = {}
    for row in range(len(images)):
        rows.setdefault(casefold_name(get_stem(images.get_display_name(row))), []).append(row)
    return rows


def _count_common_directories(first: DirectoryParts, second: DirectoryParts) -> int:
    """Count the equal trailing directories of `first` and `second`."""
    depth = 0
    while depth < min(len(first), len(second)) and first[-1 - depth] == second[-1 - depth]:
        depth += 1
    return depth


def _find_closest_candidate(
    directories: DirectoryParts, candidates: dict[int, DirectoryParts]
) -> int:
    depths = {
        row: _count_common_directories(directories, other) for row, other in candidates.items()
    }
    max_depth = max(depths.values(), default=0)
    best = [row for row, depth in depths.items() if depth == max_depth]
    return best[0] if max_depth > 0 and len(best) == 1 else UNKNOWN
