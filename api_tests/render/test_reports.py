import json

from markdown_it import MarkdownIt

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.reference import run_pycocotools
from api_tests.support.scenes import load_example, make_triangle_mask_example
from evalsvc.render.markdown import format_report_markdown
from evalsvc.render.text import format_report_text


def test_text_report_matches_pycocotools_output(capsys):
    run_pycocotools(*load_example()).summarize()
    assert format_report_text(evalsvc.evaluate(*load_example())) == capsys.readouterr().out


def test_markdown_escapes_class_names():
    ground_truth, predictions = load_example()
    ground_truth["categories"][0]["name"] = "<b>a</b> | ![x](y) `c` *d* _e_\n# f"
    html = (
        MarkdownIt()
        .enable("table")
        .render(format_report_markdown(evalsvc.evaluate(ground_truth, predictions)))
    )
    assert r">&lt;b&gt;a&lt;/b&gt; | ![x](y) `c` *d* _e_\n# f</td>" in html


def test_local_report_names_iou_type_and_input_files(tmp_path):
    files = tmp_path / "gt.json", tmp_path / "masks.json"
    for path, document in zip(files, make_triangle_mask_example(), strict=True):
        path.write_text(json.dumps(document))
    stdout = run_cli("evaluate", *files, "--html", tmp_path / "report.html").stdout
    assert "Try: --iou-type segm" in stdout
    page = (tmp_path / "report.html").read_text()
    assert "iou_type=segm" in page
    for output in (stdout, page):
        assert "COCO boxes" in output
        assert "gt.json (60 images, 207 objects)" in output


def test_stored_report_names_dataset_model_and_commit(service, client, http, dataset, tmp_path):
    ground_truth, masks = make_triangle_mask_example()
    version = client.push(dataset, ground_truth).version
    assert client.submit(dataset, masks).findings[0].fix == {"iou_type": "segm"}
    (tmp_path / "masks.json").write_text(json.dumps(masks))
    flags = ["--iou-type", "segm", "--model", "tiny-net", "--commit", "0123456789abcdef"]
    flags += ["--dataset", dataset, "--url", service.url]
    stdout = run_cli("submit", tmp_path / "masks.json", *flags).stdout
    [run] = client.runs(dataset, model="tiny-net")
    for output in (
        stdout,
        http.get(f"/v1/runs/{run.id}", headers={"Accept": "text/markdown"}).text,
        http.get(f"/runs/{run.id}").text,
        http.get(f"/runs/{run.id}/report.html").text,
    ):
        for substring in ("COCO masks", f"{dataset}, version {version}", "tiny-net", run.commit):
            assert substring in output
