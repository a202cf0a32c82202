from speculative.pacer import Pace, Pacer
from speculative.stopwatch import Stopwatch


def run(stopwatch, steps):
    for pace, now in steps:
        stopwatch.launch()
        stopwatch.finish(pace, now)


def test_a_step_is_timed_only_after_one_of_its_own_pace():
    pacer = Pacer()
    plain, drafted = Pace(pacer, 0), Pace(pacer, 3)
    run(Stopwatch(), [(None, 10), (plain, 19), (plain, 20), (drafted, 27)])
    assert (pacer.round_seconds(0), pacer.round_seconds(3)) == (1, None)


def test_draining_an_overlapped_step_does_not_make_plain_steps_look_free():
    pacer, stopwatch = Pacer(), Stopwatch()
    plain = Pace(pacer, 0)
    run(stopwatch, [(plain, 2), (plain, 3)])
    stopwatch.finish(plain, 3.001)
    assert pacer.round_seconds(0) == 1
