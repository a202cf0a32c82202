import torch

from treepass.cpu.linear import pack_weights
from treepass.cpu.trace import TracedForward


class Model(torch.nn.Module):
    def __init__(self, scale_by_size):
        super().__init__()
        self.scale_by_size, self.num_calls = scale_by_size, 0
        self.weight = torch.nn.Parameter(torch.randn(8, 4).half().float(), requires_grad=False)
        self.table = self.weight.clone()
        self.cpu_linear = torch.nn.functional.linear
        pack_weights(self)

    def forward(self, input_ids, positions):
        self.num_calls += 1
        states = self.cpu_linear(self.table[input_ids] + positions[:, None], self.weight, None)
        return states * self.scale_by_size(len(positions))


def run_both_ways(model, sizes):
    eager, model.forward = model.forward, TracedForward(model)
    calls = []
    for size in sizes:
        inputs = {"input_ids": torch.randint(8, (size,)), "positions": torch.randint(9, (size,))}
        expected, model.num_calls = eager(**inputs), 0
        assert model(**inputs).equal(expected)
        calls.append(model.num_calls)
    return calls


def test_a_small_pass_of_a_checked_size_runs_no_python():
    calls = run_both_ways(Model(lambda _: 2), [3, 3, 1, 1, 3, 40, 40])
    assert calls == [2, 0, 1, 0, 0, 1, 1]


def test_a_model_that_decides_in_python_loses_its_trace():
    assert run_both_ways(Model(lambda size: size), [3, 3, 1, 3])[-1] == 1
