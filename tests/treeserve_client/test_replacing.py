import pytest

from treeserve_client.replacing import replacing


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing'$"), replacing(tmp_path / "missing/a"):
        pass
