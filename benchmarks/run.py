"""Print the time of evalsvc and of the fastest peer, as a Markdown table."""

import argparse
import json
import os
import platform
import sys
from functools import partial
from importlib.metadata import version
from itertools import count

import httpx
import polars as pl

import evalsvc
from benchmarks import training_loop
from benchmarks.harness import (
    LARGE_SHAPES,
    PEER_COMMAND,
    PROJECT_NAME,
    get_peer_versions,
    get_workload,
    prepare_peer_task,
    run_curl,
    run_json_command,
    start_service,
    start_table,
    stop_peer_process,
    time_tasks,
    to_coco_stats,
)
from benchmarks.make_workload import VARIANTS
from benchmarks.peers import PEERS, read_array

MASK_AND_KEYPOINT_SHAPES = ["coco-segm", "coco-keypoints"]
VARIANT_SHAPES = [f"coco+{variant}" for variant in VARIANTS]
# hotcoco's time for 1,000 resamples is extrapolated from _PEER_RESAMPLES, excluding setup.
_PEER_RESAMPLES, _SETUP_TASK = 20, "setup"


def prepare_engine(workload, url):
    """Return tasks that evaluate preloaded ground truth and predictions."""
    iou_type, options = workload.options.get("iou_type", "bbox"), workload.options
    ground_truth = evalsvc.load_ground_truth(workload.ground_truth, iou_type)
    predictions = evalsvc.load_predictions(workload.predictions, ground_truth, iou_type)
    return {
        PROJECT_NAME: lambda: to_coco_stats(
            evalsvc.evaluate(ground_truth, predictions, **options).summary
        )
    } | {
        name: prepare_peer_task("loaded", name, *files, **options)
        for name, files in select_peers(workload)
    }


def prepare_one_call(workload, url):
    """Return tasks that post both files to `url`, or start a peer process on them."""
    files = [
        "-F",
        f"ground_truth=@{workload.ground_truth}",
        "-F",
        f"predictions=@{workload.predictions}",
    ]
    route = f"{url}/v1/evaluate?{httpx.QueryParams(workload.options)}"
    return {
        PROJECT_NAME: lambda: to_coco_stats(run_curl(*files, route)["summary"])
    } | prepare_cold_peers(workload)


def prepare_python(workload, url):
    """Return tasks that evaluate both files in a running Python process."""
    evaluate = partial(
        evalsvc.evaluate, workload.ground_truth, workload.predictions, **workload.options
    )
    return {PROJECT_NAME: lambda: to_coco_stats(evaluate().summary)} | prepare_warm_peers(workload)


def prepare_python_dicts(workload, url):
    """Return tasks that evaluate predictions in a list of dicts, as most scripts collect them."""
    records = json.loads(workload.predictions.read_bytes())
    return {
        PROJECT_NAME: lambda: to_coco_stats(
            evalsvc.evaluate(workload.ground_truth, records).summary
        )
    } | {
        name: prepare_peer_task("records", name, workload.ground_truth, workload.predictions)
        for name in PEERS
        if name != "vernier"
    }


def prepare_command(workload, url):
    """Return tasks that evaluate both files in a new process."""
    arguments = [
        sys.executable,
        "-m",
        "evalsvc",
        "evaluate",
        workload.ground_truth,
        workload.predictions,
        "--json",
    ]
    for name, value in httpx.QueryParams(workload.options).multi_items():
        arguments += [f"--{name.replace('_', '-')}", value]
    return {
        PROJECT_NAME: lambda: to_coco_stats(run_json_command(*arguments)["summary"])
    } | prepare_cold_peers(workload)


def prepare_post(workload, url, route="evaluate", predictions=None, *, is_stored=False):
    """Return a task that posts `predictions` (by default the workload's) to a dataset's `route`.

    Uploads the ground truth first, unless `is_stored`.
    """
    dataset = f"{url}/v1/datasets/{workload.name}"
    if not is_stored:
        run_curl("--upload-file", workload.ground_truth, dataset)
    upload = ["-X", "POST", "--upload-file", predictions or workload.predictions]
    route = f"{dataset}/{route}?{httpx.QueryParams(workload.options)}"
    return lambda: to_coco_stats(run_curl(*upload, route)["summary"])


def prepare_ci_step(workload, url):
    """Return tasks that post JSON predictions to a stored dataset, or run a warm peer."""
    return {PROJECT_NAME: prepare_post(workload, url)} | prepare_warm_peers(workload)


def prepare_ci_step_parquet(workload, url):
    """Return the tasks of `prepare_ci_step`, with evalsvc's predictions in Parquet."""
    path = workload.predictions.with_suffix(".parquet")
    pl.read_json(workload.predictions).write_parquet(path)
    return {PROJECT_NAME: prepare_post(workload, url, predictions=path)} | prepare_warm_peers(
        workload
    )


def prepare_ci_step_arrays(workload, url):
    """Return the tasks of `prepare_ci_step`, with evalsvc's predictions in an N x 7 array."""
    client = evalsvc.Client(url)
    client.push(workload.name, workload.ground_truth)
    rows = read_array(workload.predictions)
    return {
        PROJECT_NAME: lambda: to_coco_stats(client.evaluate(workload.name, rows).summary)
    } | prepare_warm_peers(workload)


def prepare_store(workload, url):
    """Return tasks that evaluate predictions with and without storing a run."""
    return {
        PROJECT_NAME: prepare_post(workload, url, "runs"),
        "evaluation only": prepare_post(workload, url),
    }


def prepare_small_request(workload, url):
    """Return tasks that post predictions over a persistent connection, or run a warm peer."""
    client, body = httpx.Client(base_url=f"{url}/v1/datasets"), workload.predictions.read_bytes()
    client.put(workload.name, content=workload.ground_truth.read_bytes())
    post = partial(client.post, f"{workload.name}/evaluate", content=body)
    return {PROJECT_NAME: lambda: to_coco_stats(post().json()["summary"])} | prepare_warm_peers(
        workload
    )


def prepare_gate(workload, url):
    """Return tasks that bootstrap two matched runs and return their mAP difference."""
    client, files = evalsvc.Client(url), (workload.predictions, workload.get_degraded_predictions())
    client.push(workload.name, workload.ground_truth)
    baseline_id, candidate_id = (client.submit(workload.name, file).id for file in files)
    rules = [{"metric": name, "max_drop": 0} for name in ("map", "class_ap")]
    seeds = count()

    def run_gate():
        # A new seed each time, so that no stored verdict or bootstrap sample is reused.
        return [
            client.gate(candidate_id, baseline_id, rules, seed=next(seeds)).checks[0].difference
        ]

    prepare = partial(prepare_peer_task, "bootstrap", "hotcoco", workload.ground_truth, *files)
    return {
        PROJECT_NAME: run_gate,
        "hotcoco": prepare(resamples=_PEER_RESAMPLES),
        _SETUP_TASK: prepare(resamples=0),
    }


def select_peers(workload):
    """Return the name and input paths of each peer that supports `workload`.

    vernier, never the fastest on large box workloads, is configured only for the default options.
    """
    if workload.shape.endswith("+text-ids"):
        # No peer accepts string IDs, so the peers get the same workload with integer IDs.
        workload = get_workload(workload.shape.removesuffix("+text-ids"))
    return [
        (name, (workload.ground_truth, workload.predictions))
        for name in PEERS
        if name != "vernier" or not workload.options
        if name == "hotcoco" or workload.options.get("iou_type") != "obb"
    ]


def prepare_cold_peers(workload):
    """Return a task per peer that evaluates `workload` in a new process."""
    options = json.dumps(workload.options)
    return {
        name: partial(run_json_command, *PEER_COMMAND, name, *files, options)
        for name, files in select_peers(workload)
    }


def prepare_warm_peers(workload):
    """Return a task per peer that evaluates `workload` in the running peer process."""
    return {
        name: prepare_peer_task("files", name, *files, **workload.options)
        for name, files in select_peers(workload)
    }


# Per path: the function that returns its tasks by name, the default shapes and the target speedup.
PATHS = {
    "engine": (prepare_engine, LARGE_SHAPES, 3),
    "engine-others": (
        prepare_engine,
        [*VARIANT_SHAPES, *MASK_AND_KEYPOINT_SHAPES, "coco-lvis"],
        None,
    ),
    "one-call": (prepare_one_call, LARGE_SHAPES, 2),
    "ci-step": (prepare_ci_step, [*LARGE_SHAPES, *VARIANT_SHAPES, "coco-lvis"], 2),
    "ci-step-outlines": (prepare_ci_step, MASK_AND_KEYPOINT_SHAPES, 1.5),
    "ci-step-parquet": (prepare_ci_step_parquet, LARGE_SHAPES, 4),
    "ci-step-arrays": (prepare_ci_step_arrays, ["coco"], 4),
    "store": (prepare_store, ["coco"], 0.5),
    "gate": (prepare_gate, LARGE_SHAPES, 400),
    "small-request": (prepare_small_request, ["tiny"], 0.25),
    "python": (prepare_python, [*LARGE_SHAPES, "coco-lvis"], 2),
    "python-outlines": (prepare_python, MASK_AND_KEYPOINT_SHAPES, 1.5),
    "python-tiny": (prepare_python, ["tiny"], 1),
    "python-dicts": (prepare_python_dicts, ["coco"], 2),
    "oriented-loaded": (prepare_engine, ["aerial"], 2),
    "oriented-files": (prepare_python, ["aerial"], 2),
    "training-loop": (training_loop.prepare_training_loop, ["coco"], 2),
    "command": (prepare_command, ["coco"], 0.75),
}


def main():
    """Time the paths and shapes named on the command line, and print a row for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--shapes", nargs="+")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    environment = f"Python {platform.python_version()}; {os.cpu_count()} cores"
    print(f"{PROJECT_NAME} {version(PROJECT_NAME)} on {environment}")
    print("Peers:", ", ".join(map(" ".join, get_peer_versions().items())))
    add_row = start_table(
        "Path", "Shape", "evalsvc, ms", "Fastest peer", "Peer, ms", "Ratio", "Target"
    )
    with start_service() as service:
        for path in args.paths:
            prepare_tasks, shapes, target = PATHS[path]
            for shape in args.shapes or shapes:
                seconds = time_tasks(prepare_tasks(get_workload(shape), service.url), args.repeats)
                add_row(path, shape, *format_result_cells(seconds, target))
                stop_peer_process()


def format_result_cells(seconds, target):
    """Return the cells that compare evalsvc's `seconds` with the fastest peer's and `target`."""
    evalsvc_seconds = seconds.pop(PROJECT_NAME)
    if (setup_seconds := seconds.pop(_SETUP_TASK, None)) is not None:
        seconds = {
            name: setup_seconds + (total - setup_seconds) * 1000 / _PEER_RESAMPLES
            for name, total in seconds.items()
        }
    peer = min(seconds, key=seconds.get)
    ratio = seconds[peer] / evalsvc_seconds
    verdict = "" if target is None else f"{target}x: {'met' if ratio >= target else 'missed'}"
    return (
        f"{evalsvc_seconds * 1e3:,.1f}",
        peer,
        f"{seconds[peer] * 1e3:,.1f}",
        f"{ratio:.2f}x",
        verdict,
    )


if __name__ == "__main__":
    main()
