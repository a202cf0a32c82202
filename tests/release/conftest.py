from tests.treeserve.files.conftest import folder, run, service

__all__ = ["folder", "run", "service"]
