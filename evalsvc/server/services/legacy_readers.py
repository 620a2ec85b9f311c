"""Reads a stored upload as the release that stored it did."""

from evalsvc.evaluation.inputs import to_ground_truth
from evalsvc.io.source import Content, Revision
from evalsvc.schemas.options import GroundTruthOptions
from evalsvc.structures.ground_truth import GroundTruth


def read_legacy_ground_truth(
    content: Content, options: GroundTruthOptions, revision: int
) -> GroundTruth:
    """Parse the decompressed `content` with the readers of `revision`: 1 or 2."""
    return to_ground_truth(content, options, Revision(revision))
