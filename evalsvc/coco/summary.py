"""pycocotools' `stats` and printed summary, computed from `eval`, which callers may modify."""

from collections.abc import Mapping

import numpy as np
from pycocotools.cocoeval import Params

from evalsvc.engine.protocols.base import Protocol
from evalsvc.engine.protocols.coco import CocoProtocol
from evalsvc.evaluation.coco_arrays import CocoSummaryRow
from evalsvc.runtime.compute import Float64Array

_TITLES = {"precision": "Average Precision  (AP)", "recall": "Average Recall     (AR)"}


def compute_stats(arrays: Mapping[str, Float64Array], params: Params) -> tuple[Float64Array, str]:
    """Return `stats` and the text that pycocotools prints, for the `eval` dict `arrays`."""
    values = []
    lines = []
    for row in _list_rows(params):
        value = row.compute_value(arrays, params.iouThrs, params.areaRngLbl, params.maxDets)
        values.append(value)
        lines.append(_format_row(row, value, params))
    return np.array(values), "\n".join(lines)


def check_max_detections(params: Params) -> list[str]:
    """Return a warning for each way in which `params.maxDets` makes pycocotools' `stats` differ."""
    protocol = CocoProtocol.from_iou_type(params.iouType)
    max_detections = np.ravel(params.maxDets).tolist()
    messages = []
    if protocol.map_max_detections not in max_detections:
        messages.append(
            f"params.maxDets={max_detections} lacks {protocol.map_max_detections}, so stats[0] "
            f"uses {_get_map_max_detections(params, protocol)}; pycocotools would give -1."
        )
    if params.iouType != "keypoints" and len(max_detections) < 3:
        messages.append(
            f"params.maxDets={max_detections} has fewer than three values, so stats repeats the "
            "last; pycocotools would crash."
        )
    return messages


def _list_rows(params: Params) -> list[CocoSummaryRow]:
    """Return the default protocol's rows, with `params.maxDets` substituted by position."""
    protocol = CocoProtocol.from_iou_type(params.iouType)
    map_limit = _get_map_max_detections(params, protocol)
    # Callers index `stats` by position, so a list of fewer than three repeats its last value.
    padded = [*params.maxDets, params.maxDets[-1], params.maxDets[-1]]
    substitutes = dict(zip(protocol.max_detections, padded, strict=False))
    rows = []
    for name, metric in protocol.get_summary_metrics().items():
        uses_map_limit = name == "map" or params.iouType == "keypoints"
        limit = map_limit if uses_map_limit else substitutes[metric.max_detections]
        rows.append(CocoSummaryRow.from_metric(metric, protocol)._replace(max_detections=limit))
    return rows


def _get_map_max_detections(params: Params, protocol: Protocol) -> int:
    default = protocol.map_max_detections
    return default if default in params.maxDets else int(max(params.maxDets))


def _format_row(row: CocoSummaryRow, value: float, params: Params) -> str:
    if row.iou_threshold is None:
        thresholds = np.ravel(params.iouThrs)
        iou = f"{thresholds[0]:.2f}:{thresholds[-1]:.2f}"
    else:
        iou = f"{row.iou_threshold:.2f}"
    label = f"IoU={iou:<9} | area={row.area_label:>6} | maxDets={row.max_detections:>3}"
    return f" {_TITLES[row.array_name]} @[ {label} ] = {value:.3f}"
