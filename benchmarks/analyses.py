"""Time each analysis and hotcoco's equivalent, and measure its memory: analyses.py [SHAPE]"""

import sys
import tracemalloc
from functools import partial

import evalsvc
from benchmarks.harness import get_workload, prepare_peer_task, start_table, time_tasks
from evalsvc.analysis.registry import run_analyses
from evalsvc.evaluation.pipeline import run_evaluation
from evalsvc.schemas.option_types import RUN_ANALYSES


def main(shape="coco"):
    """Print the time and peak allocation of each run analysis on the workload `shape`."""
    workload = get_workload(shape)
    options = evalsvc.Options(nms_values=[0.5], slice_by=["width"])
    ground_truth = evalsvc.load_ground_truth(workload.ground_truth)
    predictions = evalsvc.load_predictions(workload.predictions, ground_truth)
    run = run_evaluation(ground_truth, predictions, options).run
    prepare = partial(
        prepare_peer_task, "analysis", "hotcoco", workload.ground_truth, workload.predictions
    )
    slices = {}
    for image_index, width in ground_truth.image_attributes["width"].items():
        slices.setdefault(width, []).append(ground_truth.images.ids[image_index])
    peer_tasks = {
        "errors": prepare(method="tide_errors"),
        "confusion": prepare(method="confusion_matrix"),
        "calibration": prepare(method="calibration"),
        "images": prepare(method="image_diagnostics"),
        "label_errors": prepare(method="image_diagnostics"),
        "slices": prepare(method="slice_by", arguments=[slices]),
    }
    add_row = start_table("Analysis", "ms", "Ratio to engine", "hotcoco, ms", "Added MB")
    for name in RUN_ANALYSES:
        run_analysis = partial(run_analyses, run, [name], options)
        tasks = {
            "analysis": run_analysis,
            "engine": partial(evalsvc.evaluate, ground_truth, predictions),
        }
        seconds = time_tasks(
            tasks | ({"peer": peer_tasks[name]} if name in peer_tasks else {}),
            5,
            check_results=False,
        )
        tracemalloc.start()
        run_analysis()
        peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        peer_ms = f"{seconds['peer'] * 1e3:,.0f}" if name in peer_tasks else ""
        ratio = seconds["analysis"] / seconds["engine"]
        add_row(
            name, f"{seconds['analysis'] * 1e3:,.0f}", f"{ratio:.1f}", peer_ms, f"{peak_mb:,.0f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
