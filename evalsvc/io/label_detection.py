"""Detect per-image label files by their content, without parsing them."""

import re

from evalsvc.io.source import Member

_NUMBER = r"[-+]?(?:\d*[.,])?\d+(?:[eE][-+]?\d+)?"
_ROW_PATTERN = re.compile(rf"(?m)^[^\n]{{1,200}}?([ \t;,]+{_NUMBER}){{4}}( difficult)?\s*$")
_LONG_ROW_PATTERN = re.compile(r"(?m)^[ \t]*\d[-+\d.eE \t]{200}")  # a polygon, or keypoints
HEAD_LENGTH = 2000
_ROW_SEARCH_LENGTH = 500  # characters


def is_label_text(text: str) -> bool:
    """Return whether the start of `text` has a row of box, polygon or keypoint coordinates."""
    if _LONG_ROW_PATTERN.search(text[:HEAD_LENGTH]):
        return True
    if len(text) > _ROW_SEARCH_LENGTH:
        text = text[:_ROW_SEARCH_LENGTH].rpartition("\n")[0]  # whole lines only
    return bool(_ROW_PATTERN.search(text))


def is_label_file(member: Member) -> bool:
    """Return whether `member` contains XML annotations or rows of text labels."""
    if member.suffix == "xml":
        return "<annotation" in member.read_text().lower()
    return is_label_text(member.read_text())
