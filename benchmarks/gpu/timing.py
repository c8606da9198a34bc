"""Times a training step on each workload, by asyncrl's trainer or by a baseline of padded transformers and peft.

asyncrl's measurements are saved. The baseline, which runs later in another process, checks its logprobs against them.
"""

import argparse
import gc
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from asyncrl.algorithms.losses import LOSSES
from asyncrl.config.schema import Lora, Optimizer
from asyncrl.models.files import ModelFiles
from asyncrl.training.trainer import Trainer
from asyncrl.types import Datum
from benchmarks.gpu.random_model import DEVICE
from benchmarks.harness.groups import make_datum

ON_GPU = DEVICE.type == "cuda"
DTYPE = "bfloat16" if ON_GPU else "float32"
LORA = Lora(rank=32)
MAX_BASELINE_ROWS = 32 if ON_GPU else 2
MAX_LOGPROB_GAP = 0.2 if ON_GPU else 1e-3  # This is the mean difference, as a share of the logprobs' spread.

# A step trains on the data, and returns the logprobs of all the replies' tokens.
Step = Callable[[list[Datum]], np.ndarray]


@dataclass(frozen=True)
class Workload:
    """The lengths, in tokens, of a prompt and of the replies to it, and the number of such groups in a step."""

    prompt: int
    replies: Sequence[int]
    groups: int = 1

    @property
    def reply_tokens(self) -> int:
        return self.groups * sum(self.replies)

    def shortened(self, factor: int) -> "Workload":
        return Workload(self.prompt // factor, [length // factor for length in self.replies], self.groups)


WORKLOADS = {
    "short replies": Workload(200, range(100, 451, 50), groups=16),
    "long prompt": Workload(1000, [200] * 8, groups=8),
    "long replies": Workload(300, range(1000, 8001, 1000)),
}


@dataclass(frozen=True)
class Measurement:
    """What one step cost, and the logprobs that it computed."""

    seconds: float
    peak_gb: float
    logprobs: np.ndarray


def make_data(workload: Workload, vocab_size: int, trim: int = 0) -> list[Datum]:
    """Returns the same random tokens in every process, with `trim` tokens fewer in the prompt and in each reply."""
    generator = np.random.default_rng(0)
    data = []
    for _ in range(workload.groups):
        prompt = generator.integers(2, vocab_size, workload.prompt - trim)
        for length in workload.replies:
            reply = generator.integers(2, vocab_size, length - trim)
            datum = make_datum(prompt, reply)
            inputs = datum.loss_fn_inputs
            inputs["logprobs"][:] = -np.log(vocab_size) * inputs["mask"]  # A random model's ratio is then near 1.
            data.append(datum)
    return data


def asyncrl_step(files: ModelFiles) -> Step:
    trainer = Trainer(files, LORA, DTYPE, DEVICE, 0)

    def step(data: list[Datum]) -> np.ndarray:
        result = trainer.forward_backward(data, LOSSES["cispo"], 1)
        if result.failed_fast_paths:
            print(f"{result.failed_fast_paths} fast paths have failed, and this timing is without them.")
        trainer.optim_step(Optimizer(), 0.0)
        reply_logprobs = []
        for logprobs, datum in zip(result.logprobs_D, data, strict=True):
            reply_logprobs.append(logprobs[datum.loss_fn_inputs["mask"] > 0])
        return np.concatenate(reply_logprobs)

    return step


def pad(rows: Sequence[Sequence[float]]) -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True).to(DEVICE)


def load_baseline(files: ModelFiles) -> peft.PeftModel:
    """Loads the model with an adapter in its own dtype, which is faster than peft's default of float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(files.name, dtype=getattr(torch, DTYPE)).to(DEVICE)
    lora_config = peft.LoraConfig(r=LORA.rank, target_modules="all-linear")
    return peft.get_peft_model(model, lora_config, autocast_adapter_dtype=False).train()


def baseline_step(model: peft.PeftModel, batch_size: int, checkpointing: bool) -> Step:
    """Returns a CISPO step that runs `batch_size` rows a pass, each padded to the longest among them."""
    model.zero_grad()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model.gradient_checkpointing_disable()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=0.0, fused=True)

    def forward_backward(batch: list[Datum]) -> torch.Tensor:
        tokens = pad([datum.model_input.to_ints() for datum in batch])
        reply_start = min(int(datum.loss_fn_inputs["mask"].argmax()) for datum in batch)
        inputs = {}
        for name in batch[0].loss_fn_inputs:
            inputs[name] = pad([datum.loss_fn_inputs[name][reply_start:] for datum in batch])
        logits = model(input_ids=tokens, use_cache=False, logits_to_keep=tokens.shape[1] - reply_start).logits
        targets = inputs["target_tokens"].unsqueeze(2)
        logprobs = logits.float().log_softmax(2).gather(2, targets).squeeze(2)
        ratio = torch.exp(logprobs.detach() - inputs["logprobs"])
        loss = -torch.sum(ratio.clamp(0, 4) * logprobs * inputs["advantages"])
        loss.backward()
        return logprobs.detach()[inputs["mask"] > 0]

    def step(data: list[Datum]) -> np.ndarray:
        logprobs = [forward_backward(data[start : start + batch_size]) for start in range(0, len(data), batch_size)]
        optimizer.step()
        optimizer.zero_grad()
        return torch.cat(logprobs).cpu().numpy()

    return step


def measure(step: Step, workload: Workload, vocab_size: int) -> Measurement:
    """Times a step, after one that warms up on other shapes, since a run's shapes also change at every step."""
    step(make_data(workload, vocab_size, trim=3))
    data = make_data(workload, vocab_size)
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.monotonic()
    logprobs = step(data)
    if ON_GPU:
        torch.cuda.synchronize()
    seconds = time.monotonic() - started
    peak_gb = torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else 0
    return Measurement(seconds, peak_gb, logprobs)


def measure_baseline(model: peft.PeftModel, workload: Workload, vocab_size: int) -> tuple[str, Measurement]:
    """Returns the baseline's fastest setting and its measurement. It halves the rows of a pass while that helps."""
    measurements: dict[str, Measurement] = {}
    rows = min(MAX_BASELINE_ROWS, workload.groups * len(workload.replies))
    while rows:
        best_seconds = min((each.seconds for each in measurements.values()), default=math.inf)
        for checkpointing in (False, True):
            description = f"{rows} rows a pass, checkpointed" if checkpointing else f"{rows} rows a pass"
            with suppress(torch.OutOfMemoryError):
                measurements[description] = measure(baseline_step(model, rows, checkpointing), workload, vocab_size)
                print(f"{description}: {measurements[description].seconds:.2f} s")
                break
            gc.collect()  # This is outside the handler, where the traceback no longer holds the activations.
            torch.cuda.empty_cache()
        if not checkpointing and measurements[description].seconds > best_seconds:
            break
        rows //= 2
    if not measurements:
        sys.exit("The baseline does not fit this GPU.")
    return min(measurements.items(), key=lambda item: item[1].seconds)


def necessary_flops(config: transformers.LlamaConfig, workload: Workload) -> float:
    """Returns the least that a step needs: the prompt once, no gradient for the base weights, and no recomputation."""
    width = config.hidden_size
    key_value_width = config.num_key_value_heads * config.head_dim
    weights_per_layer = width * (2 * width + 2 * key_value_width + 3 * config.intermediate_size)
    reply_tokens = sum(workload.replies)
    attended_pairs = workload.prompt**2 / 2
    attended_pairs += sum(length * (workload.prompt + length / 2) for length in workload.replies)
    projections = 4 * config.num_hidden_layers * weights_per_layer * (workload.prompt + reply_tokens)
    attention = 12 * config.num_hidden_layers * width * attended_pairs
    output_head = 4 * config.vocab_size * width * reply_tokens
    return workload.groups * (projections + attention + output_head)


def compare_with_asyncrl(baseline: Measurement, saved: Path) -> str:
    """Returns a sentence on how the two trainers compare. Exits if their logprobs disagree."""
    if not saved.exists():
        return "asyncrl left no result to compare."
    with np.load(saved) as ours:
        gap = np.abs(ours["logprobs"] - baseline.logprobs).mean() / baseline.logprobs.std()
        speedup = baseline.seconds / ours["seconds"]
    if not gap < MAX_LOGPROB_GAP:  # This also catches NaN.
        sys.exit(f"asyncrl's logprobs differ from the baseline's by {gap:.2g} of their spread.")
    return f"asyncrl is {speedup:.2f} times as fast, and its logprobs differ by {gap:.2g} of their spread."


def describe(measurement: Measurement, files: ModelFiles, workload: Workload, peak_tflops: float) -> str:
    if not np.isfinite(measurement.logprobs).all():
        sys.exit("Some logprobs are not finite.")
    rate = f"{workload.reply_tokens / measurement.seconds:,.0f} tokens a second"
    if not ON_GPU:
        return rate
    share = necessary_flops(files.config, workload) / measurement.seconds / (peak_tflops * 1e12)
    return f"{rate} in {measurement.peak_gb:.1f} GB, at {share:.1%} of the peak"


def time_asyncrl(files: ModelFiles, workloads: Mapping[str, Workload], results: Path, peak_tflops: float) -> None:
    step = asyncrl_step(files)
    for name, workload in workloads.items():
        measurement = measure(step, workload, files.vocab_size)
        print(f"{name}: {describe(measurement, files, workload, peak_tflops)}.")
        np.savez(results / f"{name}.npz", seconds=measurement.seconds, logprobs=measurement.logprobs)


def time_baseline(files: ModelFiles, workloads: Mapping[str, Workload], results: Path, peak_tflops: float) -> None:
    model = load_baseline(files)
    for name, workload in workloads.items():
        setting, measurement = measure_baseline(model, workload, files.vocab_size)
        comparison = compare_with_asyncrl(measurement, results / f"{name}.npz")
        print(f"{name}, {setting}: {describe(measurement, files, workload, peak_tflops)}. {comparison}")


def main(arguments: argparse.Namespace) -> None:
    factor = 16 if arguments.size == "tiny" else 1
    workloads = {name: workload.shortened(factor) for name, workload in WORKLOADS.items()}
    time_trainer = time_asyncrl if arguments.trainer == "asyncrl" else time_baseline
    time_trainer(ModelFiles(arguments.model), workloads, arguments.results, arguments.peak_tflops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("results", type=Path)
    parser.add_argument("size")
    parser.add_argument("trainer", choices=["asyncrl", "baseline"])
    parser.add_argument("peak_tflops", type=float)
    main(parser.parse_args())
