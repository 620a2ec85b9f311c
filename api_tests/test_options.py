import pytest

from evalsvc import InputError, Options


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([("iou_thresholds", "0.5"), ("iou_thresholds", "0.75")], [0.5, 0.75]),
        ([("iou_thresholds", "0.5, 0.75")], [0.5, 0.75]),
        ([("max_detections", "[300, 1]")], [1, 300]),
        ([("area_ranges", "a:0:9"), ("area_ranges", "b:9:1e3")], {"a": (0, 9), "b": (9, 1000)}),
        ([("area_ranges", '{"a": [0, 9]}')], {"a": (0, 9)}),
        (
            [("area_ranges", "[[0,1],[1,2],[2,3]]")],
            {"small": (0, 1), "medium": (1, 2), "large": (2, 3)},
        ),
        ([("box_format", "")], None),
        ([("cross_check", "True")], True),
    ],
)
def test_text_fields_are_parsed(fields, expected):
    assert getattr(Options.from_text(fields), fields[0][0]) == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("iou_thresholds", v) for v in ([], [0], [50], "nan", [0.5, 0.5], [0.5] * 10**5, True)),
        *(("max_detections", v) for v in ([0], [-1], [1.5], [10**30], "many", {"a": 1})),
        *(("area_ranges", v) for v in ("a:9:0", "a:1", "{", "100:0:1", "a:0:inf", [[0, 1]], 3)),
        ("area_ranges", {f"r{n}": [0, n] for n in range(16)}),
        ("box_format", "corners"),
        ("curves", 7),
        *(("class_map", v) for v in ("postion", [], r'{"1": "\ud800"}')),
        ("frame", "letterbox:0x0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_value_error_names_the_option(name, value):
    with pytest.raises(InputError, match=f"^Invalid {name}=") as raised:
        Options.parse({name: value})
    assert len(raised.value.detail) < 400


def test_an_unknown_option_suggests_the_closest_name():
    with pytest.raises(InputError, match="Did you mean max_detections"):
        Options.parse({"maxDets": 3})


def test_conflicting_values_are_rejected():
    with pytest.raises(InputError, match="conflicting values"):
        Options.from_text([("box_format", "xyxy"), ("box_format", "xywh")])
