"""The interface that every shape type implements, so that callers need not know the type."""

import typing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy.typing import NDArray

from evalsvc.geometry.frames import FrameTransform
from evalsvc.geometry.pairs import Pairs, PairSearches, SweepIndex
from evalsvc.runtime.compute import Float64Array, IndexArray
from evalsvc.schemas.options import Scoring

if TYPE_CHECKING:
    from evalsvc.geometry.boxes import Boxes

StoredColumns = Mapping[str, NDArray[Any]]
CocoFields = dict[str, Sequence[object]]  # each field's value for each row


class SearchTargets[Kind](NamedTuple):
    """The annotation columns that a pair search reads."""

    sweep: SweepIndex
    shapes: Kind
    boxes: Boxes  # as annotated
    area: Float64Array  # as annotated


class Shapes(typing.Protocol):
    """One shape per row, in original image pixels."""

    @property
    def bounds(self) -> Boxes:
        """The axis-aligned bounding box of each shape."""

    @property
    def area(self) -> Float64Array:
        """The (N,) areas in pixels."""

    def take(self, rows: IndexArray) -> Self:
        """Return the shapes at the indices `rows`."""

    def to_image_coordinates(self, transform: FrameTransform, image: IndexArray) -> Self:
        """Map each row n from a frame to its original image, by inverting `transform[image[n]]`."""

    def apply_scoring_options(self, scoring: Scoring, role: str) -> Self:
        """Apply the options of `scoring` that affect IoU. `role` names the input in errors."""

    def find_pairs(
        self, annotations: SearchTargets[Self], searches: PairSearches, min_iou: float
    ) -> Pairs:
        """Return the pairs within `searches` whose IoU is at least `min_iou`."""

    def to_coco(self, image_sizes: Float64Array) -> CocoFields:
        """Return the COCO JSON fields. `image_sizes` is the (N, 2) size of each row's image."""

    def to_svg(self, image_sizes: Float64Array) -> list[str]:
        """Return each row's SVG path data, which can be both stroked and filled."""

    def to_columns(self) -> StoredColumns:
        """Return the arrays to store. Their names are part of the storage format."""

    @classmethod
    def from_columns(cls, columns: StoredColumns) -> Self:
        """Restore the shapes from the result of `to_columns`."""
