import pytest

from speculative.target.lookup import Lookup


@pytest.mark.parametrize(
    ("text", "match_length", "guess"),
    [
        (b"abcdefa", 0, b""),
        (b"abcdefab", 2, b"cdef"),
        (b"ab1234ab5678ab", 2, b"5678"),
        (b"wxab1234ab5678wxab", 4, b"1234"),
        (b"xyzxy", 2, b"zxyz"),
        (b"aaaaaaaaa", 8, b"aaaa"),
    ],
    ids=["one token", "match", "the latest", "the longest", "cycle", "run"],
)
def test_it_repeats_what_followed_the_texts_end(text, match_length, guess):
    lookup = Lookup()
    lookup.extend(text[:3])
    lookup.extend(text[3:])
    assert (lookup.match_length, bytes(lookup.propose(4))) == (match_length, guess)


def test_any_token_id_is_a_character():
    lookup, tokens = Lookup(), [0, 0xD800, 0xDC00, 262_143]
    lookup.extend(tokens + tokens[:2])
    assert lookup.propose(2) == tokens[2:]
