"""Prints the tokens a second at which the embedded engine samples one large group.

    python benchmarks/speed/decode_rate.py MODEL DTYPE [QUANTISATION]

It uses only the public API, so it measures whichever version of asyncrl is on the path.
"""

import sys
import tempfile
import time

import asyncrl

COMPLETIONS = 64
PROMPT_TOKENS = 32
REPLY_TOKENS = 64
STORY = "Once upon a time there was a very long story, which began like this. "


def main(model: str, dtype: str, quantisation: str | None = None) -> None:
    rollout = {"engine": "torch", "device": "cpu"} | ({"quantisation": quantisation} if quantisation else {})
    with tempfile.TemporaryDirectory() as folder:
        service = asyncrl.ServiceClient(run_dir=folder, dtype=dtype, rollout=rollout)
        trainer = service.create_lora_training_client(model, rank=16)
        sampler = trainer.save_weights_and_get_sampling_client()
        prompt = asyncrl.ModelInput.from_ints(trainer.get_tokenizer().encode(STORY * 4)[:PROMPT_TOKENS])
        for seed in (0, COMPLETIONS):  # The first round warms up.
            began = time.perf_counter()
            params = asyncrl.SamplingParams(max_tokens=REPLY_TOKENS, seed=seed)
            sequences = sampler.sample(prompt, COMPLETIONS, params).result().sequences
            rate = sum(len(sequence.tokens) for sequence in sequences) / (time.perf_counter() - began)
    print(rate)


if __name__ == "__main__":
    main(*sys.argv[1:])
