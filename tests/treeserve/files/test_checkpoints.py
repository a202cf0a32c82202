import pytest

from treeserve.files.output import Checkpoint, open_output
from treeserve.files.table import FileError


def interrupt(path, job):
    with pytest.raises(KeyboardInterrupt), open_output(path, Checkpoint(job=job), False) as output:  # noqa: PT012
        output.append(b"whole\n", 1)
        output.file.write(b"half")
        raise KeyboardInterrupt


def test_a_half_written_batch_is_dropped_on_resuming(tmp_path):
    interrupt(path := tmp_path / "out.csv", {})
    with open_output(path, Checkpoint(job={}), False) as output:
        output.append(b"rest\n", 1)
    assert (path.read_bytes(), output.checkpoint.num_rows) == (b"whole\nrest\n", 2)
    assert list(tmp_path.iterdir()) == [path]


def test_a_version_1_checkpoint_resumes(tmp_path):
    (path := tmp_path / "out.csv").write_bytes(b"abc")
    checkpoint = '{"version":1,"job":{"model":"m"},"num_bytes":2,"num_rows":5,"num_failed":1}'
    (tmp_path / "out.csv.resume").write_text(checkpoint)
    with open_output(path, Checkpoint(job={"model": "m"}), False) as output:
        assert (path.read_bytes(), output.checkpoint.num_rows) == (b"ab", 5)


def test_another_jobs_output_is_left_alone(tmp_path):
    def refusal(job):
        with pytest.raises(FileError) as caught, open_output(path, Checkpoint(job=job), False):
            pass
        return str(caught.value)

    interrupt(path := tmp_path / "out.csv", {"model": "a"})
    assert "begun with a different model" in refusal({"model": "b"})
    with open_output(path, Checkpoint(job={"model": "a"}), False):
        assert "another run" in refusal({"model": "a"})
    assert "already exists" in refusal({"model": "a"})
    assert path.read_bytes() == b"whole\n"


def test_a_job_keeps_the_prompt_version_that_it_began_with(tmp_path):
    interrupt(path := tmp_path / "out.csv", {})
    other = Checkpoint(job={}, prompt_version=2)
    with (
        pytest.raises(FileError, match="different prompt version"),
        open_output(path, other, False),
    ):
        pass
    with open_output(path, Checkpoint(job={}, prompt_version=None), False) as output:
        assert output.checkpoint.prompt_version == 1
