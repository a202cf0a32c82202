import pytest

from speculative.target.prediction import Prediction

LINES = [f"total = total + row[{n}]\n" for n in range(60)]
FILE = "".join(LINES)


def count_steps(predicted, wanted, depth=8):
    prediction, output, wanted = Prediction(list(predicted.encode())), [], list(wanted.encode())
    num_steps = 0
    while len(output) < len(wanted):
        draft, rest = prediction.propose(output, depth), wanted[len(output) :]
        output += rest[: 1 + max(n for n in range(len(draft) + 1) if draft[:n] == rest[:n])]
        num_steps += 1
    return num_steps


@pytest.mark.parametrize(
    "edited",
    [
        FILE,
        FILE.replace("row[20]", "ROW(20)"),
        "".join(LINES[:10] + LINES[30:]),
        "".join([*LINES[:30], "# NEW\n", *LINES[30:]]),
        "".join(LINES[40:] + LINES[:40]),
        "OK:\n" + FILE,
    ],
    ids=["same", "replaced", "deleted", "inserted", "moved", "preamble"],
)
def test_it_finds_its_place_again_among_similar_lines(edited):
    assert count_steps(FILE, edited) <= len(edited) / 9 + 12


@pytest.mark.parametrize("predicted", ["", "x", "xyz"])
def test_with_no_match_there_is_no_draft(predicted):
    assert Prediction(list(predicted.encode())).propose(list(b"abc"), 4) == []
