"""The inputs that the library accepts: files, data in memory, or previously loaded objects."""

import os
from dataclasses import dataclass
from pathlib import Path

from evalsvc.diagnosis.ambiguous_options import resolve_ambiguous_options
from evalsvc.diagnosis.interpretation import Interpretation
from evalsvc.errors import InputError, quote_value
from evalsvc.formats.registry import Input, OpenedPredictions, read_predictions
from evalsvc.loading.ground_truth import load_ground_truth
from evalsvc.loading.raw_annotations import read_annotations
from evalsvc.schemas.option_types import IouType
from evalsvc.schemas.options import GroundTruthOptions, PredictionOptions
from evalsvc.structures.ground_truth import GroundTruth as GroundTruth

_MIN_BYTES_FOR_THREAD = 256 * 1024


@dataclass(frozen=True, repr=False)
class LoadedPredictions:
    """Predictions that are read and joined to a ground truth, for repeated evaluation.

    `load_predictions` returns this class, which is exported as `evalsvc.Predictions`.
    """

    _file: OpenedPredictions
    _iou_type: IouType
    interpretation: Interpretation

    @classmethod
    def from_file(
        cls,
        file: OpenedPredictions,
        ground_truth: GroundTruth,
        declared: PredictionOptions,
        iou_type: IouType,
    ) -> LoadedPredictions:
        """Read `file` under the options `declared`, and join it to `ground_truth`."""
        return cls(
            file,
            iou_type,
            resolve_ambiguous_options(
                read_predictions(file, declared), ground_truth, declared, iou_type
            ),
        )

    def __repr__(self) -> str:
        return f"<Predictions: {len(self.interpretation.predictions.detections):,} boxes>"

    def reload_if_changed(
        self, ground_truth: GroundTruth, overrides: PredictionOptions, iou_type: IouType
    ) -> LoadedPredictions:
        """Return self, or read the file again if an argument differs from the previous load."""
        current = self.interpretation
        declared = current.declared.model_copy(update=overrides.get_declared_values())
        if (
            ground_truth is current.ground_truth
            and declared == current.declared
            and iou_type == self._iou_type
        ):
            return self
        return self.from_file(self._file, ground_truth, declared, iou_type)


Predictions = LoadedPredictions  # the public name
GroundTruthInput = Input | GroundTruth
PredictionsInput = Input | LoadedPredictions


def to_ground_truth(source: GroundTruthInput, options: GroundTruthOptions) -> GroundTruth:
    """Load `source` under `options`, or return it if it is already a `GroundTruth`.

    Raises `InputError` if it is invalid, or if it was loaded with different options.
    """
    if not isinstance(source, GroundTruth):
        return load_ground_truth(read_annotations(source, options), options)
    for name, value in options.get_declared_values().items():
        if value != getattr(source.options, name):
            detail = (
                f"{name}={quote_value(value)} cannot be applied to ground truth that is already "
                f"loaded. Pass {name} to load_ground_truth()."
            )
            raise InputError("invalid_option", detail)
    return source


def is_fast_to_read(source: object) -> bool:
    """Return whether `source` is loaded, or too small to be worth reading in a thread."""
    if isinstance(source, str | os.PathLike):
        return Path(source).is_file() and Path(source).stat().st_size < _MIN_BYTES_FOR_THREAD
    if isinstance(source, bytes | memoryview):
        return len(source) < _MIN_BYTES_FOR_THREAD
    return isinstance(source, GroundTruth)
