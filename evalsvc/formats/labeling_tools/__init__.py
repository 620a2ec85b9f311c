"""Readers for the boxes, polygons and masks that labeling tools export."""
