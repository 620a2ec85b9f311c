"""`MeanAveragePrecision`, with the arguments, inputs and results of the torchmetrics class."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, NoReturn, Self

import numpy as np

from evalsvc.engine.matching import match_detections
from evalsvc.engine.protocols.registry import resolve_scoring
from evalsvc.engine.summary import compute_metrics
from evalsvc.errors import InputError, quote_value
from evalsvc.evaluation.inputs import to_ground_truth
from evalsvc.evaluation.metric import results, torch_support
from evalsvc.evaluation.metric.distributed import deduplicate_images
from evalsvc.evaluation.metric.input_validation import InputValidator
from evalsvc.evaluation.metric.state import MetricState
from evalsvc.evaluation.pipeline import load_inputs, match_and_summarize, run_evaluation
from evalsvc.evaluation.warnings import collect_warnings
from evalsvc.formats.in_memory.batches import select_images
from evalsvc.formats.in_memory.layouts import ImageBatch
from evalsvc.loading.sanitize import WarningMessages
from evalsvc.schemas.option_types import Angle, BoxFormat, IouType
from evalsvc.schemas.options import GroundTruthOptions, Options
from evalsvc.schemas.report import Report
from evalsvc.structures.categorical import make_id_column
from evalsvc.structures.ground_truth import GroundTruth

MetricResult = dict[str, Any]  # tensors if `update` received tensors, otherwise NumPy values

# Methods of `torch.nn.Module` that, like `to`, have no effect here.
_NO_OP_METHODS = ("cpu", "cuda", "float", "double", "half", "set_dtype", "eval", "train")
_READ_ONLY_ATTRIBUTES = ("box_format", "iou_type", "iou_thresholds", "max_detection_thresholds")
_COCO_RECALLS = np.linspace(0, 1, 101)
_UNSUPPORTED_ATTRIBUTES = {
    "plot": "Plot compute()'s values, or report()'s curves.",
    "tm_to_coco": "evaluate() and Client accept ground_truth() and predictions() directly.",
    "coco_to_tm": "evaluate() reads COCO files directly.",
    **dict.fromkeys(["sync", "unsync", "sync_context"], "compute() gathers across ranks."),
    **dict.fromkeys(["state_dict", "load_state_dict", "metric_state"], "Pickle the metric."),
    **dict.fromkeys(["add_state", "persistent"], "Pickle the metric."),
    **{f"detection_{name}": "Use predictions()." for name in ("box", "mask", "scores", "labels")},
    **{f"groundtruth_{name}": "Use ground_truth()." for name in ("box", "mask", "labels")},
}


class _SyncedState(NamedTuple):
    state: MetricState  # sanitized and deduplicated
    messages: WarningMessages
    has_tensors: bool


class MeanAveragePrecision:
    """COCO mAP and mAR over all batches passed to `update`. See docs/training.md.

    Args:
        box_format: The format of predicted and target boxes, such as "xyxy", "xywh" or "cxcywh".
        iou_type: "bbox", "segm", "keypoints" or "obb", or a sequence of them.
        iou_thresholds: IoU thresholds. Defaults to 0.5 to 0.95 in steps of 0.05.
        rec_thresholds: Ascending recall thresholds. Defaults to 0 to 1 in steps of 0.01.
        max_detection_thresholds: Max detections per image and class. Defaults to 1, 10 and 100,
            or to 20 for keypoints.
        class_metrics: Whether to compute AP and AR for each class.
        extended_summary: Whether to return `precision`, `recall`, `scores` and `ious`.
        average: "macro" averages over classes, and "micro" pools them.
        backend: Ignored, because there is one engine.
        keypoint_sigmas: The OKS sigma of each keypoint. Defaults to COCO's 17.
        angle: The angle convention of oriented boxes of shape (N, 5).
        sync_on_compute: Whether `compute` gathers the images of all ranks.
        dist_sync_on_step: Whether `forward` gathers the batches of all ranks.
        process_group: The `torch.distributed` group to gather from. Defaults to all ranks.
        distributed_available_fn: Returns whether to gather. Defaults to whether
            `torch.distributed` is initialized.
        dist_sync_fn: Not supported. It must be None.
        compute_on_cpu: Ignored, because the metric always runs on the CPU.
        compute_with_cache: Whether `compute` reuses the gathered state until the next `update`.

    Raises:
        InputError: An argument is invalid.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = True
    device = "cpu"

    def __init__(
        self,
        box_format: BoxFormat = "xyxy",
        iou_type: IouType | Sequence[IouType] = "bbox",
        iou_thresholds: Sequence[float] | None = None,
        rec_thresholds: Sequence[float] | None = None,
        max_detection_thresholds: Sequence[int] | None = None,
        class_metrics: bool = False,
        extended_summary: bool = False,
        average: Literal["macro", "micro"] = "macro",
        backend: str = "pycocotools",
        *,
        keypoint_sigmas: Sequence[float] | None = None,
        angle: Angle | None = None,
        sync_on_compute: bool = True,
        dist_sync_on_step: bool = False,
        process_group: object = None,
        distributed_available_fn: Callable[[], bool] | None = None,
        dist_sync_fn: None = None,
        compute_on_cpu: bool = False,
        compute_with_cache: bool = True,
    ) -> None:
        if average not in ("macro", "micro"):
            _raise_invalid_option(
                f"Invalid average={quote_value(average)}: expected macro or micro."
            )
        if dist_sync_fn is not None:
            _raise_invalid_option(
                "dist_sync_fn is not supported. Use process_group or merge_state()."
            )
        self.box_format = box_format
        self.angle = angle
        self.iou_type = (iou_type,) if isinstance(iou_type, str) else tuple(iou_type)
        if not self.iou_type:
            _raise_invalid_option("iou_type is empty: expected bbox, segm, keypoints or obb.")
        if isinstance(max_detection_thresholds, list):
            # torchmetrics requires three values, so callers who need fewer repeat one.
            max_detection_thresholds = list(dict.fromkeys(max_detection_thresholds))
        self._options = {
            "iou_thresholds": iou_thresholds,
            "max_detections": max_detection_thresholds,
            "keypoint_sigmas": keypoint_sigmas,
        }
        Options.parse({"box_format": box_format, "angle": angle})
        scorings = [
            resolve_scoring(Options.parse(self._options | {"iou_type": each}))
            for each in self.iou_type
        ]
        self.iou_thresholds = scorings[0].iou_thresholds
        self.max_detection_thresholds = scorings[0].max_detections
        self.rec_thresholds = _validate_recall_thresholds(rec_thresholds)
        self.class_metrics = class_metrics
        self.extended_summary = extended_summary
        self.average = average
        self.sync_on_compute = sync_on_compute
        self.dist_sync_on_step = dist_sync_on_step
        self.process_group = process_group
        self.distributed_available_fn = distributed_available_fn or torch_support.is_distributed
        self.compute_with_cache = compute_with_cache

        keypoint_count = max(len(each.keypoint_sigmas or ()) for each in scorings)
        self._validator = InputValidator(box_format, self.iou_type, keypoint_count)
        self._has_tensors = False
        self._warned_kinds: set[str] = set()
        self._synced: _SyncedState | None = None
        self.reset()

    def update(self, preds: Sequence[Any], target: Sequence[Any]) -> None:
        """Add a copy of one batch to the state.

        Args:
            preds: One record for each image, with `labels` (N,), `scores` (N,) and the `boxes`,
                `masks` or `keypoints` that `iou_type` requires.
            target: One record for each image, in the same order, with `labels` and the shapes.
                `iscrowd`, `area` and `image_id` are optional.

        Raises:
            InputError: The lengths differ, or a field is missing or has the wrong shape.
        """
        self._parts.append(self._validator.read_records(preds, target, self.angle))
        self.update_count += 1
        if not self._has_tensors:
            self._has_tensors = torch_support.has_tensors([*preds[:1], *target[:1]])
        self._synced = None

    def forward(self, preds: Sequence[Any], target: Sequence[Any]) -> MetricResult:
        """Call `update`, and return `compute`'s result for this batch only, without warnings."""
        self.update(preds, target)
        synced = self._sync_state(self._parts[-1], across_ranks=self.dist_sync_on_step)
        return self._compute_result(synced, messages=None)

    def __call__(self, preds: Sequence[Any], target: Sequence[Any]) -> MetricResult:
        return self.forward(preds, target)

    def compute(self) -> MetricResult:
        """Evaluate all batches, and warn once about each kind of likely mistake.

        Under `torch.distributed`, every rank must call this, and all get the same result.

        Returns:
            Values under torchmetrics' keys, such as `map`, `map_50`, `mar_100` and `classes`. They
            are tensors if `update` received tensors, otherwise NumPy values. -1 means undefined.

        Raises:
            InputError: A field has different shapes in different batches.
        """
        if not self.compute_with_cache:
            self._synced = None
        synced = self._get_synced_state()
        messages = dict(synced.messages)
        result = self._compute_result(synced, messages)
        new_messages = [text for kind, text in messages.items() if kind not in self._warned_kinds]
        self._warned_kinds.update(messages)
        if new_messages:
            warnings.warn(" ".join(new_messages), stacklevel=2)
        return result

    def reset(self) -> None:
        """Remove all batches from the state."""
        self._parts = [self._validator.read_records([], [], self.angle)]
        self._synced = None
        self.update_count = 0

    @property
    def update_called(self) -> bool:
        """Whether `update` has been called since the last `reset`."""
        return self.update_count > 0

    def merge_state(self, incoming_state: MeanAveragePrecision) -> None:
        """Append the batches of another metric.

        Args:
            incoming_state: A metric with the same `box_format` and `iou_type`.

        Raises:
            InputError: `incoming_state` is not such a metric.
        """
        other = incoming_state
        if not isinstance(other, MeanAveragePrecision):
            _raise_invalid_option(
                f"incoming_state has type {type(other).__name__}: expected MeanAveragePrecision."
            )
        if (other.box_format, set(other.iou_type)) != (self.box_format, set(self.iou_type)):
            _raise_invalid_option(
                f"Cannot merge {other!r} into {self!r}: box_format and iou_type must be equal."
            )
        self._parts = [*self._parts, *other._parts]
        self.update_count += other.update_count
        self._has_tensors = self._has_tensors or other._has_tensors
        self._synced = None

    def report(self, **options: object) -> Report:
        """Evaluate all batches with `evaluate`, by default for the first `iou_type`.

        Args:
            **options: Options of `evaluate`, which override those of `options()`.

        Returns:
            The full report, with findings and the analyses in `include`.

        Raises:
            InputError: An option is invalid.
        """
        state = self._get_synced_state().state
        parsed = Options.parse(self.options() | options)
        predictions = state.build_unnamed_predictions()
        return run_evaluation(_load_targets(state), predictions, parsed).report

    def options(self) -> dict[str, Any]:
        """Return the options with which `Client.submit` evaluates `predictions()` as this does."""
        if self.rec_thresholds is not None and not _are_coco_recalls(self.rec_thresholds):
            warnings.warn(
                "rec_thresholds applies only to compute(). A report or a run uses COCO's 101 "
                "recall thresholds, so its AP may differ.",
                stacklevel=2,
            )
        metric_options = {"iou_type": self.iou_type[0], "class_agnostic": self.average == "micro"}
        options = (
            self._get_synced_state().state.get_input_options() | self._options | metric_options
        )
        return {name: value for name, value in options.items() if value is not None}

    def ground_truth(self) -> ImageBatch:
        """Return the targets for `Client.push`, sorted by id so that every epoch is identical."""
        state = self._get_synced_state().state
        # Predictions of an unlisted class are dropped, which matters only if classes are pooled.
        targets = (
            state.build_targets_with_all_classes() if self.average == "micro" else state.targets
        )
        return select_images(targets, np.argsort(np.array(targets.ids), kind="stable").tolist())

    def predictions(self) -> ImageBatch:
        """Return the predictions for `Client.submit`, `evaluate` or `compare`."""
        return self._get_synced_state().state.build_unnamed_predictions()

    def clone(self) -> Self:
        """Return an independent copy of the metric and its state."""
        cloned = copy.copy(self)
        cloned._parts = list(self._parts)
        cloned._warned_kinds = set(self._warned_kinds)
        return cloned

    def to(self, *_: object, **__: object) -> Self:
        """Return self. The state stays on the CPU, and `update` accepts any device and dtype."""
        return self

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name in _NO_OP_METHODS:
            return self.to
        if name in _UNSUPPORTED_ATTRIBUTES:
            raise AttributeError(
                f"torchmetrics' {name} is not supported. {_UNSUPPORTED_ATTRIBUTES[name]}"
            )
        raise AttributeError(f"'MeanAveragePrecision' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name in _READ_ONLY_ATTRIBUTES and name in vars(self):
            raise AttributeError(f"{name} is read-only. Pass it to MeanAveragePrecision().")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"MeanAveragePrecision(box_format={self.box_format!r}, iou_type={self.iou_type})"

    def _get_synced_state(self) -> _SyncedState:
        """Return the cached state, so that after `compute` a single rank can report or submit."""
        if self._synced is None:
            self._parts = [MetricState.from_parts(self._parts)]
            self._synced = self._sync_state(self._parts[0], across_ranks=self.sync_on_compute)
        return self._synced

    def _sync_state(self, local_state: MetricState, *, across_ranks: bool) -> _SyncedState:
        states = [(local_state, self._has_tensors)]
        if across_ranks and self.distributed_available_fn():
            states = torch_support.gather_from_ranks(states[0], self.process_group)
        ranks, tensor_flags = zip(*states, strict=True)
        messages: WarningMessages = {}
        state = deduplicate_images(ranks, messages).sanitize_values(messages)
        return _SyncedState(state, messages, any(tensor_flags))

    def _compute_result(
        self, synced: _SyncedState, messages: WarningMessages | None
    ) -> MetricResult:
        """Evaluate each IoU type. Adds warnings to `messages`, or skips diagnosis if it is None."""
        ground_truth = _load_targets(synced.state)
        result: MetricResult = {}
        for iou_type in self.iou_type:
            prefix = f"{iou_type}_" if len(self.iou_type) > 1 else ""
            values = self._evaluate_iou_type(synced.state, ground_truth, iou_type, messages)
            result |= {prefix + key: value for key, value in values.items()}
        result["classes"] = make_id_column(ground_truth.classes.ids)
        # A torch training loop may also call tensor methods on the result of an empty epoch.
        as_tensors = synced.has_tensors or not synced.state.image_ids
        converted: MetricResult = torch_support.convert_result(result, as_tensors=as_tensors)
        return converted

    def _evaluate_iou_type(
        self,
        state: MetricState,
        ground_truth: GroundTruth,
        iou_type: IouType,
        messages: WarningMessages | None,
    ) -> MetricResult:
        options = Options.parse(state.get_input_options() | self._options | {"iou_type": iou_type})
        interpretation = load_inputs(ground_truth, state.build_unnamed_predictions(), options)
        scored = match_and_summarize(
            interpretation, resolve_scoring(options), recall_thresholds=self.rec_thresholds
        )
        if messages is not None:
            messages |= collect_warnings(scored, "metric.report({})")
        scores = scored.scores
        class_values = results.build_class_values(scores, is_enabled=self.class_metrics)

        protocol = scores.protocol
        record = replace(scored.run.match_result, protocol=protocol)
        class_ids = ground_truth.classes.ids
        if self.average == "micro":
            # `class_agnostic` would order tied predictions by class, as `useCats=0` does.
            record = match_detections(
                record.annotations.class_agnostic, record.detections.class_agnostic, protocol
            )
            scores = compute_metrics(record, protocol.get_summary_metrics().values())
            class_ids = [0]
        values: MetricResult = dict(results.build_summary_values(scores))
        if self.extended_summary:
            values |= results.build_extended_values(record, ground_truth.images.ids, class_ids)
        return values | class_values


def _load_targets(state: MetricState) -> GroundTruth:
    return to_ground_truth(state.build_targets_with_all_classes(), GroundTruthOptions())


def _are_coco_recalls(recalls: Sequence[float]) -> bool:
    return len(recalls) == len(_COCO_RECALLS) and np.allclose(recalls, _COCO_RECALLS)


def _validate_recall_thresholds(values: Sequence[float] | None) -> tuple[float, ...] | None:
    if values is None:
        return None
    recalls = tuple(map(float, values))
    if not recalls or list(recalls) != sorted(recalls) or not all(0 <= r <= 1 for r in recalls):
        _raise_invalid_option(
            f"Invalid rec_thresholds={quote_value(recalls)}: expected ascending values from 0 to 1."
        )
    return recalls


def _raise_invalid_option(detail: str) -> NoReturn:
    raise InputError("invalid_option", detail)
