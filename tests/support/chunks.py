from tests.support.engines import HAS_GPU, random_query
from treepass.worker.batch import TreeChunk, TreeRequest

DEVICE = "cuda" if HAS_GPU else "cpu"
SMALL, LARGE = (random_query(1, num_forks, 8).tree for num_forks in (6, 40))
# Each has a tree, its context's length, the rows in the step, and the context's rows before those.
# They are a whole tree, a middle chunk, a last row alone, and a first chunk.
SPANS = (
    (SMALL, 1, 0, len(SMALL), 1),
    (LARGE, 70, 20, 91, 0),
    (LARGE, 16, len(LARGE) - 1, len(LARGE), 0),
    (SMALL, 133, 0, 4, 2),
)


def make_chunks(spans=SPANS, gap=3):
    """Also gives the step's size. At least `gap` rows lie before each tree, and after the last."""
    chunks, row = [], 0
    for index, (tree, context_len, start, stop, num_context_rows) in enumerate(spans):
        row += max(gap, num_context_rows)
        request = TreeRequest(tree, context_len)
        chunks.append(TreeChunk(request, index, row, start, stop, num_context_rows))
        row += stop - start
    return chunks, row + gap
