"""The types of option values, and the parsers for their accepted representations."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from pydantic_core import from_json, to_json

from evalsvc import limits
from evalsvc.errors import pluralize_noun, quote_value
from evalsvc.runtime.encoding import parse_yaml_mapping

BoxFormat = Literal[
    "xyxy",
    "xywh",
    "cxcywh",
    "xyxy_normalized",
    "xywh_normalized",
    "cxcywh_normalized",
    "yxyx",
    "yxyx_normalized",
    "xyxy_one_based",
    "xywh_one_based",
]
# Clockwise is as seen on the screen. With "swapped", the height comes before the width.
Angle = Literal[
    "radians_clockwise",
    "radians_anticlockwise",
    "degrees_clockwise",
    "degrees_anticlockwise",
    "radians_clockwise_swapped",
    "radians_anticlockwise_swapped",
    "degrees_clockwise_swapped",
    "degrees_anticlockwise_swapped",
]
YoloLayout = Literal["v3_heads", "v5_heads", "v8_columns", "v5_rows", "end_to_end", "rt_detr"]
GroundTruthFormat = Literal[
    "coco",
    "yolo",
    "text",
    "voc",
    "cvat",
    "csv",
    "parquet",
    "json_table",
    "labelme",
    "label_studio",
    "hugging_face",
    "odgt",
    "yolo_segment",
    "yolo_pose",
    "kitti",
    "visdrone",
    "mot",
    "dota",
]
PredictionFormat = Literal[
    "coco",
    "per_image",
    "darknet",
    "jsonl",
    "yolo",
    "text",
    "csv",
    "parquet",
    "npz",
    "yolo_segment",
    "yolo_pose",
    "voc",
    "kitti",
    "visdrone",
    "mot",
    "dota",
    "json_table",
    "odgt",
]
ClassRule = Literal["identity", "plus_one", "minus_one", "position", "position_from_one", "coco91"]
SQUARE_FRAMES = ("square", "square_stretched", "square_topleft_stretched")
JoinImages = Literal["id", "file_name", "plus_one", "minus_one"]
ClassMap = ClassRule | list[str] | dict[str, int | str | None]


def _convert_array(value: object) -> object:
    """Convert a NumPy or PyTorch array or scalar to Python lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _parse_numbers(value: object) -> object:
    """Accept a list, an array, one number, or text such as "0.5,0.75" or "[0.5, 0.75]"."""
    value = _convert_array(value)
    numbers: list[object] = []
    items = value if isinstance(value, list | tuple | range) else [value]
    for item in items:
        if isinstance(item, bool):
            raise ValueError("expected a number, not true or false")
        numbers += re.findall(r"[^\s,\[\]]+", item) if isinstance(item, str) else [item]
    return numbers


def _require_distinct_values(values: list[float]) -> list[float]:
    if len(set(values)) < len(values):
        raise ValueError("expected distinct values, but one is repeated")
    return values


def _parse_area_ranges(value: object) -> object:
    """Accept a mapping, "name:low:high" strings, or pycocotools' unnamed pairs, also as JSON."""
    if isinstance(value, str):
        value = from_json(value) if value.lstrip()[:1] in ("{", "[") else value.split(",")
    if not isinstance(value, list | tuple):
        return value
    if all(isinstance(item, str) for item in value):
        ranges = {name.strip(): bounds for name, *bounds in (item.split(":") for item in value)}
        if len(ranges) < len(value) or any(len(bounds) != 2 for bounds in ranges.values()):
            raise ValueError("expected each range once, as name:low:high, such as tiny:0:256")
        return ranges
    if len(value) not in (3, 4):
        raise ValueError('expected named ranges, as in {"tiny": [0, 256]}')
    default_names = ["small", "medium", "large"]
    names = default_names if len(value) == 3 else ["all", *default_names]
    return dict(zip(names, value, strict=True))


def _validate_area_ranges(ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    if len(ranges.keys() - {"all"}) > limits.AREA_RANGES:
        raise ValueError(f"at most {limits.AREA_RANGES} ranges are allowed besides all")
    for name, (low, high) in ranges.items():
        if low > high:
            raise ValueError(
                f"range {quote_value(name)} has lower bound {low:g} above upper bound {high:g}"
            )
    return ranges


def _parse_frame(value: object) -> object:
    frame = str(value).strip().lower()
    kinds = "resize|letterbox|letterbox_rect|letterbox_topleft|shorter_side"
    is_sized = re.fullmatch(rf"({kinds}):[1-9]\d{{0,5}}x[1-9]\d{{0,5}}", frame)
    if not is_sized and frame not in ("original", *SQUARE_FRAMES):
        raise ValueError(
            "expected original, resize:WxH, letterbox:WxH, letterbox_rect:WxH, "
            f"letterbox_topleft:WxH, shorter_side:MINxMAX, {', '.join(SQUARE_FRAMES)}"
        )
    return frame


def parse_class_names(text: str) -> list[str]:
    """Parse class names from `text`: one per line, or the `names` key of a YAML document.

    Raises `ValueError` if the YAML has no valid `names`.
    """
    lines = text.splitlines()
    if not any(re.match(r"\s*names\s*:", line) for line in lines):
        return [line.strip() for line in lines if line.strip()]

    names = parse_yaml_mapping(text).get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("names must be a list, or a mapping from 0, 1, 2 and so on")
    # A YAML escape can produce a lone surrogate.
    return [name.encode(errors="replace").decode() for name in names]


def _parse_class_map(value: object) -> object:
    """Accept a rule, names, a mapping, or the text of a JSON, YAML or names file."""
    if isinstance(value, str) and value.strip() not in get_args(ClassRule):
        if value.lstrip()[:1] in ("{", "["):
            value = from_json(value)
        elif "\n" in value or "\r" in value:
            value = parse_class_names(value)
        else:
            rules = ", ".join(get_args(ClassRule))
            raise ValueError(f"expected one of {rules}, a list of names, or a mapping")
    if isinstance(value, str):
        return value.strip()
    if not isinstance(value, Mapping | list | tuple) or not 0 < len(value) <= limits.CLASSES:
        raise ValueError(f"expected a rule, or 1 to {limits.CLASSES:,} classes")
    if isinstance(value, Mapping):
        return {str(key): target for key, target in value.items()}
    if not all(isinstance(name, str | int) for name in value):
        raise ValueError("expected a list of class names")
    return [str(name) for name in value]


def split_comma_separated(value: object) -> object:
    """Split a string, or each string of a list, at commas. Other values are returned as is."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    tokens = (token.strip() for item in items for token in re.findall(r'[^,\[\]"]+', item))
    return list(filter(None, tokens))


def _parse_names(value: object) -> object:
    """Accept ids or names: a list, or text that is newline-separated, comma-separated or JSON."""
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            return from_json(value)
        items = value.splitlines() if "\n" in value else value.split(",")
        return [item.strip() for item in items if item.strip()]
    value = _convert_array(value)
    return [value] if isinstance(value, int) else value


def _parse_image_subset(value: object) -> object:
    return value if isinstance(value, str) and value == "predicted" else _parse_names(value)


def _sort_unique_names(names: list[int | str]) -> list[int | str]:
    """Normalize the order, so that the same subset always belongs to the same series."""
    return sorted(set(names), key=str)


def _parse_anchors(value: object) -> object:
    """Accept numbers in any nesting, such as [[10, 13], [16, 30]] or "10,13 16,30"."""
    numbers = re.findall(r"[^\s,x\[\]()\']+", str(_convert_array(value)))
    if len(numbers) % 2:
        raise ValueError("each anchor needs a width and a height")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _parse_class_thresholds(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = from_json(value)
    if isinstance(value, Mapping):
        return {str(key): threshold for key, threshold in value.items()}
    return value


def _parse_metadata(value: object) -> object:
    """Accept a mapping, a JSON object, or strings such as "latency_ms=12"."""
    if isinstance(value, Mapping):
        return from_json(to_json(dict(value), fallback=_to_json_value))
    metadata: dict[str, Any] = {}
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, str) and item.lstrip().startswith("{"):
            metadata |= from_json(item)
        elif isinstance(item, str) and re.match(r"[^=\[]+=", item):
            name, _, text = item.partition("=")
            metadata[name.strip()] = _parse_json_or_string(text)
        else:
            raise ValueError("expected a JSON object or NAME=VALUE")
    return metadata


def _to_json_value(value: object) -> object:
    """Convert a hyperparameter such as a NumPy scalar, a tensor or a device for JSON."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _parse_json_or_string(text: str) -> object:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return text


def _validate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if _compute_depth(metadata) > limits.METADATA_DEPTH:
        raise ValueError(f"the maximum nesting depth is {limits.METADATA_DEPTH}")
    try:
        text = json.dumps(metadata, allow_nan=False, ensure_ascii=False)
    except ValueError:
        raise ValueError("NaN and infinity are not valid JSON") from None
    if (size := len(text.encode())) > limits.METADATA_BYTES:
        raise ValueError(
            f"the maximum size is {limits.METADATA_BYTES:,} bytes of JSON, not {size:,}"
        )
    return metadata


def _compute_depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return 1 + max(map(_compute_depth, value), default=0)


Label = Annotated[str, Field(max_length=limits.LABEL_CHARACTERS, pattern=r"^[^\x00]*$")]
CsvText = Annotated[str, WithJsonSchema({"type": "string", "format": "csv"})]
Metadata = Annotated[
    dict[str, Any], BeforeValidator(_parse_metadata), AfterValidator(_validate_metadata)
]
ProtocolName = Literal[
    "coco", "lvis", "lvis_fixed", "voc", "voc07", "dota", "open_images", "citypersons"
]
Score = Annotated[float, Field(allow_inf_nan=False)]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
FrameName = Annotated[str, BeforeValidator(_parse_frame)]
InputSize = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,5}x[1-9][0-9]{0,5}$")]
_AnchorSize = Annotated[float, Field(gt=0, le=1e6)]
Anchors = Annotated[
    list[tuple[_AnchorSize, _AnchorSize]],
    Field(min_length=1, max_length=100),
    BeforeValidator(_parse_anchors),
]
Strides = Annotated[
    list[Annotated[int, Field(ge=1, le=1024)]],
    Field(min_length=1, max_length=10),
    BeforeValidator(_parse_numbers),
]
NmsValues = Annotated[
    list[UnitInterval], Field(min_length=1, max_length=20), BeforeValidator(_parse_numbers)
]
StringList = Annotated[list[str], Field(max_length=20), BeforeValidator(split_comma_separated)]
IouType = Literal["bbox", "segm", "keypoints", "obb"]
SHAPE_NOUNS: dict[IouType, str] = {
    "bbox": "box",
    "segm": "mask",
    "keypoints": "keypoint",
    "obb": "oriented box",
}
SHAPE_PLURALS = {iou_type: pluralize_noun(noun) for iou_type, noun in SHAPE_NOUNS.items()}
_NameList = Annotated[list[int | str], Field(min_length=1), AfterValidator(_sort_unique_names)]
Names = Annotated[_NameList, BeforeValidator(_parse_names)]
ImageSubset = Annotated[Literal["predicted"] | _NameList, BeforeValidator(_parse_image_subset)]
ShapeName = Literal["box", "mask", "keypoints", "oriented_box"]
Sigmas = Annotated[
    list[Annotated[float, Field(ge=1e-6, le=100)]],
    Field(min_length=1, max_length=limits.KEYPOINTS),
    BeforeValidator(_parse_numbers),
]
AnalysisName = Literal[
    "operating_point",
    "counting",
    "nms_sweep",
    "errors",
    "confusion",
    "calibration",
    "images",
    "slices",
    "label_errors",
    "miss_rate",
    "yolo_loss",
]
# The analyses that need only a stored run.
RUN_ANALYSES: tuple[AnalysisName, ...] = tuple(
    name for name in get_args(AnalysisName) if name != "yolo_loss"
)
AnalysisNames = Annotated[list[AnalysisName], BeforeValidator(split_comma_separated)]
ScoreThreshold = Annotated[Score | dict[str, Score], BeforeValidator(_parse_class_thresholds)]
_Area = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Thresholds = Annotated[
    list[Annotated[float, Field(gt=0, le=1)]],
    Field(min_length=1, max_length=limits.IOU_THRESHOLDS),
    BeforeValidator(_parse_numbers),
    AfterValidator(_require_distinct_values),
]
MaxDetections = Annotated[
    list[Annotated[int, Field(ge=1, le=limits.MAX_DETECTIONS)]],
    Field(min_length=1, max_length=limits.MAX_DETECTIONS_VALUES),
    BeforeValidator(_parse_numbers),
    AfterValidator(_require_distinct_values),
    AfterValidator(sorted),
]
AreaRanges = Annotated[
    dict[Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,31}$")], tuple[_Area, _Area]],
    BeforeValidator(_parse_area_ranges),
    AfterValidator(_validate_area_ranges),
]


ClassMapValue = Annotated[ClassMap, BeforeValidator(_parse_class_map)]
