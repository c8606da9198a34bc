"""Compares the greedy replies of a quickstart run's export under llama.cpp with asyncrl's own, on the held-out sums.

    python -m benchmarks.llama_cpp_replies RUN CONVERT_HF_TO_GGUF LLAMA_SERVER [OUTTYPE...]

llama.cpp is sent only the messages, so its chat template and its tokenizer are tested too.
"""

import json
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

from benchmarks.harness.runs import ASYNCRL, read_jsonl, wait_until
from benchmarks.harness.scraping import free_port, get

MAX_TOKENS = 16
# By default, llama.cpp rounds its cache to 16 bits whatever the model's type, and its flash attention does so too.
FLOAT32_CACHE = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


def own_replies(run: str, folder: Path) -> dict[str, str]:
    output = folder / "eval.jsonl"
    subprocess.run([*ASYNCRL, "eval", run, "dtype=float32", "--output", output], check=True)
    chats = [record["messages"][0] for record in read_jsonl(output)]
    return {question["content"]: reply["content"] for question, reply in chats}


def is_ready(port: int) -> bool:
    with suppress(OSError):
        return get(port, "/health")[0] == 200
    return False


def llama_reply(port: int, question: str) -> str:
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": MAX_TOKENS}
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode()) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def main(run: str, converter: str, server: str, *outtypes: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = own_replies(run, folder)
        subprocess.run([*ASYNCRL, "export", run, folder / "model", "--merge"], check=True)
        for outtype in outtypes or ["f32"]:
            model = folder / f"{outtype}.gguf"
            convert = [sys.executable, converter, folder / "model", "--outtype", outtype, "--outfile", model]
            subprocess.run(convert, check=True, stderr=subprocess.DEVNULL)
            port = free_port()
            command = [server, "--model", model, "--jinja", *FLOAT32_CACHE, "--port", str(port)]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                try:
                    wait_until(lambda port=port: is_ready(port))
                    replies = {question: llama_reply(port, question) for question in expected}
                finally:
                    process.terminate()
            different = [question for question in expected if replies[question] != expected[question]]
            print(f"{outtype}: {len(expected) - len(different)} of {len(expected)} replies are equal.", flush=True)
            for question in different[:5]:
                print(f"  {question} {expected[question]!r} here, and {replies[question]!r} there")


if __name__ == "__main__":
    main(*sys.argv[1:])
