"""The CityPersons protocol: COCO's rules, with every ignored annotation as an ignore region."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from evalsvc.engine.columns import Annotations, Detections
from evalsvc.engine.protocols.base import Protocol
from evalsvc.schemas.report import Finding


@dataclass(frozen=True)
class CityPersonsProtocol(Protocol):
    """The matching of CityPersons' evaluator, without its subsets by height and visibility."""

    title = "CityPersons"
    annotation_protocol = "citypersons"
    honors_ignore = True

    def prepare_inputs(
        self, annotations: Annotations, detections: Detections
    ) -> tuple[Annotations, Detections]:
        """Convert ignored annotations to crowds, which match any number of detections inside."""
        crowd = annotations.crowd | annotations.ignored
        return replace(annotations, crowd=crowd, ignored=np.zeros_like(crowd)), detections

    def generate_findings(self) -> Iterator[Finding]:
        yield Finding(
            code="benchmark_protocol",
            message="Pedestrians of every height and visibility are evaluated. Published miss "
            'rates use a subset, such as "reasonable", and are not comparable with this one.',
        )
