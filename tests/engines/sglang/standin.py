"""A program that answers like SGLang, for faults that the real server cannot be made to show on demand.

The file named by --faults lists a fault for each start.
"""

import argparse
import asyncio
import json
import os
import subprocess
from pathlib import Path

from aiohttp import web

parser = argparse.ArgumentParser()
for flag in ("--faults", "--port", "--config"):
    parser.add_argument(flag)
options, _ = parser.parse_known_args()
fault, *later = Path(options.faults).read_text().split() or ["none"]
Path(options.faults).write_text(" ".join(later))

INFO = {
    **dict.fromkeys(["dp_size", "tp_size", "pp_size"], 1),
    **{"max_req_len": 256, "max_req_input_len": 250, "model_type": "llama", "dtype": "float32"},
    **{"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["all"]},
}


async def answer(request):
    body = await request.json() if request.can_read_body else {}
    if request.path == "/ready" and fault == "never-ready":
        return web.Response(status=503)
    if request.path == "/unload_lora_adapter" and fault == "stuck-unload" and body["lora_name"].startswith("asyncrl"):
        await asyncio.Event().wait()
    if request.path != "/generate":
        return web.json_response(INFO)
    is_reply = "stop" in body["sampling_params"]
    if is_reply and fault == "dies":
        os._exit(3)
    logprob = None if is_reply and fault == "nan" else -1.0
    meta = dict.fromkeys(["input_token_logprobs", "output_token_logprobs"], ([logprob, 7, None],))
    meta["input_token_logprobs"] *= 2
    return web.json_response({"output_ids": [7], "meta_info": meta})


print(
    "keys:", json.loads(Path(options.config).read_text()), "gpus:", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True
)
if fault == "bad-flag":
    parser.error("unrecognized arguments: --bogus")
if fault == "no-start":
    raise SystemExit("CUDA out of memory")
subprocess.Popen(["sleep", "600"])  # as its scheduler would, this outlives it
app = web.Application()
app.router.add_route("*", "/{route:.*}", answer)
web.run_app(app, host="127.0.0.1", port=int(options.port), print=None)
