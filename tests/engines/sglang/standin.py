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

INFO = {
    "dp_size": 1,
    "tp_size": 1,
    "pp_size": 1,
    "max_req_len": 256,
    "max_req_input_len": 250,
    "dtype": "float32",
    "enable_lora": True,
    "max_lora_rank": 8,
    "lora_target_modules": ["all"],
}


def take_next_fault(file):
    fault, *later = file.read_text().split() or ["none"]
    file.write_text(" ".join(later))
    return fault


async def answer(fault, request):
    body = await request.json() if request.can_read_body else {}
    if request.path == "/ready" and fault == "never-ready":
        return web.Response(status=503)
    if request.path == "/unload_lora_adapter" and fault == "stuck-unload" and body["lora_name"].startswith("asyncrl"):
        await asyncio.Event().wait()
    if request.path != "/generate":
        return web.json_response(INFO)

    is_reply = "stop" in body["sampling_params"]  # The engine's inspection sends no stop tokens.
    if is_reply and fault == "dies":
        os._exit(3)
    logprob = None if is_reply and fault == "nan" else -1.0
    entry = [logprob, 7, None]
    meta_info = {"input_token_logprobs": [entry, entry], "output_token_logprobs": [entry]}
    return web.json_response({"output_ids": [7], "meta_info": meta_info})


def main():
    parser = argparse.ArgumentParser()
    for flag in ("--faults", "--port", "--config", "--model-path"):
        parser.add_argument(flag)
    options, _ = parser.parse_known_args()
    fault = take_next_fault(Path(options.faults))

    if options.model_path:
        INFO["model_type"] = json.loads(Path(options.model_path, "config.json").read_text())["model_type"]

    keys = json.loads(Path(options.config).read_text())
    print("keys:", keys, "gpus:", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
    if fault == "bad-flag":
        parser.error("unrecognized arguments: --bogus")
    if fault == "no-start":
        raise SystemExit("CUDA out of memory")

    subprocess.Popen(["sleep", "600"])  # Like SGLang's scheduler, this child outlives the main process.
    app = web.Application()

    async def handle(request):
        return await answer(fault, request)

    app.router.add_route("*", "/{route:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=int(options.port), print=None)


if __name__ == "__main__":
    main()
