"""A predictions file loaded under one set of options, which diagnosis compares with others."""

from dataclasses import dataclass
from typing import cast

from evalsvc.diagnosis.gt_formats import decode_ground_truth
from evalsvc.diagnosis.samples import BoxEncoding
from evalsvc.loading.predictions import JoinedPredictions, join_predictions, load_predictions
from evalsvc.runtime.encoding import format_field_value
from evalsvc.schemas.option_types import BoxFormat, IouType
from evalsvc.schemas.options import PredictionOptions
from evalsvc.structures.ground_truth import GroundTruth
from evalsvc.structures.predictions import Predictions
from evalsvc.structures.raw import RawPredictions

OptionFix = dict[str, object]  # options to change

_MAX_VALUE_LENGTH = 1000


@dataclass(frozen=True)
class Interpretation:
    """Joined raw predictions, the user's `declared` options, and the predictions they produce."""

    joined: JoinedPredictions
    declared: PredictionOptions
    predictions: Predictions

    @classmethod
    def from_joined(
        cls, joined: JoinedPredictions, declared: PredictionOptions, iou_type: IouType
    ) -> Interpretation:
        """Load `joined` under `declared` for `iou_type`. Raises `InputError` if that fails."""
        return cls(joined, declared, load_predictions(joined, declared, iou_type))

    @property
    def raw(self) -> RawPredictions:
        return self.joined.raw

    @property
    def ground_truth(self) -> GroundTruth:
        return self.joined.ground_truth

    def apply_fix(self, fix: OptionFix) -> Interpretation:
        """Reload the rows as boxes with `fix` applied. Raises `InputError` if that fails."""
        fix = dict(fix)
        joined = self.joined
        if gt_box_format := fix.pop("gt_box_format", None):
            ground_truth = decode_ground_truth(self.ground_truth, cast(BoxFormat, gt_box_format))
            joined = joined._replace(ground_truth=ground_truth)
        declared = self.declared.model_copy(update=fix)
        if "join_images" in fix:
            joined = join_predictions(self.raw, joined.ground_truth, declared.join_images)
        return Interpretation.from_joined(joined, declared, "bbox")

    @property
    def encoding(self) -> BoxEncoding:
        """The box format and frame with which the predictions were loaded."""
        return BoxEncoding(self.predictions.options.box_format, self.predictions.options.frame)


def format_fix(fix: OptionFix) -> str:
    """Format `fix` as "name=value and name=value", abbreviating very long values."""
    fields = []
    for name, value in fix.items():
        text = format_field_value(value)
        fields.append(f"{name}={text}" if len(text) < _MAX_VALUE_LENGTH else f"{name}=<see fix>")
    return " and ".join(fields)
