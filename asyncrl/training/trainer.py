"""The trainer on one device: a frozen base model, and one or more LoRA adapters with an optimizer each."""

import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from asyncrl.config.schema import Lora, Optimizer
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.base import BaseModel, language_model
from asyncrl.models.compiler import COMPILER_ERRORS, may_compile
from asyncrl.models.fast_paths import FastPath
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.models.routing import route_keys
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.heap import return_freed_memory
from asyncrl.training.backend import FIRST_ADAPTER, BackwardResult
from asyncrl.training.budget import gathered_bytes, microbatch_threads, recomputed_layers, token_budget
from asyncrl.training.data import ranking_ids, weighted_datum
from asyncrl.training.determinism import Determinism
from asyncrl.training.hidden_states import choose_packing
from asyncrl.training.kernel_trial import disable_compiled_kernels, enable_compiled_kernels, trial_data, trial_weights
from asyncrl.training.logprobs import TokenScores, reward_head_outputs, token_logprobs
from asyncrl.training.lora import (
    Parameters,
    add_lora,
    new_expert_parameters,
    new_parameters,
    peft_config_json,
    use_adapter,
)
from asyncrl.training.loss import LossFunction
from asyncrl.training.packing import Microbatch, pack_rankings, with_tokens
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.scored import logprobs_by_datum, scored_positions, with_loss_inputs
from asyncrl.training.sharding import shard
from asyncrl.training.state import load_state, save_state
from asyncrl.training.throughput import FlopCounter, peak_flops
from asyncrl.training.trained_adapter import TrainedAdapter
from asyncrl.types import Datum, Floats, Routes
from asyncrl.weights.adapter import HEAD, Adapter, Attribute

log = logging.getLogger(__name__)

T = TypeVar("T")

_MIN_TOKEN_BUDGET = 16


class _MicrobatchResult(NamedTuple):
    """One microbatch's part of a `BackwardResult`, and its gradient for each parameter. All is on the device."""

    logprobs_N: Tensor
    sums: Tensor
    """The loss, the entropy, the clipped tokens, the replayed routes and the changed routes."""
    gradients: Sequence[Tensor | None]


class Trainer:
    """Trains adapters on one device. It implements `MultiAdapterBackend`, which documents its methods.

    With `attributes` it trains a reward model, whose head has one output for each attribute. With a `rank_group` it is
    one rank of a `DistributedTrainer`: every rank must then make the same calls, each with its own part of the data.
    """

    def __init__(
        self,
        files: ModelFiles,
        lora: Lora,
        dtype: str,
        device: torch.device,
        seed: int,
        pack_tokens: int | None = None,
        attributes: Sequence[Attribute] = (),
        rank_group: RankGroup | None = None,
        sharded: bool = False,
    ) -> None:
        self._files = files
        self._rank_group = rank_group
        self._shard_group = rank_group if sharded else None

        shards = self._shard_group.size if self._shard_group else 1
        self._sizes = sizes(files, lora, dtype)
        spec = AdapterSpec(files, lora)
        parameters: Parameters = {}

        def add_lora_and_shard(model: Any) -> None:
            parameters.update(add_lora(model, spec, seed))
            assert rank_group is not None
            # All ranks must gather the same layers, so the one with the least memory decides.
            spare_bytes = -rank_group.all_reduce_max(-gathered_bytes(device, self._sizes, shards))
            shard(model, language_model(model, files), parameters.values(), device, spare_bytes)

        # FSDP must see the LoRA layers, so a sharded model gets them while it is being loaded.
        self._base_model = BaseModel(files, dtype, device, add_lora_and_shard if sharded else None)
        self._packer = choose_packing(self._base_model)
        if not sharded:
            parameters.update(add_lora(self._base_model.model, spec, seed))
        parameters.update(new_expert_parameters(spec, seed, device))
        if mismatch := spec.first_mismatch(parameters):  # peft interprets target names by rules of its own.
            raise UserError(f"peft adapts other weights than lora.targets names ({mismatch}). Choose other targets.")

        self._score: Callable[[BaseModel, Microbatch, Sequence[Datum]], TokenScores] = token_logprobs
        if attributes:
            head_A_H = torch.zeros(len(attributes), self._base_model.hidden_size, device=device)
            parameters[HEAD] = torch.nn.Parameter(head_A_H)
            self._score = partial(reward_head_outputs, parameters[HEAD])
        self._adapter = TrainedAdapter(spec, parameters, peft_config_json(spec, files, attributes))
        self._adapters = {FIRST_ADAPTER: self._adapter}
        self.select_adapter(FIRST_ADAPTER)

        self._determinism = Determinism(device, is_sharded=bool(self._shard_group))
        if may_compile(device):
            self._determinism.run(self._enable_compiled_kernels)
        is_fused = FastPath.FUSED_LAYERS in self._base_model.fast_paths
        self._token_budget = token_budget(pack_tokens, device, self._sizes, shards, is_fused)
        self._flop_counter = FlopCounter(files, has_logits=not attributes)
        self._peak_flops = peak_flops(device, dtype)
        self._microbatch_threads = 1 if rank_group else microbatch_threads(device)
        return_freed_memory()

    @property
    def parameters(self) -> Parameters:
        return self._adapter.parameters

    @property
    def peft_config(self) -> str:
        return self._adapter.peft_config

    @property
    def target_network(self) -> Adapter | None:
        return self._adapter.target_network

    @target_network.setter
    def target_network(self, weights: Adapter | None) -> None:
        self._adapter.target_network = weights

    def add_adapter(self, number: int, lora: Lora, seed: int) -> None:
        spec = AdapterSpec(self._files, lora)
        parameters = new_parameters(spec.shapes, seed, self._base_model.device)
        self._adapters[number] = TrainedAdapter(spec, parameters, peft_config_json(spec, self._files))

    def select_adapter(self, number: int) -> None:
        self._adapter = self._adapters[number]
        use_adapter(self._base_model, self._adapter.spec, self.parameters)

    def remove_adapter(self, number: int) -> None:
        removed = self._adapters.pop(number)
        if removed is self._adapter:
            use_adapter(self._base_model, removed.spec, {})
        removed.parameters.clear()
        removed.optimizer.state.clear()
        removed.optimizer.param_groups.clear()
        return_freed_memory()

    def forward(self, data: Sequence[Datum], weights: Adapter | None = None) -> list[Floats]:
        with self._temporary_weights(safetensors.torch.load(weights.data) if weights else None):
            return self._with_retries(lambda: self._forward(data))

    def forward_with_logits(self, data: Sequence[Datum], weights: Adapter) -> list[Floats]:
        with self._temporary_weights(safetensors.torch.load(weights.data)):
            return self._with_retries(lambda: self._forward_with_logits(data))

    def forward_backward(self, data: Sequence[Datum], loss: LossFunction, denominator: float) -> BackwardResult:
        result, gradients = self._with_retries(lambda: self._forward_backward(data, loss, denominator))
        # Gradients are accumulated only here, so an attempt that ran out of memory adds nothing.
        for name, gradient in gradients.items():
            parameter = self.parameters[name]
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        if not math.isfinite(result.loss):
            self._adapter.has_nonfinite_loss = True
        return result

    def optim_step(self, settings: Optimizer, learning_rate: float) -> float:
        if self._rank_group:
            self._all_reduce_gradients(self._rank_group)
        max_norm = settings.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), max_norm).item()
        if self._adapter.has_nonfinite_loss:
            norm = math.nan
        if math.isfinite(norm):
            self._adapter.optimizer.param_groups[0].update(
                lr=learning_rate,
                betas=(settings.beta1, settings.beta2),
                eps=settings.eps,
                weight_decay=settings.weight_decay,
            )
            self._adapter.optimizer.step()
        self.drop_gradients()
        return norm

    def drop_gradients(self) -> None:
        self._adapter.optimizer.zero_grad()
        self._adapter.has_nonfinite_loss = False

    def snapshot(self, dtype: str = "float32") -> Adapter:
        torch_dtype = getattr(torch, dtype)
        tensors = {name: parameter.detach().to("cpu", torch_dtype) for name, parameter in self.parameters.items()}
        return Adapter(safetensors.torch.save(tensors, {"format": "pt"}))

    def save(self) -> bytes:
        return save_state(self.parameters, self._adapter.optimizer, self.target_network)

    def load(self, saved: bytes) -> None:
        self.target_network = load_state(saved, self.parameters, self._adapter.optimizer)
        self.drop_gradients()

    def start_from(self, adapter: Adapter) -> None:
        self._adapter.optimizer.state.clear()
        self.target_network = None
        self.drop_gradients()
        with torch.no_grad():
            for name, tensor in safetensors.torch.load(adapter.data).items():
                self.parameters[name].copy_(tensor)

    def _enable_compiled_kernels(self) -> None:
        data = trial_data(self._base_model)
        (microbatch,) = self._packer([datum.model_input.to_ints() for datum in data], sys.maxsize)
        with self._temporary_weights(trial_weights(self.parameters)):
            enable_compiled_kernels(self._base_model, microbatch, data, self._gradients_of, bool(self._shard_group))

    def _forward(self, data: Sequence[Datum]) -> list[Floats]:
        @torch.no_grad()  # The grad mode belongs to a thread, so it is set in the thread that computes.
        def compute(microbatch: Microbatch) -> Tensor:
            return self._score(self._base_model, microbatch, data).logprobs_N

        return logprobs_by_datum(list(self._map_microbatches(compute, data, backward=False)), data)

    def _forward_with_logits(self, data: Sequence[Datum]) -> list[Floats]:
        @torch.no_grad()
        def compute(microbatch: Microbatch) -> tuple[Tensor, Tensor]:
            scores = token_logprobs(self._base_model, microbatch, data, with_logits=True)
            assert scores.logits_N is not None
            return scores.logprobs_N, scores.logits_N

        results = list(self._map_microbatches(compute, data, backward=False))
        logprobs_D = logprobs_by_datum([(microbatch, logprobs_N) for microbatch, (logprobs_N, _) in results], data)
        logits_D = logprobs_by_datum([(microbatch, logits_N) for microbatch, (_, logits_N) in results], data)
        return [np.stack(rows) for rows in zip(logprobs_D, logits_D, strict=True)]

    def _forward_backward(
        self, data: Sequence[Datum], loss: LossFunction, denominator: float
    ) -> tuple[BackwardResult, dict[str, Tensor]]:
        """Returns the result and the gradients by parameter name. It leaves the parameters' `grad` alone.

        Nothing is read from the device until all microbatches are queued, so a GPU never waits for the host.
        """
        score = partial(token_logprobs, with_logits=True) if loss.reads_logits else self._score

        def compute(microbatch: Microbatch) -> _MicrobatchResult:
            logprobs_N, entropy_N, routing, logits_N = score(self._base_model, microbatch, data)
            microbatch_data = [data[index] for index in microbatch.nodes_by_datum]
            terms = loss.terms(with_loss_inputs(logprobs_N, microbatch_data, logits_N))
            value = terms.loss.sum() / denominator
            gradients = self._gradients_of(value)
            zero = value.new_zeros(())
            clipped = zero if terms.clipped is None else terms.clipped.sum()
            route_counts = routing.count_changes()
            sums = [value.detach(), entropy_N.sum(), clipped, *([zero, zero] if route_counts is None else route_counts)]
            return _MicrobatchResult(logprobs_N.detach(), torch.stack([each.double() for each in sums]), gradients)

        began = time.perf_counter()
        logprobs = []
        sums = torch.zeros(5, dtype=torch.float64, device=self._base_model.device)
        gradient_sums: dict[str, Tensor] = {}
        for microbatch, result in self._map_microbatches(compute, data, backward=True):
            logprobs.append((microbatch, result.logprobs_N))
            sums += result.sums
            _accumulate(gradient_sums, dict(zip(self.parameters, result.gradients, strict=True)))

        total_loss, entropy, clipped, replayed_routes, changed_routes = sums.tolist()
        flops = sum(self._flop_counter.count(microbatch, len(logprobs_N)) for microbatch, logprobs_N in logprobs)
        totals = BackwardResult(
            loss=total_loss,
            logprobs_D=logprobs_by_datum(logprobs, data),
            entropy=entropy,
            clipped=int(clipped),
            computed_tokens=sum(microbatch.size for microbatch, _ in logprobs),
            replayed_routes=int(replayed_routes),
            changed_routes=int(changed_routes),
            seconds=time.perf_counter() - began,
            seconds_at_peak=flops / self._peak_flops if self._peak_flops else None,
            failed_fast_paths=len(self._base_model.fast_paths.failed),
        )
        return totals, gradient_sums

    def _gradients_of(self, value: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(value, list(self.parameters.values()), allow_unused=True)

    def _microbatches(self, data: Sequence[Datum]) -> list[Microbatch]:
        """Packs the data within the token budget, and leaves out any microbatch that has no scored token."""
        sequences = [datum.model_input.to_ints() for datum in data]
        keys = [_sharing_keys(tokens, datum.routes) for tokens, datum in zip(sequences, data, strict=True)]
        if rankings := ranking_ids(data):
            packed = pack_rankings(self._packer, keys, rankings, self._token_budget)
        else:
            packed = self._packer(keys, self._token_budget)
        microbatches = [with_tokens(microbatch, sequences) for microbatch in packed]
        scored_indices = {index for index, datum in enumerate(data) if len(scored_positions(datum)) > 0}
        return [microbatch for microbatch in microbatches if not scored_indices.isdisjoint(microbatch.nodes_by_datum)]

    def _map_microbatches(
        self, compute: Callable[[Microbatch], T], data: Sequence[Datum], backward: bool
    ) -> Iterator[tuple[Microbatch, T]]:
        """Yields each microbatch of the data with what `compute` returned for it.

        The order does not depend on the number of threads, so sums over the results do not either.
        """
        microbatches = self._microbatches(data)
        # All ranks gather each sharded layer together, so a rank with fewer microbatches makes up with dummy passes.
        dummy_passes = 0
        if self._shard_group:
            dummy_passes = self._shard_group.all_reduce_max(len(microbatches)) - len(microbatches)

        regular = [microbatch for microbatch in microbatches if microbatch.size <= self._token_budget]
        oversized = [microbatch for microbatch in microbatches if microbatch.size > self._token_budget]
        if self._microbatch_threads > 1 and len(regular) > 1:
            with ThreadPoolExecutor(self._microbatch_threads, "microbatch") as threads:
                yield from zip(regular, threads.map(compute, regular), strict=True)
        else:
            for microbatch in regular:
                yield microbatch, compute(microbatch)
        for microbatch in oversized:
            layers = recomputed_layers(microbatch.size, self._token_budget, self._sizes, len(self._base_model.layers))
            with self._base_model.gradient_checkpointing(layers):
                result = compute(microbatch)
            yield microbatch, result
        for _ in range(dummy_passes):
            self._dummy_pass(backward)

    def _dummy_pass(self, backward: bool) -> None:
        """Runs one token through the model and discards the result, only to join the other ranks' collectives."""
        data = [weighted_datum(tokens=[0, 0], weights=[0, 1])]
        (microbatch,) = self._microbatches(data)
        with torch.set_grad_enabled(backward):
            logprobs_N = self._score(self._base_model, microbatch, data).logprobs_N
        if backward:
            self._gradients_of(logprobs_N.sum())

    def _with_retries(self, attempt: Callable[[], T]) -> T:
        """Returns `attempt()`. It tries again after memory has run out, or compiling for a new shape has failed."""
        budget_before = self._token_budget
        while True:
            try:
                return self._determinism.run(attempt)
            except COMPILER_ERRORS as error:
                disable_compiled_kernels(self._base_model, error, is_sharded=bool(self._shard_group))
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                try:
                    self._halve_token_budget()
                except UserError:
                    self._token_budget = budget_before  # Data that can never fit must not slow down later calls.
                    raise

    def _halve_token_budget(self) -> None:
        if self._shard_group:  # The other ranks are in the middle of a pass, so this one cannot start again.
            raise UserError(f"A rank ran out of memory. Set learner.pack_tokens below {self._token_budget}.")
        if self._token_budget <= _MIN_TOKEN_BUDGET:
            raise UserError(
                "The learner runs out of memory even with one sequence at a time. Lower sampling.max_tokens, "
                "or give it more: `asyncrl check` estimates what it needs."
            )
        self._token_budget //= 2
        self._microbatch_threads = 1
        log.warning("Out of memory. Going on with learner.pack_tokens = %d.", self._token_budget)

    def _all_reduce_gradients(self, rank_group: RankGroup) -> None:
        """Sums the gradients over all ranks, and tells every rank of a non-finite loss on any, in one collective.

        A parameter that has no gradient on any rank keeps none, so Adam skips it as it would on a single rank.
        """
        parameters = list(self.parameters.values())
        flags = [self._adapter.has_nonfinite_loss, *(parameter.grad is not None for parameter in parameters)]
        pieces = [torch.tensor(flags, dtype=torch.float32, device=rank_group.device)]
        for parameter in parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pieces.append(gradient.flatten())

        total = rank_group.all_reduce(torch.cat(pieces))
        flag_sums, *gradient_sums = total.split([len(piece) for piece in pieces])
        self._adapter.has_nonfinite_loss, *has_gradient = (flag_sums > 0).tolist()
        for parameter, exists, gradient in zip(parameters, has_gradient, gradient_sums, strict=True):
            parameter.grad = gradient.view_as(parameter).clone() if exists else None

    @contextmanager
    def _temporary_weights(self, tensors: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Puts other weights in place of the current ones for the duration of the block."""
        current = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            if tensors is not None:
                for name, parameter in self.parameters.items():
                    parameter.data = tensors[name].to(parameter)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = current[name]


def _accumulate(sums: dict[str, Tensor], gradients: Mapping[str, Tensor | None]) -> None:
    """Adds one microbatch's gradients to the sums, in a few kernels for all the parameters together."""
    present = {name: gradient for name, gradient in gradients.items() if gradient is not None}
    if names := [name for name in present if name in sums]:
        torch._foreach_add_([sums[name] for name in names], [present[name] for name in names])
    for name in present.keys() - sums.keys():
        sums[name] = present[name].contiguous()


def _sharing_keys(tokens: list[int], routes: Routes | None) -> list[int]:
    """Returns the numbers by which a sequence is packed. Sequences share a node only if its experts agree too."""
    if routes is None:
        return tokens
    return [token + key for token, key in zip(tokens, route_keys(routes), strict=True)]


def _is_out_of_memory(error: Exception) -> bool:
    # torch has an exception class only for a GPU's memory. Its CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)
