import csv

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import evalsvc
from api_tests.support.codes import make_ground_truth
from api_tests.support.reference import run_pycocotools, to_coco_stats
from api_tests.support.scenes import get_finding_codes, load_example

GROUND_TRUTH, PREDICTIONS = load_example()
EXPECTED = run_pycocotools(GROUND_TRUTH, PREDICTIONS).stats.tolist()
ROWS = np.array([[r["image_id"], *r["bbox"], r["score"], r["category_id"]] for r in PREDICTIONS])
COLUMN_NAMES = ["image_id", "x", "y", "w", "h", "score", "label"]


@pytest.mark.parametrize(
    "table",
    [pa.Table.from_pylist(PREDICTIONS), pl.DataFrame(PREDICTIONS), ROWS, ROWS.astype(">f8")],
    ids=["arrow", "polars", "array", "big-endian"],
)
def test_reads_in_memory_tables(table):
    assert to_coco_stats(evalsvc.evaluate(GROUND_TRUTH, table).summary) == EXPECTED


@pytest.mark.parametrize("images", [[], [1, 2]])
def test_table_without_boxes_reports_no_predictions(images):
    table = pa.table({name: [None] * len(images) for name in COLUMN_NAMES} | {"image_id": images})
    assert get_finding_codes(evalsvc.evaluate(GROUND_TRUTH, table)) == ["no_predictions"]


def test_loaded_predictions_do_not_alias_input_arrays():
    columns = {name: np.array([r[name] for r in PREDICTIONS]) for name in PREDICTIONS[0]}
    ground_truth = evalsvc.load_ground_truth(GROUND_TRUTH)
    loaded = evalsvc.load_predictions(columns, ground_truth)
    for column in columns.values():
        column[:] = 0
    assert to_coco_stats(evalsvc.evaluate(ground_truth, loaded, min_score=0).summary) == EXPECTED


def test_rejects_list_column_as_ids():
    with pytest.raises(evalsvc.InputError, match=r"row 0: image_id is \[1\]; expected an integer"):
        evalsvc.evaluate(GROUND_TRUTH, pa.Table.from_pylist([PREDICTIONS[0] | {"image_id": [1]}]))


def test_reads_large_cell_and_rejects_unclosed_quote():
    lines = [",".join([*COLUMN_NAMES, "note"]), *(",".join(map(str, row)) for row in ROWS.tolist())]
    lines[5] += ',"' + "1, " * 60_000 + '"'
    assert (
        to_coco_stats(evalsvc.evaluate(GROUND_TRUTH, "\n".join(lines).encode()).summary) == EXPECTED
    )
    unclosed_quote_csv = "\n".join([lines[0], '1,1,1,2,2,1,1,"open', "1,1,1,2,2,1,1,shut"])
    with pytest.raises(evalsvc.InputError, match="not valid CSV"):
        evalsvc.evaluate(GROUND_TRUTH, unclosed_quote_csv.encode())


def test_reads_field_above_csv_field_size_limit():
    header = "file_name,class,xmin,ymin,xmax,ymax,score,mask\n"
    rows = f"a.jpg,cat,10,10,30,30,0.9,{'7' * 200_000}\na.jpg,cat,50,50,60,60,0.1\n"
    report = evalsvc.evaluate(make_ground_truth(), (header + rows).encode())
    assert (report.summary.ar_100, report.classes[0].predictions) == (1, 2)
    assert csv.field_size_limit() == 131_072
