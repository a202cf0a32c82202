"""`treeserve evaluate` and `treeserve calibrate`. Requests apply a profile in `decision`."""
