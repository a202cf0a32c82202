"""Applies a profile: its corrections and guarantees. `treeserve.calibration` fits one."""
