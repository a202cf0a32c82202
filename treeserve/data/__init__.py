"""Decisions on a Ray Data dataset, for jobs that outgrow one machine."""

from treeserve.data.dataset import decide

__all__ = ["decide"]
