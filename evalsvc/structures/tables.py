"""The tables of images and of classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from evalsvc.runtime.compute import Float64Array
from evalsvc.structures.categorical import Categorical, Key

UNNAMED_CLASS = "(unnamed)"  # the only class of a file without a class column


@dataclass(frozen=True)
class IdTable:
    """Parallel lists of ids and optional names."""

    ids: list[Key]
    names: list[str | None]
    # The original COCO JSON array, for the fields that only slices and LVIS need.
    records: bytes = field(default=b"[]", kw_only=True)

    def __len__(self) -> int:
        return len(self.ids)

    def get_names(self, ids: Sequence[Key]) -> list[str | None]:
        """Return the name for each of `ids`, compared as strings; None if unknown or unnamed."""
        name_by_id = dict(zip(map(str, self.ids), self.names, strict=True))
        return [name_by_id.get(str(key)) for key in ids]

    def get_display_name(self, row: int) -> str:
        """Return the name at index `row`, or the id if there is no name."""
        return self.names[row] or str(self.ids[row])


@dataclass(frozen=True)
class ClassTable(IdTable):
    """The ids and names of classes."""

    def take(self, rows: Sequence[int]) -> ClassTable:
        """Return a table with only `rows`, in that order."""
        ids = [self.ids[row] for row in rows]
        return ClassTable(ids, [self.names[row] for row in rows], records=self.records)


@dataclass(frozen=True)
class ImageInfoTable(IdTable):
    """The ids, file names and sizes of images."""

    sizes: Float64Array  # (N, 2) width and height; 0 where unknown

    @classmethod
    def from_ids(
        cls, ids: Sequence[Key], names: Sequence[str | None] | None = None
    ) -> ImageInfoTable:
        """Create a table from `ids` and optional `names`, with all sizes unknown."""
        file_names: list[str | None] = [None] * len(ids) if names is None else list(names)
        return cls(list(ids), file_names, np.zeros((len(ids), 2)))

    @property
    def max_coordinates(self) -> Float64Array:
        """The (N, 2) sizes, with infinity where a size is unknown."""
        return np.where(self.sizes > 0, self.sizes, np.inf)

    def take(self, rows: Sequence[int]) -> ImageInfoTable:
        """Return a table with only `rows`, in that order."""
        ids = [self.ids[row] for row in rows]
        names = [self.names[row] for row in rows]
        return ImageInfoTable(ids, names, self.sizes[list(rows)], records=self.records)


def build_image_table(ids: Categorical, files: Categorical) -> tuple[Categorical, ImageInfoTable]:
    """Return the image column and table for rows with both `ids` and file names (`files`).

    If different files share an id, the file names are used as ids.
    """
    names = ids.find_value_names(files)
    if names is None:
        return files, ImageInfoTable.from_ids(files.values, [str(name) for name in files.values])
    return ids, ImageInfoTable.from_ids(ids.values, names)
