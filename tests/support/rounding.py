import numpy as np


def assert_within_rounding(found, exact, rounded, slack=1):
    """`exact` is from `transformers` in float32, and `rounded` from the same in 16 bits.

    They may go on past `found`, for a surer measure of rounding.
    """
    ours, theirs = (np.abs(np.subtract(own, exact[: len(own)])) for own in (found, rounded))
    print(
        f"From float32, ours are {ours.mean():.2g} on average and {ours.max():.2g} at most."
        f" Those of transformers are {theirs.mean():.2g} and {theirs.max():.2g}."
    )
    assert ours.mean() <= 2 * slack * theirs.mean()
    assert ours.max() <= 3 * slack * theirs.max()
