"""Raw YOLO output in an .npz: head tensors, or the decoded output of an export."""

from evalsvc.formats.yolo_tensors.npz import is_npz
from evalsvc.formats.yolo_tensors.reader import read_tensors

__all__ = ["is_npz", "read_tensors"]
