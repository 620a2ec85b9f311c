"""Adapters that call each peer evaluator through its fastest API, with evalsvc's option names.

This file runs under Python 3.14, the latest for which all of them have wheels, so it imports
nothing from this project. It has two modes:

    peers.py NAME GT PREDICTIONS OPTIONS   evaluate once, as a fresh process
    peers.py                               serve `harness.prepare_peer_task` on standard input
"""

import io
import json
import os
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache, partial
from importlib import import_module
from pathlib import Path


def read_array(predictions):
    """Return a COCO results file as an N x 7 array."""
    records = json.loads(predictions.read_bytes())
    rows = [[r["image_id"], *r["bbox"], r["score"], r["category_id"]] for r in records]
    return import_module("numpy").array(rows, "float64")


class CocoApiPeer:
    """Adapts a peer whose `module` has the pycocotools interface."""

    def __init__(self, module):
        self.module = module

    def load_inputs(self, ground_truth, predictions, protocol="coco", **_):
        """Return the `COCO` objects for the `ground_truth` and `predictions` paths."""
        with redirect_stdout(io.StringIO()):
            module = import_module(self.module)
            coco = module.COCO(str(ground_truth))
            if (protocol, self.module) == ("lvis", "hotcoco"):
                # LVISResults applies max detections while loading.
                return coco, module.LVISResults(coco, str(predictions))
            return coco, coco.loadRes(str(predictions))

    def compute_stats(
        self, inputs, iou_type="bbox", protocol="coco", iou_thresholds=None, max_detections=None
    ):
        """Evaluate `inputs`, the result of `load_inputs`, and return the summary values."""
        keywords = {"lvis_style": True} if protocol == "lvis" else {}
        with redirect_stdout(io.StringIO()):
            evaluation = import_module(self.module).COCOeval(*inputs, iou_type, **keywords)
            if iou_thresholds:
                evaluation.params.iouThrs = import_module("numpy").array(iou_thresholds)
            if max_detections:
                evaluation.params.maxDets = max_detections
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return [float(value) for value in evaluation.stats]

    def evaluate_records(self, ground_truth, records):
        """Return the summary values for a `ground_truth` path and a list of result dicts."""
        with redirect_stdout(io.StringIO()):
            coco = import_module(self.module).COCO(str(ground_truth))
            return self.compute_stats((coco, coco.loadRes(records)))

    def evaluate_files(self, ground_truth, predictions, **options):
        """Return the summary values for the `ground_truth` and `predictions` paths."""
        return self.compute_stats(self.load_inputs(ground_truth, predictions, **options), **options)


class VernierPeer:
    """Adapts vernier, for boxes with default options."""

    def load_inputs(self, ground_truth, predictions):
        """Return the dataset and an N x 7 array for the `ground_truth` and `predictions` paths."""
        from vernier.instance import CocoDataset

        return CocoDataset.from_json(ground_truth.read_bytes()), read_array(predictions)

    def compute_stats(self, inputs):
        """Evaluate `inputs`, a (ground truth, predictions) pair, and return the summary values."""
        from vernier.instance import Evaluator

        summary = Evaluator(parity_mode="strict").evaluate(*inputs, num_threads=os.cpu_count())
        return [float(value) for value in summary.stats]

    def evaluate_files(self, ground_truth, predictions):
        """Return the summary values for the `ground_truth` and `predictions` paths."""
        return self.compute_stats((ground_truth.read_bytes(), predictions.read_bytes()))


PEERS = {
    "ultrafast-pycocotools": CocoApiPeer("ultrafast_pycocotools"),
    "hotcoco": CocoApiPeer("hotcoco"),
    "vernier": VernierPeer(),
}


def prepare_loaded(name, ground_truth, predictions, **options):
    """Return a task in which peer `name` evaluates preloaded inputs."""
    peer = PEERS[name]
    return partial(
        peer.compute_stats, peer.load_inputs(ground_truth, predictions, **options), **options
    )


def prepare_files(name, ground_truth, predictions, **options):
    """Return a task in which peer `name` reads and evaluates both files."""
    return partial(PEERS[name].evaluate_files, ground_truth, predictions, **options)


def prepare_records(name, ground_truth, predictions):
    """Return a task in which peer `name` evaluates a list of result dicts."""
    return partial(PEERS[name].evaluate_records, ground_truth, json.loads(predictions.read_bytes()))


def prepare_array(name, ground_truth, predictions):
    """Return a task in which peer `name` evaluates an N x 7 array on preloaded ground truth."""
    peer, rows = PEERS[name], read_array(predictions)
    dataset, _ = peer.load_inputs(ground_truth, predictions)
    if isinstance(peer, VernierPeer):
        return partial(peer.compute_stats, (dataset, rows))
    return lambda: peer.compute_stats((dataset, dataset.loadRes(rows)))


def prepare_bootstrap(name, ground_truth, *predictions, resamples):
    """Return a task in which peer `name` bootstraps the AP difference of two matched runs."""
    evaluations = [match_boxes(name, ground_truth, path) for path in predictions]
    compare = import_module(name).compare
    return lambda: [compare(*evaluations, n_bootstrap=resamples)["deltas"]["AP"]]


def prepare_analysis(name, ground_truth, predictions, *, method, arguments=()):
    """Return a task that calls `method` with `arguments` on peer `name`'s matched evaluation."""
    analyze = getattr(match_boxes(name, ground_truth, predictions), method)

    def run_analysis():
        analyze(*arguments)  # the result is not compared

    return run_analysis


@cache
def match_boxes(name, ground_truth, predictions):
    """Return peer `name`'s `COCOeval` for the two paths, after `evaluate()`."""
    evaluation = import_module(name).COCOeval(
        *PEERS[name].load_inputs(ground_truth, predictions), "bbox"
    )
    evaluation.evaluate()
    return evaluation


def serve_requests():
    """Handle one JSON request per input line: prepare its `task`, or run the task at `index`."""
    from importlib.metadata import version  # Imported here to keep it out of cold-start timings.

    responses = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the peers print summaries
    warnings.filterwarnings("ignore", "hotcoco: ")
    tasks = [lambda: {name: version(name) for name in PEERS}]
    for request in map(json.loads, sys.stdin):
        if "task" in request:
            prepare = globals()[f"prepare_{request['task']}"]
            tasks.append(
                prepare(request["name"], *map(Path, request["paths"]), **request["options"])
            )
            response = len(tasks) - 1
        else:
            response = tasks[request["index"]]()
        print(json.dumps(response), file=responses, flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        serve_requests()
    else:
        name, ground_truth, predictions, options = sys.argv[1:]
        print(
            PEERS[name].evaluate_files(Path(ground_truth), Path(predictions), **json.loads(options))
        )
