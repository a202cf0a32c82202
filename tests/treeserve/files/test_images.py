import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from treeserve import Profile
from treeserve_client.wire.contexts import make_image_part

NUM_ROWS = 24
IMAGES = "--image-column photo"


@pytest.fixture
def photos(folder):
    """Their bytes. The table that names them lies beside them, and not in the current folder."""
    (folder / "data").mkdir()
    paths = [folder / f"data/{n}.png" for n in range(NUM_ROWS)]
    for number, path in enumerate(paths):
        Image.new("L", (4, 4), number).save(path)
    rows = [f"{n}.png,note,{['billing', 'technical'][n % 2]}\n" for n in range(NUM_ROWS)]
    (folder / "data/in.csv").write_text("photo,body,team\n" + "".join(rows))
    return [path.read_bytes() for path in paths]


def test_paths_and_bytes_give_the_same_answers(decide, service, photos):
    by_path = decide(f"data/in.csv {IMAGES} --column body")
    assert service.contexts[0] == [make_image_part(photos[0]), {"type": "text", "text": "note"}]
    cells = [{"bytes": data, "path": None} for data in photos]
    pq.write_table(pa.table({"photo": cells, "text": ["note"] * NUM_ROWS}), "in.parquet")
    chances = [row["team_probability"] for row in decide(f"in.parquet {IMAGES}")]
    assert chances == [row["team_probability"] for row in by_path]
    assert len(set(chances)) > 1


def test_a_bad_image_fails_its_row_alone_and_is_not_sent(decide, service, folder, photos):
    (folder / "data/1.png").write_text("private notes")
    (folder / "data/2.png").unlink()
    rows = decide(f"data/in.csv {IMAGES} --limit 4", status=1)
    assert ["error" in row for row in rows] == [False, True, True, False]
    assert rows[2]["error"].startswith("line 4: the image '2.png' cannot be used: No such file")
    assert service.contexts == [[make_image_part(photos[n])] for n in (0, 3)]


def test_an_image_outside_the_folder_is_sent_only_from_a_named_root(
    decide, service, folder, photos
):
    (folder / "data/0.png").rename(private := folder / "private.png")
    (folder / "data/link.png").symlink_to(private)
    (folder / "data/up").symlink_to(folder)
    (folder / "alias").symlink_to("data")
    outside = ["../private.png", private, "link.png", "up/private.png"]
    inside = ["../data/1.png", folder / "data/2.png"]
    (folder / "data/in.csv").write_text("\n".join(map(str, ["photo", *outside, *inside])))

    for table in ["data/in.csv", "alias/in.csv"]:
        errors = [row.get("error", "") for row in decide(f"{table} {IMAGES}", status=1)]
        assert ["--image-root" in error for error in errors] == [True] * 4 + [False] * 2
        assert service.contexts == [[make_image_part(photos[n])] for n in (1, 2)]
    decide(f"data/in.csv {IMAGES} --image-root .")
    assert service.contexts == [[make_image_part(photos[n])] for n in (0, 1, 2)]


def test_images_are_calibrated_on_the_models_scores_alone(run, service, folder, photos):
    said = run(f"calibrate schema.json data/in.csv {IMAGES} -o profile.json").err
    assert "on the model's scores alone: the embedder cannot read images" in said
    assert len(service.contexts) == NUM_ROWS
    assert Profile.load("profile.json").target.holdout

    Image.new("L", (4, 4), 99).save(folder / "data/0.png")
    run(f"evaluate schema.json data/in.csv {IMAGES} --calibration profile.json --json out.json")
    assert service.contexts == [[make_image_part((folder / "data/0.png").read_bytes())]]
    figures = json.loads((folder / "out.json").read_text())
    assert figures["fields"]["team"]["rows"] == NUM_ROWS
    assert {answer["text"] for answer in figures["wrong"]} == {"[image]"}


def test_what_cannot_take_images_says_so(run, photos):
    for arguments, cause in {
        "suggest schema.json data/in.csv -o out.csv": "the embedder cannot read images",
        "decide schema.json data/in.csv --examples data/in.csv": "an example cannot have an image",
    }.items():
        assert cause in run(f"{arguments} {IMAGES}", status=2).err
