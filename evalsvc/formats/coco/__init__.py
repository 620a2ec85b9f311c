"""Readers for COCO datasets and results, with the LVIS, CrowdPose and CVAT extensions."""
