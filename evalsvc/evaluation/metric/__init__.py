"""The mAP metric for training loops."""
