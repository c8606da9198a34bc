"""A whole RL loop on the Python API. It learns sums in a few minutes on 2 cores: python examples/rl_loop.py"""

import random
import re
import sys
from statistics import fmean

from asyncrl import AdamParams, Datum, EncodedTextChunk, SamplingParams, ServiceClient, get_renderer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if len(sys.argv) > 2 else 25
PROBLEMS = 8
GROUP_SIZE = 8
LEARNING_RATE = 3e-4

trainer = ServiceClient().create_lora_training_client(MODEL, rank=16, seed=0)
renderer = get_renderer(tokenizer=trainer.get_tokenizer())
rng = random.Random(0)


def reward(tokens: list[int], answer: int) -> float:
    """Returns 1 if the completion's last number is the answer, and 0 otherwise."""
    message, _ = renderer.parse_response(tokens)
    numbers = re.findall(r"\d+", message["content"])
    return 1.0 if numbers and numbers[-1] == str(answer) else 0.0


def datum(prompt, sequence, advantage: float) -> Datum:
    """Returns one training sequence. Position i describes token i + 1, and zeros mask out the prompt."""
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
        a = rng.randint(10, 99)
        b = rng.randint(10, 99)
        prompt = renderer.build_generation_prompt([{"role": "user", "content": f"What is {a} + {b}?"}])
        params = SamplingParams(max_tokens=16, stop=renderer.get_stop_sequences(), seed=rng.getrandbits(32))
        asked.append((prompt, a + b, sampler.sample(prompt, GROUP_SIZE, params)))

    data = []
    group_means = []
    for prompt, answer, future in asked:
        sequences_G = future.result().sequences
        rewards_G = [reward(sequence.tokens, answer) for sequence in sequences_G]
        baseline = fmean(rewards_G)
        group_means.append(baseline)
        if len(set(rewards_G)) > 1:  # Equal rewards would give only zero advantages.
            for sequence, score in zip(sequences_G, rewards_G, strict=True):
                data.append(datum(prompt, sequence, score - baseline))

    trainer.forward_backward(data, "importance_sampling")
    rate = LEARNING_RATE * (1 - (step - 1) / STEPS)
    trainer.optim_step(AdamParams(learning_rate=rate, grad_clip_norm=1.0)).result()
    print(f"step {step}/{STEPS}  reward {fmean(group_means):.2f}", flush=True)

print("The adapter is in", trainer.save_weights_for_sampler("final").result().path)
