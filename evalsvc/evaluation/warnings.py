"""Convert findings to warnings for the training metric and `COCOeval`.

Their callers pass no files and cannot set input options, so a message that says to set an option is
rebuilt from its `code` and `fix`. Every other message is passed through.
"""

from collections.abc import Mapping

from evalsvc.diagnosis.data_errors import check_duplicates
from evalsvc.errors import InputError
from evalsvc.evaluation.pipeline import ScoredPredictions
from evalsvc.loading.sanitize import WarningMessages
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.schemas.report import Finding, Summary

# Findings from loading for which pycocotools would give a different result.
_PYCOCOTOOLS_DIFFERENCE_CODES = frozenset(
    {
        "annotation_id_zero",
        "duplicate_annotation_ids",
        "iscrowd_text",
        "image_id_type",
        "category_id_type",
        "negative_size",
        "invalid_mask",
        "masks_as_objects",
        "rotated_boxes",
    }
)
_OPTION_DESCRIPTIONS = {
    "box_format": "the boxes interpreted as {}",
    "angle": "the angles interpreted as {}",
    "frame": "the scale and padding of {} removed",
    "class_map": "the classes mapped by {}",
}


def collect_warnings(scored: ScoredPredictions, call_template: str) -> WarningMessages:
    """Return a message, by code, for each likely mistake and each difference from pycocotools.

    `call_template` is the call with which the user can apply a fix, such as "metric.report({})".
    """
    findings: list[Finding] = []
    try:
        findings += scored.diagnose_options()
    except InputError as error:
        findings.append(_to_finding(error))
    try:
        findings += check_duplicates(scored.run, policy=None)
    except InputError as error:
        findings.append(_to_finding(error))
    loaded = scored.interpretation
    for finding in (*loaded.ground_truth.findings, *loaded.predictions.findings):
        if finding.code in _PYCOCOTOOLS_DIFFERENCE_CODES:
            findings.append(finding)

    warnings: WarningMessages = {}
    for finding in findings:
        message = _format_warning(finding, scored.summary)
        # `metric.report` interprets the predictions again, but not the ground truth.
        if finding.fix and not finding.fix.keys() & GroundTruthOptions.model_fields.keys():
            keywords = ", ".join(f"{name}={value!r}" for name, value in finding.fix.items())
            message += f" To see the corrected result, call {call_template.format(keywords)}."
        warnings[finding.code] = f"{warnings.get(finding.code, '')} {message}".lstrip()
    return warnings


def _to_finding(error: InputError) -> Finding:
    return Finding(code=error.code, message=error.detail, fix=error.fix)


def _format_warning(finding: Finding, summary: Summary) -> str:
    match finding.code:
        case "misread_predictions" if finding.fix:
            return (
                f"The predictions match the ground truth better with {_describe_fix(finding.fix)}, "
                "but were evaluated unchanged."
            )
        case "pixel_origin" if finding.fix:
            role = "ground truth" if "gt_box_format" in finding.fix else "predicted"
            return (
                f"The {role} boxes are offset by one pixel, as if their coordinates were counted "
                "from 1. Convert them to zero-based coordinates."
            )
        case "nothing_fits":
            return (
                f"AP50 is {summary.ap50:.3f}, as it is for an untrained model. If the model is "
                "trained, check that the predictions and the targets are for the same images, and "
                "that their boxes have the same scale and format."
            )
        case "no_shared_classes":
            return (
                "No predicted class is in the ground truth. Convert the predicted labels to its "
                "category ids."
            )
        case "duplicate_predictions":
            return (
                "Some predictions are duplicated, and the duplicates count as false positives. "
                "Check that each output is added once and that NMS is applied."
            )
        case "negative_size":
            return f"{finding.message} Check the box format."
    return finding.message


def _describe_fix(fix: Mapping[str, object]) -> str:
    descriptions = []
    for name, value in fix.items():
        if name == "class_map" and not isinstance(value, str):
            descriptions.append("the classes in another order")
        else:
            descriptions.append(_OPTION_DESCRIPTIONS.get(name, name + "={}").format(value))
    return " and ".join(descriptions)
