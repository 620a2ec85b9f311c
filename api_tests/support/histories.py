"""Predictions of three models in descending quality, and a run history for gate tests."""

import random

import evalsvc
from api_tests.support.scenes import drop_half_of_class, load_example

GROUND_TRUTH, GOOD = load_example()
MID = drop_half_of_class(GOOD, 1)
BAD = drop_half_of_class(MID, 2)
RULES = [{"metric": "map", "max_drop": 0.005}]


def add_box_polygons(records):
    """Return `records` with each box also as a polygon segmentation."""
    corners = (
        (record, x, y, x + w, y + h) for record in records for x, y, w, h in [record["bbox"]]
    )
    return [record | {"segmentation": [[a, b, c, b, c, d, a, d]]} for record, a, b, c, d in corners]


class RemoteHistory:
    """A dataset's run history, accessed through `client`."""

    def __init__(self, client, dataset):
        self.client, self.dataset = client, dataset

    def submit_run(self, predictions, branch, commit, ancestors="", **options):
        """Store a run. Each character of `ancestors` is a commit."""
        labels = {"branch": branch, "commit": commit, "ancestors": list(ancestors)}
        return self.client.submit(self.dataset, predictions, **labels, **options)

    def submit_and_gate(self, *arguments, baseline="main", baseline_model=None, **options):
        """Store a run and gate it, as a CI job does."""
        run = self.submit_run(*arguments, **options)
        return self.client.gate(run.id, baseline, RULES, baseline_model=baseline_model)


def capture_error(call, *arguments, **keywords):
    """Call `call` and return the `EvalsvcError` that it raises."""
    try:
        call(*arguments, **keywords)
    except evalsvc.EvalsvcError as error:
        return error
    raise AssertionError(f"{call} did not raise EvalsvcError")


def jitter_boxes(predictions, seed):
    """Move each box by up to 1e-4 pixels, as inference on a GPU does."""
    rng = random.Random(seed)
    return [
        each | {"bbox": [value + rng.uniform(0, 1e-4) for value in each["bbox"]]}
        for each in predictions
    ]
