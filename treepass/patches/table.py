"""All that we replace, override or reach into in vLLM and Ray, and why.

Under a module or a class, `name(a, b)` is a function with these parameters, where `...` stands for
any others. A bare `name` is an attribute, and `+name` is one that we add. Abstract methods are left
out, as Python itself refuses a class that lacks one.
"""

from enum import Enum, auto


class Place(Enum):
    """Where entries are checked. No other process has to import their modules."""

    RAY = auto()
    FRONTEND = auto()
    CORE = auto()
    RANK = auto()
    CPU_RANK = auto()
    FLASH_ATTENTION = auto()


PATCHES: dict[Place, dict[str, dict[str, str]]] = {
    Place.RAY: {
        "ray._private.services": {
            "start_api_server(...)": "Keeps it from asking the clouds where it runs",
        },
        "ray._private.ray_constants": {
            "WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "Shows replicas' warnings in a quiet server",
        },
        "ray.serve.context": {
            "_get_global_client(...)": "Finds whether other hosts reach the routes",
        },
        "ray.serve._private.client:ServeControllerClient": {
            "deploy_apps(config, ...)": "Deploys a config without a dashboard",
            "wait_for_proxies_serving(...)": "Tells when the server is ready",
        },
        "ray.serve._private.replica": {
            "add_port_to_grpc_server(server, address)": "Listens only on the node's address",
        },
        "ray.serve.handle:DeploymentHandle": {
            "options(..., _by_reference, ...)": "Calls over gRPC",
        },
        "ray.serve.request_router:RunningReplica": {
            "_channel": "Ends the calls to a lost node",
        },
        "ray.serve.request_router:RequestRouter": {
            "update_replicas(replicas)": "Watches a replica that leaves",
            "on_replica_actor_died(replica_id)": "Watches a replica that dies",
            "on_request_routed(pending_request, replica_id, result)": "Weighs heavy calls",
        },
    },
    Place.FRONTEND: {
        "multiprocessing.spawn": {
            "get_preparation_data(name)": "Keeps a core from running the user's script again",
        },
        "vllm.v1.engine.utils": {
            "get_mp_context()": "Ties a core's life to its start and its parent",
        },
        "vllm.v1.engine.core_client:BackgroundResources": {
            "engine_manager": "Finds the processes that the watchdog watches",
        },
        "vllm.v1.engine.async_llm:AsyncLLM": {
            "logger_manager": "Drops vLLM's Prometheus metrics",
            "__del__()": "Prints no traceback as a script ends",
        },
        "vllm.v1.engine.output_processor:OutputProcessor": {
            "process_outputs(engine_core_outputs, ...)": "Counts accepted tokens",
        },
        "vllm.renderers.base:BaseRenderer": {
            "render_messages_async(messages, params)": "Keeps a chat's text as text",
        },
    },
    Place.CORE: {
        "vllm.v1.core.sched.scheduler:Scheduler": {
            "add_request(request)": "Keeps trees out of the prefix cache, and notes drafts",
            "schedule(throttle_prefills)": "Shares out a step, and keeps room for drafts",
            "update_from_output(scheduler_output, model_runner_output)": "Reports drafts' sizes",
            "update_draft_token_ids(...)": "Leaves drafts to the ranks",
            "_free_request(request, ...)": "Hands a text's blocks to the draft loop",
            "_get_local_prefix_cache_hit(request, max_cache_hit_length)": "Chooses a checkpoint",
            "_mamba_block_aligned_split(request, num_new_tokens, ...)": "Ends a step at it",
            "_update_request_with_output(request, new_token_ids, is_stale)": "Follows grammars",
            "dynamic_sd_lookup": "Keeps no room for requests without drafts",
            "max_num_scheduled_tokens": "Shortens steps",
        },
        "vllm.config:SchedulerConfig": {
            "long_prefill_token_threshold": "Lets short prompts pass long ones",
        },
        "vllm.v1.core.kv_cache_manager:KVCacheManager": {
            "allocate_slots(request, ...)": "Keeps a checkpoint, and no needless draft states",
            "cache_blocks(request, ...)": "Keeps a checkpoint",
        },
        "vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager": {
            "remove_skipped_blocks(request_id, processed_computed_tokens, num_prompt_tokens)": (
                "Keeps a window's blocks until its tree ends"
            ),
        },
        "vllm.v1.core.single_type_kv_cache_manager:MambaManager": {
            "num_speculative_blocks": "Holds no draft states for decisions",
        },
        "vllm.v1.request:Request": {
            "block_hashes": "Keeps trees, and a hybrid's branches, out of the prefix cache",
            "_block_hasher": "Stops a tree from being hashed later",
            "_all_token_ids": "Recognises a prefix",
            "spec_token_ids": "Keeps room for a draft",
        },
        "vllm.v1.engine.core": {
            "get_request_block_hasher(hash_block_size, caching_hash_fn,"
            " num_hash_lookahead_tokens)": "Hashes a prefix once",
        },
        "vllm.v1.engine.core:EngineCoreProc": {
            "+start_drafting": "Starts the draft loop",
            "+count_sequences": "Reports the draft loop's load",
            "_process_input_queue()": "Serves targets between steps",
            "_process_engine_step()": "Pauses reading while a target computes",
            "process_input_queue_block": "Sleeps on the targets' socket instead",
        },
        "queue:Queue": {
            "_put(item)": "Wakes a drafter's core from that sleep",
        },
        "vllm.v1.structured_output:StructuredOutputManager": {
            "_get_backend(backend_name)": "Compiles a drafter's grammars",
            "_get_constraint_bounds(request, spec_tokens, ...)": "Finds where a grammar starts",
        },
    },
    Place.RANK: {
        "vllm.v1.worker.gpu_worker:Worker": {
            "_make_model_runner()": "Takes our runner",
            "load_model(load_dummy_weights)": "Chooses backends, or packs a CPU's weights",
            "compile_or_warm_up_model()": "Bounds the warm-up, or traces a CPU's drafter",
        },
        "vllm.v1.worker.gpu.warmup": {
            "_cap_num_warmup_reqs(...)": "Warms up no more than real steps need",
        },
        "vllm.platforms.interface:Platform": {
            "get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)": (
                "Chooses a backend that needs no CUDA toolkit, or ours on a CPU"
            ),
        },
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": {
            "load_model(...)": "Attaches to the layers and the readout",
            "initialize_kv_cache(...)": "Attaches to attention and the graphs",
            "add_requests(scheduler_output)": "Finds a request's tree",
            "update_requests(scheduler_output)": "Finds a draft's tree",
            "_remove_request(req_id)": "Forgets a tree",
            "gather_batch_req_state(scheduler_output, dummy_run)": "Keeps trees out of decodes",
            "prepare_attn(input_batch)": "Gives tree rows their positions and masks",
            "execute_model(scheduler_output, ...)": "Fits a step to its drafts",
            "take_draft_token_ids()": "Shows drafts to grammars",
            "sample(hidden_states, input_batch, grammar_output)": "Skips the sampler for trees",
            "sample_tokens(grammar_output)": "Follows each text",
            "rejection_sampler": "Becomes our verifier",
            "speculator": "Is hidden while a step ends",
            "num_speculative_steps": "Is hidden while a step ends",
            "cudagraph_manager": "Becomes ours",
            "kv_caches": "Become views that copy quickly",
        },
        "vllm.v1.worker.gpu.model_states.interface:ModelState": {
            "prepare_attn(input_batch, ...)": "Writes drafts at the last moment",
        },
        "vllm.v1.worker.gpu.spec_decode.rejection_sampler:RejectionSampler": {
            "__call__(logits, input_batch, draft_logits)": "Verifies trees, without bias",
        },
        "vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker": {
            "compute_prompt_token_id_logprobs(logits_fn, hidden_states, input_batch, ...)": (
                "Returns a tree's scores"
            ),
        },
        "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager": {
            "capture(create_forward_fn, ...)": "Tells which graphs need the tree kernel",
            "_capture_descs": "Captures mixed steps whole",
            "_candidates": "Replays them",
        },
        "vllm.v1.attention.backend:AttentionImpl": {
            "forward(layer, query, key, value, kv_cache, attn_metadata, output, ...)": (
                "Masks tree rows"
            ),
        },
        "vllm.v1.attention.backend:AttentionLayer": {
            "_q_scale": "Reads an FP8 cache",
            "_k_scale": "Reads an FP8 cache",
            "_v_scale": "Reads an FP8 cache",
        },
        "vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder": {
            "build_for_cudagraph_capture(common_attn_metadata)": "Captures each depth of draft",
        },
        "vllm.v1.attention.backends.triton_attn:TritonAttentionMetadataBuilder": {
            "build(...)": "Lets Triton compile chunked attention",
        },
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention": {
            "_forward_core(mixed_qkv, b, a, core_attn_out)": "Walks a tree, and runs on a CPU",
        },
        "vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2": {
            "conv_ssm_forward(projected_states, output)": "Walks a tree",
        },
        "vllm.sampling_params:StructuredOutputsParams": {
            "_backend": "Tells a drafter how to compile a grammar",
        },
        "vllm.lora.worker_manager:WorkerLoRAManager": {
            "_adapter_manager": "Refuses an adapter that would not apply whole",
        },
        "vllm.lora.model_manager:LoRAModelManager": {
            "_get_lora_layer_weights(lora_model, module_name)": "Finds the weights that apply",
        },
    },
    Place.CPU_RANK: {
        "vllm.platforms.cpu:CpuPlatform": {
            "get_cpu_architecture()": "Selects no compiled operators",
            "import_kernels()": "Imports none",
            "pre_register_and_update(parser)": "Quickens a first start",
            "uses_standalone_cpu_model_runner()": "Takes the GPU's runner",
            "get_punica_wrapper()": "Takes our LoRA products",
            "check_and_update_config(vllm_config)": "Turns off compiling and graphs",
            "register_triton_kernel_overrides()": "Replaces the kernels",
        },
        "vllm.model_executor.models.registry": {
            "_run_in_subprocess(fn)": "Inspects an architecture without a second import",
        },
        "vllm.v1.worker.cpu_worker:CPUWorker": {
            "init_device()": "Takes our runner",
            "determine_available_memory()": "Demands a cache size",
        },
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": {
            "_init_kv_zero_meta()": "Zeroes blocks without Triton",
        },
        "vllm.v1.worker.utils": {
            "_allocate_kv_cache_buffer(raw_size, device)": "Takes memory only as it is written",
        },
        "vllm.model_executor.model_loader.base_loader:BaseModelLoader": {
            "create_model(...)": "Keeps a checkpoint's 16 bits",
        },
        "vllm.model_executor.parameter:BasevLLMParameter": {
            "weight_loader": "Keeps a checkpoint's 16 bits",
        },
        "vllm.model_executor.model_loader.weight_utils": {
            "safe_open": "Reads a checkpoint without mapping it",
        },
        "vllm.model_executor.layers.utils": {
            "dispatch_cpu_unquantized_gemm(layer, ...)": "Sets the `cpu_linear` that we replace",
        },
        "torch.nn.modules.module:Module": {
            "forward": "Replays a drafter's passes from a trace",
        },
        "vllm.v1.attention.backend:AttentionBackend": {
            "forward_includes_kv_cache_update": "Describes our backend",
            "supported_dtypes": "Describes our backend",
            "supports_sliding_window()": "Describes our backend",
            "supports_sink()": "Describes our backend",
        },
        "vllm.lora.punica_wrapper.punica_cpu:PunicaWrapperCPU": {
            "add_lora_linear(y, x, lora_a_stacked, lora_b_stacked, scale, output_slices, ...)": (
                "Copies no weights for each token"
            ),
        },
        "vllm.triton_utils.dispatcher": {
            "register_kernels(overrides)": "Swaps those in cpu/kernels.py, or names a missing one",
        },
        "vllm.v1.worker.gpu.sample.sampler": {
            "gumbel_sample(logits, expanded_idx_mapping, temperature, seed, pos, ...)": (
                "Samples without Triton"
            ),
        },
        "vllm.model_executor.layers.fused_moe.experts.cpu_moe": {
            "cpu_prepack_moe_weight(weight, isa)": "Leaves experts' weights plain",
            "cpu_fused_moe(out, input, w13, w2, w13_bias, w2_bias, topk_weights, topk_ids, act,"
            " isa, skip_weighted)": "Runs experts in PyTorch",
        },
        "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention": {
            "cpu_gdn_attention_core(mixed_qkv, b, a, core_attn_out, layer_name)": (
                "Calls `_forward_core`, as a GPU does"
            ),
        },
        "vllm.utils.torch_utils": {
            "_resolve_layer_name(layer_name)": "Finds the layer for that",
        },
        "vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d": {
            "causal_conv1d_update_cpu(x, conv_state, weight, bias, activation, conv_state_indices,"
            " query_start_loc, pad_slot_id, ...)": "Convolves in PyTorch",
        },
        "vllm.model_executor.layers.mamba.short_conv:ShortConv": {
            "forward_native(hidden_states, output)": "Takes drafts, as on a GPU",
        },
        "vllm._cpu_ops": {
            "mamba_chunk_scan_fwd_cpu(out, final_states, x, dt, A, B, C, D, z, cu_seqlens,"
            " chunk_states, cu_chunk_seqlens)": "Runs Mamba's prefill in PyTorch",
            "selective_state_update_cpu(state, x, dt, A, B, C, D, z, dt_bias, dt_softplus,"
            " state_batch_indices, dst_state_batch_indices, null_block_id, out,"
            " num_accepted_tokens, cu_seqlens)": "Runs Mamba's decode in PyTorch",
        },
    },
    Place.FLASH_ATTENTION: {
        "vllm.v1.attention.backends.flash_attn": {
            "flash_attn_varlen_func(..., seqused_k, ..., return_softmax_lse, ...)": (
                "Hides the keys that need a tree's mask"
            ),
        },
    },
}
