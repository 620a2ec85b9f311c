"""Pushing, converting and repairing the files of a dataset version."""

import json
import shutil
from pathlib import Path

import pytest

import evalsvc
from api_tests.support.codes import assert_rejected, run_cli_or_raise
from api_tests.support.command import run_cli
from api_tests.support.scenes import get_finding_codes, make_triangle_mask_example
from api_tests.support.servers import on_both_stores
from api_tests.support.service import build_environment, to_bytes
from api_tests.support.stores import flip_bit, list_blob_prefixes, push_content, run_before_call
from evalsvc.errors import CorruptDataError, LimitError, NotFoundError, StorageError
from evalsvc.schemas.runs import PushOptions, StoredOptions
from evalsvc.server.services import datasets, version_files
from evalsvc.server.services import store as store_module
from evalsvc.server.services.integrity.store_check import check_blobs
from evalsvc.server.services.integrity.stored_files import compute_version_id
from evalsvc.server.settings import Settings

FIXTURES = Path(__file__).with_name("fixtures")
GROUND_TRUTH, PREDICTIONS = map(to_bytes, make_triangle_mask_example())
APPLIED_OPTIONS = {"gt_box_format": "xywh", "gt_format": "coco"}


@pytest.fixture
def local_store(tmp_path, store_settings, monkeypatch):
    monkeypatch.setattr(store_module, "_ORPHAN_GRACE_SECONDS", 0)
    for name, value in build_environment(data_dir=tmp_path, **store_settings).items():
        monkeypatch.setenv(name, value)
    store = store_module.Store(Settings())
    yield store
    store.database.engine.dispose()


def add_legacy_version(store, id_revision=None, **values):
    """Store GROUND_TRUTH as 0.2.0 did, and return its row."""
    row = {
        "name": "val",
        "version": compute_version_id(GROUND_TRUTH, APPLIED_OPTIONS, id_revision),
        "options": APPLIED_OPTIONS,
        "reader_revision": 2,
        "created_at": 0,
        "findings": [{"code": "as_pushed", "message": "From the release that stored it."}],
        **version_files.count_labels(evalsvc.load_ground_truth(GROUND_TRUTH)),
        **values,
    }
    files = {"ground_truth": GROUND_TRUTH}
    store.save_blobs_and_row("datasets", files, row, store.catalog.add_version)
    return store.catalog.get_version("val")


def evaluate_masks(store, version=None):
    options = StoredOptions(iou_type="segm", version=version)
    return datasets.evaluate_on_dataset(store, "val", memoryview(PREDICTIONS), options)


def assert_evaluates_correctly(store, version=None):
    expected = evalsvc.evaluate(GROUND_TRUTH, PREDICTIONS, iou_type="segm")
    assert evaluate_masks(store, version).summary == expected.summary


def assert_store_is_intact(store):
    store.collect_garbage(skip_grace_period=True)
    assert [each for each in check_blobs(store) if each.error_message] == []
    assert list_blob_prefixes(store) == {
        row["folder"] for row in store.catalog.list_versions("val")
    }


def is_converted(store):
    return not store.catalog.list_unconverted_versions()


def raise_error(error):
    def raise_on_call(*_, **__):
        raise error

    return raise_on_call


def disable_readers(monkeypatch):
    fail = raise_error(AssertionError("a reader ran"))
    monkeypatch.setattr(version_files, "read_legacy_ground_truth", fail)
    for name in ("evaluation.inputs.read_annotations", "formats.coco.shapes.map_records"):
        monkeypatch.setattr(f"evalsvc.{name}", fail)


def change_todays_reader(monkeypatch, crowd_row):
    """Make the readers of a push flag one more annotation as a crowd."""

    def read_other_labels(content, _options):
        document = json.loads(bytes(content))
        document["annotations"][crowd_row]["iscrowd"] = 1
        return evalsvc.load_ground_truth(to_bytes(document))

    monkeypatch.setattr(datasets, "to_ground_truth", read_other_labels)


def find_blob(store, name, version=None):
    return store.blobs._root / store.catalog.get_version("val", version)["folder"] / name


@pytest.mark.parametrize("is_legacy", [False, True])
def test_stored_version_loads_without_readers(local_store, monkeypatch, is_legacy):
    if is_legacy:
        datasets.load_ground_truth(local_store, add_legacy_version(local_store))
    else:
        push_content(local_store, GROUND_TRUTH)
    expected = evalsvc.load_ground_truth(GROUND_TRUTH).load_shapes("segm").annotations.shapes
    find_blob(local_store, "ground_truth").unlink()
    disable_readers(monkeypatch)
    loaded = datasets.load_ground_truth(local_store, local_store.catalog.get_version("val"))
    assert loaded.load_shapes("segm").annotations.shapes.area.tolist() == expected.area.tolist()


@on_both_stores
def test_first_use_converts_and_keeps_id_findings_and_upload(local_store):
    before = add_legacy_version(local_store)
    first_report = evaluate_masks(local_store)
    after = local_store.catalog.get_version("val")
    assert is_converted(local_store)
    assert evaluate_masks(local_store) == first_report
    assert "as_pushed" in get_finding_codes(first_report)
    assert after["version"] == before["version"]
    assert local_store.blobs.read_blob(after["folder"], "ground_truth") == GROUND_TRUTH
    assert_store_is_intact(local_store)


@on_both_stores
@pytest.mark.parametrize("method", ["read_blob", "write_blobs"])
def test_concurrent_conversions_store_one_copy(local_store, method):
    add_legacy_version(local_store)
    run_before_call(local_store.blobs, method, lambda: assert_evaluates_correctly(local_store))
    assert_evaluates_correctly(local_store)
    assert is_converted(local_store)
    assert_store_is_intact(local_store)


@on_both_stores
def test_conversion_during_deletion_leaves_no_blobs(local_store):
    version = add_legacy_version(local_store)
    run_before_call(
        local_store.blobs,
        "write_blobs",
        lambda: datasets.delete_dataset(local_store, "val", with_runs=True),
    )
    assert len(datasets.load_ground_truth(local_store, version).images) == version["images"]
    local_store.collect_garbage(skip_grace_period=True)
    assert list_blob_prefixes(local_store) == set()
    with pytest.raises(NotFoundError):
        datasets.load_ground_truth(local_store, version)


@pytest.mark.parametrize("step", ["replace_version_blobs", "delete_blobs"])
def test_crash_during_conversion_loses_nothing(local_store, monkeypatch, step):
    version = add_legacy_version(local_store)
    with monkeypatch.context() as patch:
        if step == "replace_version_blobs":
            patch.setattr(local_store.catalog, step, raise_error(SystemExit()))
        # A process that has crashed deletes nothing.
        for method in ("delete_orphans", "_delete_blobs"):
            patch.setattr(local_store, method, raise_error(SystemExit()))
        with pytest.raises(SystemExit):
            datasets.load_ground_truth(local_store, version)
    assert len(list_blob_prefixes(local_store)) == 2
    assert_store_is_intact(local_store)
    assert_evaluates_correctly(local_store)
    assert is_converted(local_store)


@pytest.mark.parametrize(
    ("owner", "method"), [("blobs", "write_blobs"), ("database", "execute_statement")]
)
def test_version_loads_if_conversion_cannot_write(local_store, monkeypatch, owner, method):
    add_legacy_version(local_store)
    error = StorageError("storage_failed", "The disk is full.")
    with monkeypatch.context() as patch:
        patch.setattr(getattr(local_store, owner), method, raise_error(error))
        assert_evaluates_correctly(local_store)
    assert not is_converted(local_store)
    assert_store_is_intact(local_store)


def test_backup_in_progress_keeps_the_unconverted_upload(local_store):
    version = add_legacy_version(local_store)
    local_store.acquire_gc_lock(seconds=1000)
    assert_evaluates_correctly(local_store)
    assert local_store.blobs.read_blob(version["folder"], "ground_truth") == GROUND_TRUTH
    local_store.release_gc_lock()
    assert list_blob_prefixes(local_store).isdisjoint({version["folder"]})


@pytest.mark.parametrize("count", ["images", "classes", "objects"])
def test_conversion_rejects_other_counts(local_store, count):
    version = add_legacy_version(local_store, **{count: 999})["version"]
    with pytest.raises(CorruptDataError, match=f"had {count}=999") as raised:
        evaluate_masks(local_store)
    assert raised.value.code == "conversion_failed"
    result = run_cli("store", "convert")
    assert (result.exit_code, version in result.stdout) == (1, True)
    assert not is_converted(local_store)
    assert push_content(local_store, GROUND_TRUTH)[0] != version
    assert_evaluates_correctly(local_store)


def test_first_version_of_a_file_has_the_id_of_earlier_releases(local_store):
    expected = compute_version_id(GROUND_TRUTH, APPLIED_OPTIONS)
    assert push_content(local_store, GROUND_TRUTH) == (expected, True)


def test_push_finds_the_second_id_that_a_release_gave_a_file(local_store):
    add_legacy_version(local_store, objects=999)
    second = add_legacy_version(local_store, id_revision=2)["version"]
    assert_store_is_intact(local_store)
    assert push_content(local_store, GROUND_TRUTH) == (second, False)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_each_reader_change_creates_one_version(local_store, monkeypatch, is_legacy):
    if is_legacy:
        add_legacy_version(local_store)
    first, is_new = push_content(local_store, GROUND_TRUTH)
    assert is_new != is_legacy
    version_ids = {first}
    for crowd_row in (0, 1):
        with monkeypatch.context() as patch:
            change_todays_reader(patch, crowd_row)
            version, is_new = push_content(local_store, GROUND_TRUTH)
            assert is_new
            assert push_content(local_store, GROUND_TRUTH) == (version, False)
        version_ids.add(version)
    assert len(version_ids) == 3
    assert_evaluates_correctly(local_store, first)
    assert push_content(local_store, GROUND_TRUTH) == (first, False)
    assert_store_is_intact(local_store)


@pytest.mark.parametrize("name", ["ground_truth", "ground_truth.npz"])
def test_converted_version_is_repaired_with_its_own_labels(local_store, monkeypatch, name):
    version = add_legacy_version(local_store)["version"]
    assert_evaluates_correctly(local_store)
    flip_bit(find_blob(local_store, name))
    change_todays_reader(monkeypatch, crowd_row=0)
    assert push_content(local_store, GROUND_TRUTH)[0] != version
    assert_evaluates_correctly(local_store, version)
    assert_store_is_intact(local_store)


def test_corrupt_columns_are_not_replaced_with_other_labels(local_store, monkeypatch):
    version, _ = push_content(local_store, GROUND_TRUTH)
    flip_bit(find_blob(local_store, "ground_truth.npz"))
    change_todays_reader(monkeypatch, crowd_row=0)
    assert push_content(local_store, GROUND_TRUTH)[0] != version
    with pytest.raises(CorruptDataError, match=r"ground_truth\.npz is corrupt"):
        evaluate_masks(local_store, version)


def test_corrupt_legacy_upload_is_not_converted_until_pushed_again(local_store):
    version = add_legacy_version(local_store)["version"]
    flip_bit(find_blob(local_store, "ground_truth"))
    with pytest.raises(CorruptDataError, match="ground_truth is corrupt"):
        evaluate_masks(local_store)
    assert push_content(local_store, GROUND_TRUTH) == (version, False)
    assert_evaluates_correctly(local_store)


def test_push_of_boxes_only_is_reported_and_can_be_replaced(local_store):
    dataset, _ = datasets.push_dataset_version(
        local_store, "val", memoryview(GROUND_TRUTH), PushOptions(), boxes_only=True
    )
    assert "too_large_for_memory" in get_finding_codes(dataset)
    with pytest.raises(LimitError, match="push it again"):
        evaluate_masks(local_store)
    assert push_content(local_store, GROUND_TRUTH)[1]
    assert_evaluates_correctly(local_store)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_command_converts_every_version_of_a_released_store(release, tmp_path):
    data = shutil.copytree(FIXTURES / release / "sqlite", tmp_path / "data")
    shutil.unpack_archive(data / "blobs.tar.xz", data, filter="data")
    env = {"EVALSVC_DATA_DIR": str(data)}
    uploads = sorted(path.read_bytes() for path in data.glob("blobs/*/*/ground_truth"))
    assert_rejected(lambda: run_cli_or_raise("store", "convert", env=env), "older_store", "serve")
    store_module.Store(Settings(data_dir=data))
    for count in (len(uploads), 0):
        result = run_cli("store", "convert", env=env)
        assert (result.exit_code, result.stdout) == (0, f"Converted {count} versions; 0 failed.\n")
    run_cli_or_raise("store", "release", env=env)
    assert sorted(path.read_bytes() for path in data.glob("blobs/*/*/ground_truth")) == uploads
    assert len(list(data.glob("blobs/*/*/ground_truth.npz"))) == len(uploads)
    assert run_cli("store", "check", env=env).exit_code == 0
