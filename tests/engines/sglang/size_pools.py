"""Has SGLang's own code parse a command line, and size its cache or its CUDA graphs for a GPU that is only described.

It runs in SGLang's environment, and takes the path of a JSON list of cases. For each it writes a JSON file. A case
with "free" has the GPU's free bytes before and after the weights are loaded, and gets the cache that SGLang allocates.
A case with "gpu_bytes" gets the sizes of the graphs.
"""

# ruff: noqa: E402 - SGLang can be imported only after the patches for a CPU, which load_adapters.py applies.

import json
import multiprocessing
import os
import runpy
import sys
import traceback
from pathlib import Path

start_runner = runpy.run_path(str(Path(__file__).with_name("load_adapters.py")))["start_runner"]

from sglang.srt.arg_groups import cuda_graph_hook, memory_hook
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.server_args import prepare_server_args

GIB = 1 << 30


def allocate_cache(flags, free_before, free_after):
    runner = start_runner(flags)
    kv_cache_configurator.get_available_gpu_memory = lambda *args, **kwargs: free_after / GIB
    runner.init_kv_cache_configurator(None)
    pools = runner.kv_cache_configurator.configure(pre_model_load_memory=free_before / GIB)
    kv_bytes = pools.token_to_kv_pool.get_kv_size_bytes()
    states = getattr(pools.req_to_token_pool, "mamba_pool", None)
    state_bytes = states.mamba_cache.mem_usage_bytes() if states else 0
    return {
        "tokens": pools.max_total_num_tokens,
        "requests": pools.max_running_requests,
        "bytes": int(sum(kv_bytes) if isinstance(kv_bytes, tuple) else kv_bytes) + int(state_bytes),
    }


def size_graphs(flags, gpu_bytes):
    arguments = prepare_server_args([*flags, "--device", "cuda"])
    memory_hook.get_device_memory_capacity = lambda device: gpu_bytes >> 20
    cuda_graph_hook.parse_cuda_graph_config(arguments)
    memory_hook.handle_gpu_memory_settings(arguments)
    graphs = memory_hook.resolving_view(arguments).cuda_graph_config
    return {
        "decode": max(graphs.decode.bs),
        "prefill": max(graphs.prefill.bs),
        "reserved_mib": memory_hook.reserve_for_graph_mb(arguments),
    }


def run_case(case):
    result = Path(case["result"])
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{result}.rendezvous"
    try:
        if "free" in case:
            outcome = allocate_cache(case["flags"], *case["free"])
        else:
            outcome = size_graphs(case["flags"], case["gpu_bytes"])
    except (Exception, SystemExit):
        outcome = {"error": traceback.format_exc()}
    result.write_text(json.dumps(outcome))


if __name__ == "__main__":
    for each in json.loads(Path(sys.argv[1]).read_text()):
        # SGLang keeps its settings in globals, so each case needs a process of its own.
        process = multiprocessing.get_context("fork").Process(target=run_case, args=[each])
        process.start()
        process.join()
