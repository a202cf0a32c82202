import pytest

from treeserve.files.checkpoint import Checkpoint
from treeserve.files.output import OutputFile
from treeserve.files.table import FileError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.csv"


def open_output(path, overwrite=False, **keys):
    return OutputFile(path).open(Checkpoint(**{"job": {}} | keys), overwrite)


def interrupt(path, **keys):
    with pytest.raises(KeyboardInterrupt), open_output(path, **keys) as output:  # noqa: PT012
        output.append(b"whole\n", 1)
        output.file.write(b"half")
        raise KeyboardInterrupt


def refusal(path, **keys):
    with pytest.raises(FileError) as caught, open_output(path, **keys):
        pass
    return str(caught.value)


def write_version_1(path, content):
    path.write_bytes(content)
    checkpoint = '{"version":1,"job":{"model":"m"},"num_bytes":3,"num_rows":5,"num_failed":1}'
    path.with_suffix(".csv.resume").write_text(checkpoint)


def test_a_half_written_batch_is_dropped_on_resuming(path):
    interrupt(path)
    with open_output(path) as output:
        output.append(b"rest\n", 1)
    assert (path.read_bytes(), output.checkpoint.num_rows) == (b"whole\nrest\n", 2)
    assert list(path.parent.iterdir()) == [path]


def test_a_version_1_checkpoint_resumes_more_than_once(path):
    write_version_1(path, b"ab\nc")
    assert "a different model" in refusal(path, job={"model": "other"})
    interrupt(path, job={"model": "m"})
    with open_output(path, job={"model": "m"}) as output:
        assert path.read_bytes() == b"ab\nwhole\n"
    assert (output.checkpoint.num_rows, output.checkpoint.version) == (6, 1)


def test_a_version_1_output_whose_rows_have_moved_is_refused(path):
    write_version_1(path, b"abc\n")
    assert "has been changed" in refusal(path, job={"model": "m"})


@pytest.mark.parametrize("edited", [b"whale\n", b"a whole\n", b"who"])
def test_an_edited_output_is_refused(path, edited):
    interrupt(path)
    path.write_bytes(edited)
    assert "has been changed since it was begun" in refusal(path)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("is_in_place", [True, False])
def test_an_edit_during_the_run_stops_it(path, is_in_place):
    with pytest.raises(FileError, match="another program"), open_output(path) as output:  # noqa: PT012
        output.append(b"whole\n", 1)
        if not is_in_place:
            path.unlink()
        path.write_bytes(b"edited\n" if is_in_place else b"whale\n")
        output.end(b"")


def test_another_jobs_output_is_left_alone(path):
    interrupt(path, job={"model": "a"})
    assert "begun with a different model" in refusal(path, job={"model": "b"})
    with open_output(path, job={"model": "a"}):
        assert "another run" in refusal(path, job={"model": "a"})
        assert "another run" in refusal(path, job={"model": "b"}, overwrite=True)
    assert "already exists" in refusal(path, job={"model": "a"})
    assert path.read_bytes() == b"whole\n"


def test_a_job_keeps_the_prompt_version_that_it_began_with(path):
    interrupt(path)
    assert "different prompt version" in refusal(path, prompt_version=2)
    with open_output(path, prompt_version=None) as output:
        assert output.checkpoint.prompt_version == 1


def test_overwriting_an_unfinished_output_leaves_no_checkpoint(path):
    interrupt(path, job={"model": "a"})
    with open_output(path, overwrite=True, job={"model": "b"}) as output:
        output.append(b"new\n", 1)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"new\n", [path])


def test_overwriting_keeps_a_link_and_the_files_mode(path, tmp_path):
    (target := tmp_path / "private.csv").write_text("old")
    target.chmod(0o600)
    path.symlink_to(target)
    with open_output(path, overwrite=True) as output:
        output.append(b"new\n", 1)
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("new\n", 0o600)
    assert path.is_symlink()
