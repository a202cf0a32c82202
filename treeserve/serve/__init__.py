"""What `treeserve serve` runs: a server on this host, with its config and its Ray."""
