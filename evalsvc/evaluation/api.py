"""The functions that `import evalsvc` exports. docs/options.md lists their keyword options."""

from collections.abc import Mapping, Sequence

from evalsvc.analysis import anchors
from evalsvc.evaluation.comparison import ComparisonSide, compare_files
from evalsvc.evaluation.inputs import (
    GroundTruthInput,
    LoadedPredictions,
    PredictionsInput,
    to_ground_truth,
)
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.formats.registry import open_predictions
from evalsvc.schemas.analyses import AnchorFit, AnchorOptions
from evalsvc.schemas.gate import Criteria, Gate, Rule
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.options import (
    ComparisonSideOptions,
    GroundTruthOptions,
    Options,
    PredictionOptions,
    ScoringOptions,
)
from evalsvc.schemas.report import Report
from evalsvc.structures.ground_truth import GroundTruth


def evaluate(
    ground_truth: GroundTruthInput, predictions: PredictionsInput, **options: object
) -> Report:
    """Evaluate predictions against ground truth.

    Args:
        ground_truth: A path, a file's bytes, data in memory, or the result of `load_ground_truth`.
        predictions: A path, a file's bytes, data in memory, or the result of `load_predictions`.
        **options: Any field of `Options`, such as `iou_type`, `box_format` or `include`.

    Returns:
        A report with the summary metrics, per-class results, curves, findings and the analyses
        in `include`.

    Raises:
        InputError: An input or option is invalid. Its `fix` may hold options that resolve it.
        LimitError: An input exceeds a limit in `evalsvc.limits`.
    """
    return run_evaluation(ground_truth, predictions, Options.parse(options)).report


def compare(
    ground_truth: GroundTruthInput,
    baseline: PredictionsInput,
    candidate: PredictionsInput,
    rules: Sequence[Rule | Mapping[str, object]] | None = None,
    *,
    baseline_options: Mapping[str, object] | None = None,
    candidate_options: Mapping[str, object] | None = None,
    **options: object,
) -> Gate:
    """Test whether `candidate` regresses from `baseline`, as the service does for stored runs.

    Args:
        ground_truth: A path, a file's bytes, data in memory, or the result of `load_ground_truth`.
        baseline: The reference model's predictions, in any form that `evaluate` accepts.
        candidate: The new model's predictions, in any form that `evaluate` accepts.
        rules: Gate rules such as `{"metric": "map", "max_drop": 0.005}`; see docs/gate.md. By
            default, any statistically significant drop in mAP fails.
        baseline_options: Input options, such as `box_format`, for the baseline only.
        candidate_options: Input options for the candidate only.
        **options: The gate options `resamples`, `seed`, `min_objects` and `strict`, and any
            option of `evaluate`, which applies to both sides.

    Returns:
        The verdict and a check for each rule. The result is falsy if the gate failed.

    Raises:
        InputError: An input, option or rule is invalid, or the two sides are interpreted with
            different options that the caller did not set.
        LimitError: An input or `resamples` exceeds a limit in `evalsvc.limits`.
    """
    settings = {name: options.pop(name) for name in Criteria.model_fields if name in options}
    criteria = Criteria.parse(settings | {"rules": rules})
    baseline_side = ComparisonSide(
        "baseline", baseline, ComparisonSideOptions.parse(baseline_options or {})
    )
    candidate_side = ComparisonSide(
        "candidate", candidate, ComparisonSideOptions.parse(candidate_options or {})
    )
    return compare_files(
        ground_truth, baseline_side, candidate_side, Options.parse(options), criteria
    )


def anchor_fit(ground_truth: GroundTruthInput, **options: object) -> AnchorFit:
    """Measure how well a YOLO model's anchors match the ground truth boxes.

    Args:
        ground_truth: A path, a file's bytes, data in memory, or the result of `load_ground_truth`.
        **options: `anchors`, the width and height of each anchor in input pixels, finest grid
            first; `frame`, the network input, such as "letterbox:416x416"; and `strides`, the
            stride of each head, by default 8, 16 and 32.

    Returns:
        The anchor statistics, including the annotations that need the same anchor in one cell.

    Raises:
        InputError: The ground truth or an option is invalid.
    """
    loaded_gt = to_ground_truth(ground_truth, GroundTruthOptions())
    return anchors.compute_anchor_fit(loaded_gt, AnchorOptions.parse(options))


def load_ground_truth(
    ground_truth: GroundTruthInput, iou_type: IouType = "bbox", **options: object
) -> GroundTruth:
    """Read, validate and index ground truth once, for repeated evaluation.

    Args:
        ground_truth: A path, a file's bytes, data in memory, or loaded ground truth.
        iou_type: The shapes to decode now. Other shapes are decoded on first use.
        **options: Ground truth options of `evaluate`, such as `gt_format` or `split`.

    Returns:
        An object that every function accepts as its ground truth.

    Raises:
        InputError: The input or an option is invalid, or `ground_truth` is already loaded with
            different options.
    """
    loaded_gt = to_ground_truth(ground_truth, GroundTruthOptions.parse(options))
    loaded_gt.load_shapes(_validate_iou_type(iou_type))
    return loaded_gt


def load_predictions(
    predictions: PredictionsInput,
    truth: GroundTruthInput,
    iou_type: IouType = "bbox",
    **options: object,
) -> LoadedPredictions:
    """Read and validate predictions, and join them to the ground truth, without evaluating them.

    Args:
        predictions: A path, a file's bytes, data in memory, or loaded predictions.
        truth: A path, a file's bytes, data in memory, or the result of `load_ground_truth`.
        iou_type: The shapes to decode.
        **options: Prediction options of `evaluate`, such as `box_format` or `min_score`.

    Returns:
        An object that `evaluate` and `compare` accept as predictions. They read the source again
        if they receive another ground truth or other options.

    Raises:
        InputError: An input or option is invalid. Its `fix` may hold options that resolve it.
    """
    loaded_gt = to_ground_truth(truth, GroundTruthOptions())
    declared = PredictionOptions.parse(options)
    if isinstance(predictions, LoadedPredictions):
        return predictions.reload_if_changed(loaded_gt, declared, _validate_iou_type(iou_type))
    file = open_predictions(predictions)
    return LoadedPredictions.from_file(file, loaded_gt, declared, _validate_iou_type(iou_type))


def _validate_iou_type(iou_type: IouType) -> IouType:
    return ScoringOptions.parse({"iou_type": iou_type}).iou_type
