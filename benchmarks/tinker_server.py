"""Measures the Tinker server with the real SDK, on steps of RL on sums.

python -m benchmarks.tinker_server step    # a step through the server, against the same step in process
python -m benchmarks.tinker_server four    # four clients at once, against each alone: results, memory and time
"""

import argparse
import os
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

import numpy as np
import psutil
import tinker

import asyncrl
from benchmarks.harness.tinker_server import TinkerServer

PROBLEMS = 8
GROUP_SIZE = 8


class Loop:
    """A synchronous RL loop on `api`, which is either `tinker` or `asyncrl`. Its seed decides all that it does."""

    def __init__(self, api, service, model, seed, rank):
        self.api = api
        self.client = service.create_lora_training_client(model, rank=rank, seed=seed).result()
        self.renderer = asyncrl.get_renderer(asyncrl.get_tokenizer(model))
        self.random = random.Random(seed)
        self.replies = []
        self.batches = []
        self.losses = []

    def step(self, like=None):
        """Takes a step, and returns its seconds. It samples for itself, but trains on the batch of the loop `like`.

        Rounding depends on what shares a forward pass, and now and then it decides which token a random number falls
        on. Two loops that each trained on their own replies could be compared only until then.
        """
        began = time.perf_counter()
        sampler = self.client.save_weights_and_get_sampling_client().result()
        asked = [self._ask(sampler) for _ in range(PROBLEMS)]
        data = []
        for prompt, answer, future in asked:
            sequences = future.result().sequences
            rewards = [self._reward(sequence.tokens, answer) for sequence in sequences]
            for sequence, reward in zip(sequences, rewards, strict=True):
                data.append((prompt, sequence, reward - fmean(rewards)))
            self.replies += sequences
        self.batches.append(like.batches[len(self.batches)] if like else data)
        data = [self._datum(*each) for each in self.batches[-1]]
        backward = self.client.forward_backward(data, "importance_sampling")
        self.client.optim_step(self.api.AdamParams(learning_rate=2e-4, eps=1e-8)).result()
        self.losses.append(backward.result().metrics["loss:sum"])
        return time.perf_counter() - began

    def _ask(self, sampler):
        first = self.random.randint(10, 99)
        second = self.random.randint(10, 99)
        chat = [{"role": "user", "content": f"What is {first} + {second}?"}]
        prompt = self.renderer.build_generation_prompt(chat).to_ints()
        params = self.api.SamplingParams(max_tokens=16, seed=self.random.getrandbits(32))
        return prompt, first + second, sampler.sample(self.api.ModelInput.from_ints(prompt), GROUP_SIZE, params)

    def _reward(self, tokens, answer):
        numbers = re.findall(r"\d+", self.renderer.parse_response(tokens)[0]["content"])
        return float(numbers[-1:] == [str(answer)])

    def _datum(self, prompt, sequence, advantage):
        zeros = [0.0] * (len(prompt) - 1)
        tokens = prompt + sequence.tokens
        inputs = {
            "target_tokens": tokens[1:],
            "logprobs": zeros + sequence.logprobs,
            "advantages": zeros + [advantage] * len(sequence.tokens),
        }
        return self.api.Datum(model_input=self.api.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def compare_steps(options, folder):
    with (
        TinkerServer(folder, options.model, is_forked=False) as server,
        server.service_client() as remote,
        asyncrl.ServiceClient(run_dir=folder) as local,
    ):
        served = Loop(tinker, remote, options.model, 0, options.rank)
        in_process = Loop(asyncrl, local, options.model, 0, options.rank)
        seconds = [(served.step(), in_process.step(like=served)) for _ in range(options.steps + 1)][
            1:
        ]  # The first warms up.
    served_seconds, local_seconds = map(sum, zip(*seconds, strict=True))
    print(f"A step takes {served_seconds / options.steps:.2f} s, and {local_seconds / options.steps:.2f} s in process.")
    ratios = [through / local for through, local in seconds]
    print(f"Ratio of the totals: {served_seconds / local_seconds:.3f}. Median ratio: {median(ratios):.3f}.")
    print(agreement(served, in_process))


def compare_clients(options, folder):
    def train(server, seed, like):
        with server.service_client() as service:
            loop = Loop(tinker, service, options.model, seed, options.rank)
            for _ in range(options.steps):
                loop.step(like)
        return loop

    def run(like_by_seed):
        """Returns the loops, the seconds and the peak memory of these clients at once, on a new server."""
        with TinkerServer(folder, options.model, is_forked=False) as server, ThreadPoolExecutor(4) as threads:
            began = time.perf_counter()
            futures = [threads.submit(train, server, seed, like) for seed, like in like_by_seed.items()]
            peak = 0
            while not all(future.done() for future in futures):
                peak = max(peak, resident_bytes(server.process.pid))
                time.sleep(0.2)
            return [future.result() for future in futures], time.perf_counter() - began, peak

    alone = [run({seed: None}) for seed in range(4)]
    together, seconds, peak = run({seed: loops[0] for seed, (loops, _, _) in enumerate(alone)})
    peak_alone = median(each[2] for each in alone)
    print(f"Peak memory: {peak / 1e6:.0f} MB for four, {peak_alone / 1e6:.0f} MB for one: {peak / peak_alone:.2f}×.")
    print(f"Time: {seconds:.0f} s at once, {sum(each[1] for each in alone):.0f} s one after another.")
    for ([one], _, _), other in zip(alone, together, strict=True):
        print(agreement(one, other))


def agreement(one, other):
    pairs = zip(one.replies, other.replies, strict=True)
    same = [(first, second) for first, second in pairs if first.tokens == second.tokens]
    logprob_gap = max(np.abs(np.subtract(first.logprobs, second.logprobs)).max() for first, second in same)
    loss_gap = np.abs(np.subtract(one.losses, other.losses)).max()
    return (
        f"The losses differ by at most {loss_gap:.1e}. {len(same)} of {len(one.replies)} replies are the same, and "
        f"their logprobs differ by at most {logprob_gap:.1e}."
    )


def resident_bytes(pid):
    """Returns a process's resident memory. The trainer and the engine both map the model's file, which counts once."""
    by_file = {}
    anonymous = 0
    for mapping in psutil.Process(pid).memory_maps(grouped=False):
        if mapping.path.startswith("/"):
            key = (mapping.path, mapping.perms, mapping.size)
            by_file[key] = max(by_file.get(key, 0), mapping.rss)
        else:
            anonymous += mapping.rss
    return anonymous + sum(by_file.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["step", "four"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    os.environ["TINKER_TELEMETRY"] = "0"
    with tempfile.TemporaryDirectory() as temporary:
        {"step": compare_steps, "four": compare_clients}[arguments.part](arguments, Path(temporary))
