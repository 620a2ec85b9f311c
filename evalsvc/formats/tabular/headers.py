"""Detection of the meaning of each table column from its name."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from evalsvc.errors import InputError, format_examples, quote_value
from evalsvc.schemas.option_types import BoxFormat

if TYPE_CHECKING:  # the client reads headers too, and has no engine
    from evalsvc.structures.raw import Role

# Names are compared in lower case, without punctuation. The first alias present is used.
_ALIASES = {
    "image_id": "imageid imgid",
    "file_name": "filename file imagename imagepath filepath path image img",
    "label": "categoryid classid labelid label class category cls labels",
    "class_name": "labelname classname categoryname name",
    "score": "score confidence conf probability prob scores",
    "crowd": "iscrowd isgroupof crowd",
    "difficult": "difficult",
    "ignore": "ignore",
    "area": "area",
    "split": "split subset",
    "width": "imagewidth imgwidth width w",
    "height": "imageheight imgheight height h",
}
_CENTER_COLUMNS = ("cx cy", "xc yc", "xcenter ycenter", "centerx centery")
_SIZE_COLUMNS = ("w h", "width height")
_BOX_FORMATS: dict[str, BoxFormat] = {
    "xmin ymin xmax ymax": "xyxy",
    "x1 y1 x2 y2": "xyxy",
    "x0 y0 x1 y1": "xyxy",
    "xtl ytl xbr ybr": "xyxy",
    "left top right bottom": "xyxy",
    **{f"{center} {size}": "cxcywh" for center in _CENTER_COLUMNS for size in _SIZE_COLUMNS},
    **{
        f"{corner} {size}": "xywh"
        for corner in ("x y", "xmin ymin", "left top")
        for size in _SIZE_COLUMNS
    },
    "bboxx bboxy bboxw bboxh": "xywh",
    "bboxx bboxy bboxwidth bboxheight": "xywh",
    "bbox": "xywh",
    "boxes": "xyxy",
}
_CORNER_COLUMNS = ("x1 y1 x2 y2 x3 y3 x4 y4", "x0 y0 x1 y1 x2 y2 x3 y3")
_OPEN_IMAGES_COLUMNS = {"ImageID", "LabelName", "XMin", "XMax", "YMin", "YMax"}
_ANGLE_COLUMNS = ("angle", "theta", "rotation")
# If no column has a class alias, the first pattern excludes candidates and the second selects them.
_NON_CLASS_COLUMN = re.compile(
    r"|unnamed\d*|.*(id|idx|index|url|path|date|time|timestamp|width|height|area|size|count)"
    r"|source|split|subset|set|fold|domain|frame.*|depth|channels|pose|truncated|occluded|angle"
)
_LIKELY_CLASS_COLUMN = re.compile(r"class|label|categor|type|kind|species|^tag")


class TableHeader(NamedTuple):
    """The names of the columns that contain each annotation field."""

    column: dict[str, str]  # column name by field, as in `_ALIASES`
    box_columns: list[str]
    box_format: BoxFormat | None
    corner_columns: tuple[str, ...] = ()  # the eight columns of an oriented box
    assumption: str = ""  # what was assumed about the columns, reported as a finding
    resembles_open_images: bool = False  # corners beside ImageID and LabelName, in any spelling

    @classmethod
    def from_names(cls, names: Iterable[str]) -> TableHeader:
        """Match the column `names` against the known aliases and box formats."""
        raw_names = {_normalize_name(name): name for name in reversed(list(names))}
        corners = next(
            (group for group in _CORNER_COLUMNS if raw_names.keys() >= set(group.split())), ""
        )
        corner_columns = tuple(raw_names[name] for name in corners.split())
        box = next((group for group in _BOX_FORMATS if raw_names.keys() >= set(group.split())), "")
        box_columns = [raw_names.pop(name) for name in box.split()]
        box_format = _BOX_FORMATS.get(box)
        resembles = box_format == "xyxy" and {"imageid", "labelname"} <= raw_names.keys()
        column = {
            field: raw_names[matched[0]]
            for field, aliases in _ALIASES.items()
            if (matched := [alias for alias in aliases.split() if alias in raw_names])
        }
        labels = [raw_names[alias] for alias in _ALIASES["label"].split() if alias in raw_names]
        if len(labels) > 1 and _normalize_name(labels[0]).endswith("id"):
            column.setdefault("class_name", labels[-1])  # such as class beside class_id
        if "class_name" in column:
            column.setdefault("label", column["class_name"])
        angle = next((raw_names[name] for name in _ANGLE_COLUMNS if name in raw_names), None)
        assumption = ""
        if angle and box_format == "cxcywh":
            column["angle"] = angle
        elif angle and box in ("x y w h", "x y width height"):
            assumption = (
                f"has the column {quote_value(angle)}, which is ignored. If x and y are the "
                "centers of oriented boxes, rename them to cx and cy"
            )
        return cls(column, box_columns, box_format, corner_columns, assumption, resembles)

    @property
    def image_column(self) -> str | None:
        """The column that identifies the image: its id, or else its file name."""
        return self.column.get("image_id", self.column.get("file_name"))

    @property
    def used_columns(self) -> list[str]:
        """All columns that are read, without duplicates."""
        return list(dict.fromkeys([*self.column.values(), *self.box_columns, *self.corner_columns]))

    @property
    def numeric_columns(self) -> list[str]:
        """The columns that must contain one number in each cell."""
        scalar_columns = [self.column.get(name) for name in ("score", "angle")]
        box = self.box_columns if len(self.box_columns) == 4 else []
        return list(dict.fromkeys([*filter(None, scalar_columns), *box, *self.corner_columns]))

    @property
    def is_open_images(self) -> bool:
        """Whether the table has the columns of Open Images, in their exact spelling."""
        return set(self.used_columns) >= _OPEN_IMAGES_COLUMNS


def _normalize_name(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def parse_box_header(names: list[str], role: Role) -> TableHeader:
    """Return the header of a table of boxes with the columns `names`. The class is optional.

    Raises `InputError` if a column that `role` requires is missing, or the class is ambiguous.
    """
    header = TableHeader.from_names(names)
    required = {"the image": header.image_column, "the box": header.box_columns}
    example = "image_id,category_id,x1,y1,x2,y2"
    if role == "predictions":
        required["the score"] = header.column.get("score")
        example += ",score"
    if missing := [field for field, matched in required.items() if not matched]:
        raise InputError(
            "missing_column",
            f"{role} has no column for {' or '.join(missing)}. Its columns are "
            f"{format_examples(names, 12)}. Use a header such as {example}.",
        )
    return header if "label" in header.column else _infer_class_column(header, names, role)


def _infer_class_column(header: TableHeader, names: list[str], role: Role) -> TableHeader:
    unused = [name for name in dict.fromkeys(names) if name not in header.used_columns]
    likely = [name for name in unused if _LIKELY_CLASS_COLUMN.search(_normalize_name(name))]
    possible = [
        name
        for name in unused
        if not _NON_CLASS_COLUMN.fullmatch(re.sub(r"[\W_]", "", name.lower()))
    ]
    candidates = likely or possible
    if len(candidates) > 1:
        raise InputError(
            "missing_column",
            f"The class column of {role} is ambiguous: it could be "
            f"{format_examples(candidates, 12)}. "
            'Rename it to "class", or remove these columns if all boxes have the same class.',
        )
    if not candidates:
        return header._replace(assumption="has no class column, so all boxes get the same class")
    return header._replace(
        column=header.column | {"label": candidates[0]},
        assumption=f'has no column named "class", so {quote_value(candidates[0])} is used instead',
    )
