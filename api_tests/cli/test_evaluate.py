import json

import evalsvc
from api_tests.support.command import run_cli
from api_tests.support.paths import CASES, EXAMPLES
from api_tests.support.scenes import load_example

FILES = EXAMPLES / "gt.json", EXAMPLES / "predictions.json"


def test_json_output_equals_the_report():
    flags = "--json --iou-thresholds 0.5 --iou-thresholds 0.6 --class-agnostic"
    result = run_cli("evaluate", *FILES, *flags.split())
    expected = evalsvc.evaluate(*FILES, iou_thresholds=[0.5, 0.6], class_agnostic=True)
    assert json.loads(result.stdout) == expected.model_dump(mode="json")


def test_table_escapes_markup_and_control_characters(tmp_path):
    ground_truth, _ = load_example()
    ground_truth["categories"][0]["name"] = "[red]a\x1b[2J"
    (tmp_path / "gt.json").write_text(json.dumps(ground_truth))
    rows = run_cli("evaluate", tmp_path / "gt.json", FILES[1]).stdout.splitlines()
    assert rows[2].split()[:3] == [r"[red]a\x1b[2J", "89", "120"]
    assert ["mAP", "100", "0.558"] in [row.split() for row in rows]


def test_invalid_input_exits_with_2_and_prints_the_cause():
    case = CASES / "nan-box"
    for arguments, expected_text in [
        ((case / "gt.json", case / "predictions.json"), "predictions[0].bbox is not finite"),
        ((FILES[0], "absent.json"), "absent.json"),
        ((*FILES, "--box-format", "corners"), 'Invalid --box-format "corners"'),
    ]:
        result = run_cli("evaluate", *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert expected_text in result.stderr


def test_serve_rejects_public_host_without_token(monkeypatch):
    started = []
    monkeypatch.setattr("uvicorn.run", lambda app, **options: started.append(options["host"]))
    result = run_cli("serve", "--host", "0.0.0.0")
    assert (result.exit_code, started) == (2, [])
    assert "--open-without-token" in result.stderr
