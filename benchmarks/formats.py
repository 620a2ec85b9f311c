"""Time each prediction format, and the diagnosis, relative to COCO JSON on the `coco` workload."""

import gzip
import json
from compression import zstd
from functools import partial

import evalsvc
from api_tests.support.service import to_bytes
from api_tests.support.writers import FormatWriter, zip_files
from benchmarks.harness import get_workload, start_table, time_tasks
from evalsvc.engine.protocols.registry import resolve_scoring
from evalsvc.evaluation.pipeline import match_and_summarize


def main():
    """Check that all formats give the same mAP, then print the time of each."""
    workload = get_workload("coco")
    ground_truth, results = workload.ground_truth.read_bytes(), workload.predictions.read_bytes()
    writer = FormatWriter(json.loads(ground_truth), json.loads(results))
    formats = {
        "COCO results": (results, {}),
        "COCO results, gzip": (gzip.compress(results, 6), {}),
        "COCO results, zstd": (zstd.compress(results), {}),
        "COCO document": (to_bytes(writer.to_coco_document()), {}),
        "Ultralytics": (to_bytes(writer.to_ultralytics()), {}),
        "Per-image JSON": (to_bytes(writer.to_per_image_records()), {}),
        "Darknet": (to_bytes(writer.to_darknet()), {}),
        "CrowdHuman": (writer.to_odgt(), {}),
        "JSON table": (to_bytes(writer.to_json_table()), {}),
        "JSON Lines": (writer.to_json_lines(), {}),
        "CSV": (writer.to_csv().encode(), {}),
        "Parquet": (writer.to_parquet(), {}),
        "YOLO text, zip": (zip_files(writer.to_yolo()), {"class_map": "position"}),
        "Per-image text, zip": (zip_files(writer.to_text()), {"box_format": "xyxy"}),
        "YOLO polygons, zip": (zip_files(writer.to_yolo_polygons()), {"class_map": "position"}),
        "KITTI, zip": (zip_files(writer.to_kitti()), {}),
        "VisDrone, zip": (zip_files(writer.to_visdrone()), {}),
        "MOTChallenge": (writer.to_mot(), {"join_images": "id"}),
        "VOC results, zip": (zip_files(writer.to_voc_results()), {}),
    }
    del writer

    def compute_map(content, options):
        return evalsvc.evaluate(ground_truth, content, **options).summary.map

    tasks = {name: partial(compute_map, *arguments) for name, arguments in formats.items()}
    if any(abs(task() - tasks["COCO results"]()) > 1e-6 for task in tasks.values()):
        raise SystemExit("The mAP of a format differs from that of COCO results by more than 1e-6.")
    predictions = evalsvc.load_predictions(results, ground_truth)
    scored = match_and_summarize(predictions.interpretation, resolve_scoring(evalsvc.Options()))
    tasks["Diagnosis alone"] = scored.diagnose_options

    seconds = time_tasks(tasks, 5, check_results=False)
    add_row = start_table("Predictions", "ms", "Ratio to COCO results")
    for name, duration in seconds.items():
        add_row(name, f"{duration * 1e3:,.0f}", f"{duration / seconds['COCO results']:.2f}x")


if __name__ == "__main__":
    main()
