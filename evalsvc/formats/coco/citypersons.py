"""Detection of CityPersons annotations in a COCO document."""

import re

from evalsvc.io.source import Content
from evalsvc.runtime.compute import BoolArray
from evalsvc.schemas.report import Finding
from evalsvc.structures.raw import NativeProtocol

_VISIBILITY_FIELD = re.compile(rb'"vis_(ratio|bbox)"')
_PROTOCOL_FINDING = Finding(
    code="benchmark_protocol",
    message="ground_truth is in CityPersons format, where an annotation with ignore=1 is a region "
    "that matches any number of predictions. Other protocols count those predictions as false "
    "positives, even with honor_ignore=true. Set protocol=citypersons.",
    fix={"protocol": "citypersons"},
)


def detect_citypersons_protocol(annotations: Content, ignore: BoolArray) -> NativeProtocol | None:
    """Return the protocol if `annotations` have its visibility fields and any `ignore` is set."""
    is_citypersons = ignore.any() and _VISIBILITY_FIELD.search(annotations)
    return NativeProtocol("citypersons", _PROTOCOL_FINDING) if is_citypersons else None
