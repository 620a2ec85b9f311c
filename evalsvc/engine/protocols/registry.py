"""The protocols by name, and their configuration from the scoring options."""

from dataclasses import replace

from evalsvc.engine.protocols.base import (
    COCO_AREA_RANGES,
    UNBOUNDED_AREA_RANGES,
    UNLIMITED_DETECTIONS,
    Protocol,
)
from evalsvc.engine.protocols.citypersons import CityPersonsProtocol
from evalsvc.engine.protocols.coco import CocoProtocol
from evalsvc.engine.protocols.lvis import LvisFixedProtocol, LvisProtocol
from evalsvc.engine.protocols.open_images import OpenImagesProtocol
from evalsvc.engine.protocols.voc import DotaProtocol, Voc07Protocol, VocProtocol
from evalsvc.errors import InputError, quote_value
from evalsvc.geometry.registry import SHAPE_KINDS
from evalsvc.schemas.option_types import SHAPE_PLURALS, ProtocolName
from evalsvc.schemas.options import Scoring, ScoringOptions

PROTOCOLS: dict[ProtocolName, type[Protocol]] = {
    "coco": CocoProtocol,
    "lvis": LvisProtocol,
    "lvis_fixed": LvisFixedProtocol,
    "voc": VocProtocol,
    "voc07": Voc07Protocol,
    "dota": DotaProtocol,
    "open_images": OpenImagesProtocol,
    "citypersons": CityPersonsProtocol,
}


def resolve_scoring(declared: ScoringOptions) -> Scoring:
    """Fill in the defaults of `declared`, so that equivalent options compare equal.

    Raises InputError if the protocol or `pixel_inclusive` does not apply to `iou_type`.
    """
    protocol = _make_default_protocol(declared)
    kind = SHAPE_KINDS[declared.iou_type]
    supports_pixel_inclusive = "pixel_inclusive" in kind.options
    if declared.pixel_inclusive and not supports_pixel_inclusive:
        raise InputError(
            "not_applicable",
            f"pixel_inclusive=true applies only to boxes, not to iou_type={declared.iou_type}. "
            "Set pixel_inclusive=false or iou_type=bbox.",
        )

    values = {name: getattr(declared, name) for name in ScoringOptions.model_fields}
    defaults = {
        **kind.options,
        "pixel_inclusive": protocol.is_pixel_inclusive and supports_pixel_inclusive,
        "iou_thresholds": list(protocol.thresholds),
        "max_detections": None
        if protocol.max_detections == (UNLIMITED_DETECTIONS,)
        else list(protocol.max_detections),
        "area_ranges": None
        if protocol.area_ranges == UNBOUNDED_AREA_RANGES
        else protocol.area_ranges,
    }
    values |= {name: value for name, value in defaults.items() if values[name] is None}
    if values["area_ranges"] is not None:
        values["area_ranges"] = {"all": COCO_AREA_RANGES["all"], **values["area_ranges"]}
    if "keypoint_sigmas" not in kind.options:
        values["keypoint_sigmas"] = None
    return Scoring.model_construct(**values)


def make_protocol(scoring: Scoring) -> Protocol:
    """Return the protocol that `scoring` names, configured with its options."""
    default = _make_default_protocol(scoring)
    return replace(
        default,
        thresholds=tuple(scoring.iou_thresholds),
        max_detections=tuple(scoring.max_detections or default.max_detections),
        area_ranges=scoring.area_ranges or default.area_ranges,
        class_agnostic=scoring.class_agnostic,
    )


def format_scoring(scoring: Scoring) -> str:
    """Describe `scoring`, as in "COCO masks" or "VOC boxes with iou_thresholds [0.3]"."""
    defaults = resolve_scoring(ScoringOptions(protocol=scoring.protocol, iou_type=scoring.iou_type))
    overrides = [
        f"{name} {quote_value(value)}"
        for name, value in scoring
        if value != getattr(defaults, name)
    ]
    description = f"{PROTOCOLS[scoring.protocol].title} {SHAPE_PLURALS[scoring.iou_type]}"
    return f"{description} with {', '.join(overrides)}" if overrides else description


def _make_default_protocol(options: ScoringOptions) -> Protocol:
    protocol = PROTOCOLS[options.protocol].from_iou_type(options.iou_type)
    if protocol is None:
        raise InputError(
            "not_applicable",
            f"protocol={options.protocol} does not support iou_type={options.iou_type}. "
            "Set protocol=coco.",
        )
    return protocol
