"""The DuckDB fast path. Its fallback gives the same results, so only these tests check its use."""

import json
import os
import random
import struct
import subprocess
import sys

import pytest

from api_tests.support.paths import ROOT
from evalsvc.formats.coco.dataset import CocoAnnotation
from evalsvc.formats.coco.results import CocoBoxResult
from evalsvc.formats.json.columns import read_columns
from evalsvc.formats.json.duckdb_reader import DuckDbRecordReader

RECORD = {"image_id": 1, "category_id": 2, "bbox": [1, 2, 3, 4], "score": 0.5}


def read_with_duckdb(records, record_type=CocoBoxResult):
    chunk = memoryview(json.dumps(records).encode())[1:-1]
    [columns] = DuckDbRecordReader(record_type, records[0]).read_chunks([chunk])
    return columns


@pytest.mark.parametrize(
    ("extra", "column"),
    [
        ({}, "bbox"),
        ({"image_id": "frame 1"}, "image_id"),
        ({"is_cut_off": True, "model": {"name": "large"}, "it's": 1}, "score"),
        ({"keypoints": [1, 2, 1]}, "keypoints"),
        ({"segmentation": {"size": [8, 8], "counts": "0P2"}}, "mask_text"),
    ],
)
def test_typical_records_use_fast_path(extra, column):
    assert len(read_with_duckdb([RECORD | extra] * 3)[column]) >= 3


def test_ambiguous_mask_falls_back_only_for_its_chunk(monkeypatch):
    monkeypatch.setattr("evalsvc.formats.json.columns._DUCKDB_MIN_BYTES", 0)
    texts = ["04", "2Nf]]3", "13"]
    records = [RECORD | {"segmentation": {"size": [2, 2], "counts": text}} for text in texts]
    assert read_with_duckdb(records) is None
    monkeypatch.setattr("evalsvc.formats.json.records._CHUNK_BYTES", 50)
    columns = read_columns(json.dumps(records).encode(), CocoBoxResult, "predictions")
    assert columns["mask_text"].tobytes() == "".join(texts).encode()
    assert columns["mask_length"].tolist() == [2, 6, 2]


def test_field_only_in_later_record_causes_fallback():
    assert read_with_duckdb([RECORD, RECORD], CocoAnnotation)
    assert read_with_duckdb([RECORD, RECORD | {"iscrowd": 1}], CocoAnnotation) is None


def test_key_similar_to_absent_field_uses_fast_path():
    assert read_with_duckdb([RECORD, RECORD | {"ignite": 1}], CocoAnnotation)  # as long as "ignore"


@pytest.mark.parametrize("number", [4, -4, 0.5, 1e30])
def test_numeric_rle_counts_cause_fallback(number):
    masks = [{"size": [8, 8], "counts": counts} for counts in ("0P2", number)]
    assert read_with_duckdb([RECORD | {"segmentation": mask} for mask in masks]) is None


def test_floats_round_trip_exactly():
    rng = random.Random(0)
    scores = [struct.unpack("d", rng.randbytes(8))[0] for _ in range(2000)]
    scores = [score for score in scores if score == score] + [rng.random() for _ in range(2000)]
    assert (
        read_with_duckdb([RECORD | {"score": score} for score in scores])["score"].tolist()
        == scores
    )


@pytest.mark.parametrize("later_value", [["cat"], {}, 1.0, True])
def test_value_cast_to_string_causes_fallback(later_value):
    assert (
        read_with_duckdb([RECORD | {"category_id": "cat"}, RECORD | {"category_id": later_value}])
        is None
    )


def test_keys_differing_only_in_case_cause_fallback():
    assert read_with_duckdb([RECORD | {"Score": True, "cut": True, "CUT": False}]) is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is unavailable")
@pytest.mark.slow
def test_a_forked_child_exits_cleanly():
    script = (
        "import os, sys; from api_tests.formats.test_duckdb_reader import *; "
        "read_with_duckdb([RECORD]); "
        "sys.exit(bool(os.waitpid(pid, 0)[1]) if (pid := os.fork()) "
        "else read_with_duckdb([RECORD]) is None)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
