"""In the engine core of a drafter: the draft loop, and the cache blocks of its sequences."""
