from tests.support.engines import HAS_GPU, random_query
from treepass.worker.batch import TreeChunk, TreeRequest

DEVICE = "cuda" if HAS_GPU else "cpu"


def make_chunks():
    """A whole tree, a middle chunk, a last row alone, and a first chunk. Also the step's size."""
    small, large = (random_query(1, num_forks, 8).tree for num_forks in (6, 40))
    spans = [
        (small, 1, 0, len(small), 1),
        (large, 70, 20, 91, 0),
        (large, 16, len(large) - 1, len(large), 0),
        (small, 133, 0, 4, 2),
    ]
    chunks, row = [], 0
    for index, (tree, context_len, start, stop, num_context_rows) in enumerate(spans):
        row += 3
        request = TreeRequest(tree, context_len)
        chunks.append(TreeChunk(request, index, row, start, stop, num_context_rows))
        row += stop - start
    return chunks, row + 2
