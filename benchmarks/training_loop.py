"""Time all `update` and `compute` calls of one epoch.

As a script, this compares evalsvc with torchmetrics on tensors, and so requires torch.
"""

import argparse
import json
from functools import partial

import numpy as np
lazy import torch
lazy from torchmetrics.detection import MeanAveragePrecision

import evalsvc
from api_tests.support.records import to_image_records
from benchmarks.harness import PROJECT_NAME, get_workload, prepare_peer_task, time_tasks
from benchmarks.peers import PEERS

BATCH_SIZE = 16


def build_batches(workload, convert=np.asarray):
    """Return `workload` as (outputs, targets) batches, with `convert` applied to each array."""
    ground_truth = json.loads(workload.ground_truth.read_bytes())
    record_lists = json.loads(workload.predictions.read_bytes()), ground_truth["annotations"]
    outputs, targets = (
        [
            {name: convert(value) for name, value in record.items()}
            for record in to_image_records(ground_truth, rows, ids=False)
        ]
        for rows in record_lists
    )
    starts = range(0, len(targets), BATCH_SIZE)
    return [
        (outputs[start : start + BATCH_SIZE], targets[start : start + BATCH_SIZE])
        for start in starts
    ]


def run_epoch(metric_class, batches):
    """Update a new `metric_class` instance with `batches`, and return the 12 COCO metrics."""
    metric = metric_class(box_format="xywh")
    for outputs, targets in batches:
        metric.update(outputs, targets)
    return [float(value) for value in list(metric.compute().values())[:12]]


def prepare_training_loop(workload, url):
    """Return tasks that run an epoch, or a peer on loaded ground truth and one N x 7 array."""
    return {
        PROJECT_NAME: partial(run_epoch, evalsvc.MeanAveragePrecision, build_batches(workload))
    } | {
        name: prepare_peer_task("array", name, workload.ground_truth, workload.predictions)
        for name in PEERS
    }


def main():
    """Print the epoch time of evalsvc and of torchmetrics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="coco")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    batches = build_batches(get_workload(args.shape), torch.from_numpy)
    metric_classes = {
        PROJECT_NAME: evalsvc.MeanAveragePrecision,
        "torchmetrics": MeanAveragePrecision,
    }
    tasks = {
        name: partial(run_epoch, metric_class, batches)
        for name, metric_class in metric_classes.items()
    }
    # The results differ, because torchmetrics uses float32 thresholds.
    seconds = time_tasks(tasks, args.repeats, check_results=False)
    for name, duration in seconds.items():
        print(f"{name}: {duration * 1e3:,.0f} ms, {duration / seconds[PROJECT_NAME]:.0f}x evalsvc")


if __name__ == "__main__":
    main()
