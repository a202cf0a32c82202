import torch

from tokentree.query import Fork, TreeQuery
from treepass.messages.payload import find_payload, tree_params
from treepass.worker.batch import TreeChunk, TreeRequest
from treepass.worker.readout import read_chunks


def test_a_large_tree_is_read_in_bounded_pieces_and_only_at_its_forks():
    query = TreeQuery(Fork((token, 0), (token % 7, 3)) for token in range(600))
    request = TreeRequest(query.tree, 5, find_payload(tree_params(query)).wanted)
    hidden_states = torch.randn(5 + len(query.tree), 7, generator=torch.Generator().manual_seed(0))
    sizes = []

    def compute_logits(rows):
        sizes.append(len(rows))
        return rows

    read_chunks([TreeChunk(request, 0, 5, 0, len(query.tree))], hidden_states, compute_logits)
    rows = 5 + query.fork_rows.repeat(2)
    torch.testing.assert_close(request.results, hidden_states.log_softmax(-1)[rows, query.choices])
    assert sizes == [256, 256, 88]
