"""The Ray Serve application. A Serve config names `deployments.app:build_app`."""

from _treeserve_shadowing import check_not_shadowed

check_not_shadowed("treepass", "decision", "speculative", "tokentree")
