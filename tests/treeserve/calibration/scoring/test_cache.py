from treeserve.calibration.scoring.cache import ScoreCache
from treeserve.calibration.scoring.scores import RawAnswer

ANSWER = RawAnswer([[0.1] * 1000], [[0]], 1.0)


def test_past_its_size_it_drops_what_was_used_longest_ago(tmp_path):
    cache = ScoreCache(tmp_path, max_bytes=500_000)
    for number in range(300):
        cache.set(str(number), ANSWER)
        assert cache.get("0", RawAnswer) == ANSWER
    kept = [number for number in range(300) if ScoreCache(tmp_path).get(str(number), RawAnswer)]
    assert kept[0] == 0
    assert kept[1:] == list(range(301 - len(kept), 300))
    assert 20 < len(kept) < 60


def test_a_damaged_cache_is_said_once_and_done_without(tmp_path, caplog):
    (tmp_path / "cache.db").write_text("not a database" * 100)
    cache = ScoreCache(tmp_path)
    cache.set("a", ANSWER)
    assert cache.get("a", RawAnswer) is None
    assert caplog.text.count("going on without the cache") == 1
