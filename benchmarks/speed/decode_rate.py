"""Prints the tokens a second at which the embedded engine samples one large group.

    python benchmarks/speed/decode_rate.py MODEL DTYPE [QUANTISATION]

It uses only the public API, so it measures whichever version of asyncrl is on the path.
"""

import sys
import tempfile
import time
from collections.abc import Callable

import asyncrl

COMPLETIONS = 64
PROMPT_TOKENS = 32
REPLY_TOKENS = 64
STORY = "Once upon a time there was a very long story, which began like this. "


def measure(
    model: str, dtype: str, quantisation: str | None = None, after_warm_up: Callable[[], None] = lambda: None
) -> float:
    rollout = {"engine": "torch", "device": "cpu"} | ({"quantisation": quantisation} if quantisation else {})
    with tempfile.TemporaryDirectory() as folder:
        service = asyncrl.ServiceClient(run_dir=folder, dtype=dtype, rollout=rollout)
        trainer = service.create_lora_training_client(model, rank=16)
        sampler = trainer.save_weights_and_get_sampling_client()
        prompt = asyncrl.ModelInput.from_ints(trainer.get_tokenizer().encode(STORY * 4)[:PROMPT_TOKENS])

        def sample(seed: int) -> int:
            """Samples the group, and returns its number of tokens."""
            params = asyncrl.SamplingParams(max_tokens=REPLY_TOKENS, seed=seed)
            sequences = sampler.sample(prompt, COMPLETIONS, params).result().sequences
            return sum(len(sequence.tokens) for sequence in sequences)

        sample(seed=0)
        after_warm_up()
        began = time.perf_counter()
        tokens = sample(seed=COMPLETIONS)
        return tokens / (time.perf_counter() - began)


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
