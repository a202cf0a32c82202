"""`calibrate`, `evaluate` and `suggest`. Requests apply a profile in `decision.calibration`."""
