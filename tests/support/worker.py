"""Methods that the tests add to vLLM's worker, and call through `collective_rpc`."""

import sys
import time

from treepass.worker import runner as runner_module
from treepass.worker.layers.tiles import count_hidden_keys
from treepass.worker.obstacles import list_layers


class Probes:
    def count_tree_requests(self):
        return len(self.model_runner.tree_requests)

    def has_mrope(self):
        return self.model_runner.model_state.rope_state is not None

    def traced_sizes(self):
        return sorted(self.get_model().forward._checked_sizes)

    def overlap_steps(self, is_on):
        """As on a GPU: a step is planned before the last one's tokens are known."""
        runner, drafting = self.model_runner, self.model_runner.drafting

        def read_outputs(wait):
            last = [] if wait or not drafting._outputs else [drafting._outputs.pop()]
            type(drafting)._read_outputs(drafting, wait)
            drafting._outputs.extend(last)

        runner.steps_overlap = is_on or type(runner).steps_overlap
        vars(drafting).pop("_read_outputs", None)
        if is_on:
            drafting._read_outputs = read_outputs

    def graph_mode(self):
        """Of a step with two prompts."""
        return self.model_runner.cudagraph_manager.dispatch(2, 50, None, 0).cg_mode.name

    def record_chunks(self):
        """From now on, note the tree rows of every step."""
        runner, self.chunks = self.model_runner, []

        def prepare_attn(batch):
            prepared = type(runner).prepare_attn(runner, batch)
            self.chunks += [
                (batch.req_ids[chunk.batch_index], chunk.start, chunk.stop)
                for chunk in runner.attention.chunks
            ]
            return prepared

        runner.prepare_attn = prepare_attn

    def record_steps(self):
        """From now on, note what each step holds."""
        runner, self.steps = self.model_runner, []

        def prepare_attn(batch):
            prepared = type(runner).prepare_attn(runner, batch)
            hidden = [count_hidden_keys(chunk) for chunk in runner.attention.chunks]
            step = {"hidden_keys": hidden, "draft_tokens": int(batch.num_draft_tokens)}
            step |= {"tokens": int(batch.num_tokens), "requests": list(batch.req_ids)}
            self.steps.append(step | {"is_whole": bool(runner._whole_steps.step)})
            return prepared

        runner.prepare_attn = prepare_attn

    def recorded_steps(self):
        return self.steps

    def record_layers(self):
        """Until they are read, note the number of each layer whose MLP runs outside a graph."""
        self.layer_numbers = numbers = []
        self.layer_hooks = [
            layer.mlp.register_forward_hook(lambda *_, n=n: numbers.append(n))
            for n, layer in enumerate(self.model_runner.taps.layers, 1)
        ]

    def recorded_layers(self):
        for hook in self.layer_hooks:
            hook.remove()
        return self.layer_numbers

    def list_backends(self):
        """Of the attention layers. FlashAttention's name ends with its version."""
        layers = [layer for layer in list_layers(self.model_runner) if hasattr(layer, "impl")]
        versions = [getattr(layer.impl, "vllm_flash_attn_version", "") for layer in layers]
        names = [layer.attn_backend.get_name() for layer in layers]
        return sorted({f"{name}{version}" for name, version in zip(names, versions, strict=True)})

    def misplace_trees(self):
        """As if the model took its positions from somewhere that we do not know."""
        runner_module.place_by_depth = lambda *_: None

    def compute_for(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    def record_starts(self):
        """From now on, note each request that starts, or starts again after a preemption."""
        runner, self.starts, self.block_counts = self.model_runner, [], []

        def add_requests(step):
            self.starts += [(new.req_id, new.prompt_len) for new in step.scheduled_new_reqs]
            self.block_counts += [sum(map(len, new.block_ids)) for new in step.scheduled_new_reqs]
            type(runner).add_requests(runner, step)

        runner.add_requests = add_requests

    def recorded_starts(self):
        return self.starts

    def recorded_block_counts(self):
        return self.block_counts

    def recorded_chunks(self):
        return self.chunks

    def use_kernels(self, kind):
        """Run vLLM's `original` kernels in Triton's interpreter, or our `replacement`s."""
        from vllm.triton_utils import dispatcher
        from vllm.v1.worker.gpu.sample import sampler

        from treepass.cpu import kernels, sampling_kernels

        if kind == "original":
            dispatcher.register_kernels({n: dispatcher._registry[n][0] for n in kernels.KERNELS})
            sampler.gumbel_sample = sampling_kernels.interpreted_gumbel_sample
        else:
            kernels.replace_kernels()

    def record_calls(self):
        self.called = set()
        sys.setprofile(lambda frame, event, _: event == "call" and self.called.add(frame.f_code))

    def uncalled_replacements(self):
        from treepass.cpu.kernels import KERNELS

        sys.setprofile(None)
        return [name for name, f in KERNELS.items() if f.__code__ not in self.called]
