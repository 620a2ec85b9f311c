"""A drop-in replacement for pycocotools' `COCOeval`."""

import warnings
from datetime import datetime
from typing import Any

from pycocotools.cocoeval import Params

from evalsvc.coco.inputs import CocoLike, FilePath, list_ids, load_coco_inputs
from evalsvc.coco.internals import OverrideGuard, UnsupportedAttribute, reject_overrides
from evalsvc.coco.scoring import CocoMatches, accumulate_matches, build_matches, score_with_params
from evalsvc.coco.settings import MatchParams, normalize_params, read_float_array, validate_iou_type
from evalsvc.coco.summary import check_max_detections, compute_stats
from evalsvc.errors import InputError
from evalsvc.evaluation.warnings import collect_warnings
from evalsvc.formats.in_memory.layouts import ImageBatch
from evalsvc.loading.sanitize import WarningMessages
from evalsvc.runtime.compute import Float64Array
from evalsvc.schemas.option_types import IouType

_POOLED_CATEGORY_IDS = [-1]  # the value of `catIds` after `accumulate` if `useCats` is 0


class COCOeval(OverrideGuard):
    """Evaluate detections through the interface of pycocotools' `COCOeval`.

    Set `params`, call `evaluate`, `accumulate` and `summarize`, and read `stats` and `eval`.
    Internals such as `evalImgs` raise an error if they are read, set or overridden.

    Args:
        cocoGt: The ground truth, as a `COCO` object or a path. It is not modified.
        cocoDt: The detections, as the result of `cocoGt.loadRes` or a path. It is not modified.
        iouType: "bbox", "segm" or "keypoints".

    Attributes:
        params: pycocotools' `Params`. Every field is supported.
        eval: The arrays that `accumulate` computes.
        stats: The 12 values, or 10 for keypoints, that `summarize` computes.

    Raises:
        InputError: `iouType` is not supported, or `cocoGt` is a path to invalid ground truth.
    """

    evalImgs = UnsupportedAttribute()
    ious = UnsupportedAttribute()
    _gts = UnsupportedAttribute()
    _dts = UnsupportedAttribute()
    _paramsEval = UnsupportedAttribute()
    _prepare = UnsupportedAttribute()
    computeIoU = UnsupportedAttribute()
    computeOks = UnsupportedAttribute()
    evaluateImg = UnsupportedAttribute()

    def __init__(
        self,
        cocoGt: CocoLike | FilePath | None = None,
        cocoDt: CocoLike | FilePath | None = None,
        iouType: IouType = "segm",
    ) -> None:
        self.cocoGt = cocoGt
        self.cocoDt: CocoLike | FilePath | ImageBatch | None = cocoDt
        self.params = Params(validate_iou_type(iouType))
        self.eval: dict[str, Any] = {}
        self.stats: Float64Array | list[float] = []
        self._matches: CocoMatches | None = None
        if cocoGt is not None:
            self.params.imgIds, self.params.catIds = list_ids(cocoGt)

    def evaluate(self) -> None:
        """Match the detections to the ground truth, and warn about likely mistakes.

        Raises:
            InputError: `cocoGt` or `cocoDt` is None or invalid, or `params` is invalid.
            TypeError: A subclass overrides an unsupported internal.
        """
        reject_overrides(type(self))
        normalize_params(self.params)
        self.eval = {}
        self._matches, messages = self._compute_matches(self._resolve_params(self.params))
        _emit_warning(messages)

    def accumulate(self, p: Params | None = None) -> None:
        """Set `eval` to `precision` and `scores` (T, R, K, A, M) and `recall` (T, K, A, M).

        The axes are IoU threshold, recall threshold, category, area range and max detections.

        Args:
            p: Parameters to use instead of `params`. If they have changed since `evaluate`, the
                detections are matched again, with a warning.

        Raises:
            RuntimeError: `evaluate` has not been called.
            InputError: A parameter is invalid.
        """
        if self._matches is None:
            raise RuntimeError("Please run evaluate() first")
        params = self.params if p is None else p
        matches = self._matches
        if (match_params := self._resolve_params(params)) != matches.params:
            matches, _ = self._compute_matches(match_params)
            _emit_warning(
                [
                    "params have changed since evaluate(), so the detections are matched again; "
                    "pycocotools would index the old matches by position."
                ]
            )
        arrays = accumulate_matches(matches, read_float_array(params, "recThrs"))
        if not params.useCats:
            params.catIds = _POOLED_CATEGORY_IDS.copy()
        self.eval = {
            "params": params,
            "counts": list(arrays.precision.shape),
            "date": datetime.now().strftime("%Y-%m-%d %H:%M:%S"),
            **arrays._asdict(),
        }

    def summarize(self) -> None:
        """Print the summary, and store its values in `stats`.

        Raises:
            RuntimeError: `accumulate` has not been called.
        """
        if not self.eval:
            raise RuntimeError("Please run accumulate() first")
        self.stats, text = compute_stats(self.eval, self.params)
        _emit_warning(check_max_detections(self.params))
        print(text)

    def __str__(self) -> str:
        if not self.eval:
            return repr(self)
        self.stats, text = compute_stats(self.eval, self.params)
        return text

    def _resolve_params(self, params: Params) -> MatchParams:
        match_params = MatchParams.from_params(params)
        if self._matches is not None and match_params.class_ids == _POOLED_CATEGORY_IDS:
            return match_params._replace(class_ids=self._matches.params.class_ids)
        return match_params

    def _compute_matches(self, params: MatchParams) -> tuple[CocoMatches, list[str]]:
        """Run the pipeline, and return the matches and the warning messages."""
        if self.cocoGt is None or self.cocoDt is None:
            name = "cocoGt" if self.cocoGt is None else "cocoDt"
            detail = f"{name} is None. Set cocoGt and cocoDt before evaluate()."
            raise InputError("invalid_option", detail)
        messages: WarningMessages = {}
        interpretation = load_coco_inputs(self.cocoGt, self.cocoDt, params, messages)
        scored = score_with_params(interpretation, params)
        messages |= collect_warnings(scored, "evalsvc.evaluate(ground_truth, predictions, {})")
        if params.class_agnostic and params.iou_type == "keypoints":
            messages["pooled_keypoints"] = (
                "Keypoints are evaluated with params.useCats=0; pycocotools would match none."
            )
        return build_matches(scored.run, params), list(messages.values())


def _emit_warning(messages: list[str]) -> None:
    if messages:
        warnings.warn(" ".join(messages), stacklevel=3)
