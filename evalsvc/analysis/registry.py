"""Maps the analysis names used by routes, `include` and the client to their functions."""

from collections.abc import Callable, Iterable

from pydantic import BaseModel

from evalsvc.analysis.calibration import compute_calibration
from evalsvc.analysis.confusion import compute_confusion_matrix
from evalsvc.analysis.context import AnalysisContext
from evalsvc.analysis.error_types import compute_error_breakdown, find_label_errors
from evalsvc.analysis.miss_rate import compute_miss_rate_curves
from evalsvc.analysis.operating_point import compute_operating_point, run_nms_sweep
from evalsvc.analysis.per_image import compute_counting_metrics, compute_image_table
from evalsvc.analysis.scoring import ScoredRun
from evalsvc.analysis.slices import compute_slice_metrics
from evalsvc.analysis.yolo_loss import compute_yolo_loss
from evalsvc.schemas.analyses import Analyses
from evalsvc.schemas.option_types import AnalysisName
from evalsvc.schemas.options import AnalysisOptions
from evalsvc.structures.yolo_heads import JoinedHeads

ANALYSES: dict[AnalysisName, Callable[[AnalysisContext], BaseModel]] = {
    "operating_point": compute_operating_point,
    "counting": compute_counting_metrics,
    "nms_sweep": run_nms_sweep,
    "errors": compute_error_breakdown,
    "confusion": compute_confusion_matrix,
    "calibration": compute_calibration,
    "images": compute_image_table,
    "slices": compute_slice_metrics,
    "label_errors": find_label_errors,
    "miss_rate": compute_miss_rate_curves,
    "yolo_loss": compute_yolo_loss,
}


def run_analyses(
    run: ScoredRun,
    names: Iterable[AnalysisName],
    options: AnalysisOptions,
    heads: JoinedHeads | None = None,
) -> Analyses:
    """Run each analysis in `names` once. `yolo_loss` also requires the raw YOLO `heads`."""
    context = AnalysisContext(run, options, heads)
    return Analyses.model_validate({name: ANALYSES[name](context) for name in dict.fromkeys(names)})
