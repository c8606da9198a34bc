"""A whole RL loop on the Python API. It learns sums in a few minutes on 2 cores: python examples/rl_loop.py"""

import random
import re
import sys
from statistics import fmean

from asyncrl import AdamParams, Datum, EncodedTextChunk, SamplingParams, ServiceClient, get_renderer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 25
PROBLEMS, GROUP_SIZE, LEARNING_RATE = 8, 8, 3e-4

trainer = ServiceClient().create_lora_training_client(MODEL, rank=16, seed=0)
renderer = get_renderer(tokenizer=trainer.get_tokenizer())
chance = random.Random(0)


def reward(tokens: list[int], answer: int) -> float:
    message, _ = renderer.parse_response(tokens)
    return float(re.findall(r"\d+", message["content"])[-1:] == [str(answer)])


def datum(prompt, sequence, advantage: float) -> Datum:
    """Position i holds what is known of token i + 1, and the prompt's positions hold zeros."""
    zeros = [0] * (prompt.length - 1)
    inputs = {
        "target_tokens": zeros + sequence.tokens,
        "logprobs": zeros + sequence.logprobs,
        "advantages": zeros + [advantage] * len(sequence.tokens),
    }
    return Datum(prompt.append(EncodedTextChunk(sequence.tokens[:-1])), inputs)


for step in range(1, STEPS + 1):
    sampler = trainer.save_weights_and_get_sampling_client()
    asked = []
    for _ in range(PROBLEMS):
        a, b = chance.randint(10, 99), chance.randint(10, 99)
        prompt = renderer.build_generation_prompt([{"role": "user", "content": f"What is {a} + {b}?"}])
        params = SamplingParams(max_tokens=16, stop=renderer.get_stop_sequences(), seed=chance.getrandbits(32))
        asked.append((prompt, a + b, sampler.sample(prompt, GROUP_SIZE, params)))

    data_D, means_P = [], []
    for prompt, answer, future in asked:
        sequences_G = future.result().sequences
        rewards_G = [reward(sequence.tokens, answer) for sequence in sequences_G]
        means_P.append(mean := fmean(rewards_G))
        if len(set(rewards_G)) > 1:
            data_D += [datum(prompt, each, r - mean) for each, r in zip(sequences_G, rewards_G, strict=True)]

    trainer.forward_backward(data_D, "importance_sampling")
    rate = LEARNING_RATE * (1 - (step - 1) / STEPS)
    trainer.optim_step(AdamParams(learning_rate=rate, grad_clip_norm=1.0)).result()
    print(f"step {step}/{STEPS}  reward {fmean(means_P):.2f}", flush=True)

print("The adapter is in", trainer.save_weights_for_sampler("final").result().path)
