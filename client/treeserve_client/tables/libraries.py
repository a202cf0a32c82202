"""Finds which library a table is from, and imports no other."""

from treeserve_client.tables.frame import Frame


def find_frame(table: object) -> Frame | None:
    # By the class, as a DataFrame's columns pass for its attributes.
    kind = type(table)
    if hasattr(kind, "itertuples"):
        from treeserve_client.tables.pandas_frame import PandasFrame

        return PandasFrame(table)
    if hasattr(kind, "iter_rows") and hasattr(kind, "height"):
        from treeserve_client.tables.polars_frame import PolarsFrame

        return PolarsFrame(table)
    if hasattr(kind, "to_pylist") and hasattr(kind, "num_rows"):
        from treeserve_client.tables.arrow_frame import ArrowFrame

        return ArrowFrame(table)
    return None


def open_frame(table: object) -> Frame:
    if (frame := find_frame(table)) is None:
        kinds = "a DataFrame of pandas or polars, or a Table of pyarrow"
        raise TypeError(f"the table must be {kinds}, but is of type {type(table).__name__}")
    return frame
