"""The trainer on one device: a frozen base model, a LoRA adapter and its optimizer."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from asyncrl.config.schema import Lora, Optimizer
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.base import BaseModel, language_model
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.models.routing import Routing, route_keys
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.heap import return_freed_memory
from asyncrl.training.backend import BackwardResult
from asyncrl.training.budget import microbatch_threads, token_budget
from asyncrl.training.data import ranking_ids, weighted_datum
from asyncrl.training.hidden_states import choose_packing
from asyncrl.training.logprobs import reward_head_outputs, token_logprobs
from asyncrl.training.lora import LoraLayers, add_expert_lora, add_lora
from asyncrl.training.loss import LossFunction
from asyncrl.training.packing import Microbatch, pack_rankings, with_tokens
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.scored import scatter_logprobs, scored_positions, with_loss_inputs, zero_logprobs
from asyncrl.training.sharding import shard
from asyncrl.training.state import load_state, save_state
from asyncrl.types import Datum, Floats, Routes
from asyncrl.weights.adapter import HEAD, Adapter, Attribute

log = logging.getLogger(__name__)

T = TypeVar("T")

_MIN_TOKEN_BUDGET = 16


class _MicrobatchResult(NamedTuple):
    """One microbatch's part of a `BackwardResult`, and its gradient for each parameter."""

    logprobs_N: Tensor
    loss: float
    entropy: float
    clipped: int
    routing: Routing
    gradients: Sequence[Tensor | None]


class Trainer:
    """Trains an adapter on one device. It implements `TrainerBackend`, which documents its methods.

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
        self._rank_group = rank_group
        self._shard_group = rank_group if sharded else None

        spec = AdapterSpec(files, lora)
        lora_layers: LoraLayers | None = None

        def add_lora_and_shard(model: Any) -> None:
            nonlocal lora_layers
            lora_layers = add_lora(model, spec, seed)
            shard(model, language_model(model, files), lora_layers.parameters.values(), device)

        # FSDP must see the LoRA layers, so a sharded model gets them while it is being loaded.
        self._base_model = BaseModel(files, dtype, device, add_lora_and_shard if sharded else None)
        self._packer = choose_packing(self._base_model)
        if lora_layers is None:
            lora_layers = add_lora(self._base_model.model, spec, seed)
        self.parameters = lora_layers.parameters | add_expert_lora(self._base_model, spec, seed)
        if mismatch := spec.first_mismatch(self.parameters):  # peft interprets target names by rules of its own.
            raise UserError(f"peft adapts other weights than lora.targets names ({mismatch}). Choose other targets.")
        self.peft_config = lora_layers.config_json(files, attributes)

        shards = self._shard_group.size if self._shard_group else 1
        self._token_budget = token_budget(pack_tokens, device, sizes(files, lora, dtype), shards)
        self._microbatch_threads = 1 if rank_group else microbatch_threads(device)
        return_freed_memory()

        self._score = token_logprobs
        if attributes:
            head_A_H = torch.zeros(len(attributes), self._base_model.hidden_size, device=device)
            self.parameters[HEAD] = torch.nn.Parameter(head_A_H)
            self._score = partial(reward_head_outputs, self.parameters[HEAD])
        self._optimizer = torch.optim.AdamW(self.parameters.values(), fused=True)
        self._nonfinite = False  # Whether any loss since the last step was not finite.

    def forward(self, data: Sequence[Datum], weights: Adapter | None = None) -> list[Floats]:
        with self._temporary_weights(weights):
            return self._retry_on_oom(lambda: self._forward(data))

    def forward_backward(self, data: Sequence[Datum], loss: LossFunction, denominator: float) -> BackwardResult:
        result, gradients = self._retry_on_oom(lambda: self._forward_backward(data, loss, denominator))
        # Gradients are accumulated only here, so an attempt that ran out of memory adds nothing.
        for name, gradient in gradients.items():
            parameter = self.parameters[name]
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        if not math.isfinite(result.loss):
            self._nonfinite = True
        return result

    def optim_step(self, settings: Optimizer, learning_rate: float) -> float:
        if self._rank_group:
            self._all_reduce_gradients(self._rank_group)
        max_norm = settings.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), max_norm).item()
        if self._nonfinite:
            norm = math.nan
        if math.isfinite(norm):
            self._optimizer.param_groups[0].update(
                lr=learning_rate,
                betas=(settings.beta1, settings.beta2),
                eps=settings.eps,
                weight_decay=settings.weight_decay,
            )
            self._optimizer.step()
        self.drop_gradients()
        return norm

    def drop_gradients(self) -> None:
        self._optimizer.zero_grad()
        self._nonfinite = False

    def snapshot(self, dtype: str = "float32") -> Adapter:
        torch_dtype = getattr(torch, dtype)
        tensors = {name: parameter.detach().to("cpu", torch_dtype) for name, parameter in self.parameters.items()}
        return Adapter(safetensors.torch.save(tensors, {"format": "pt"}))

    def save(self) -> bytes:
        return save_state(self.parameters, self._optimizer)

    def load(self, saved: bytes) -> None:
        load_state(saved, self.parameters, self._optimizer)
        self.drop_gradients()

    def start_from(self, adapter: Adapter) -> None:
        self._optimizer.state.clear()
        self.drop_gradients()
        with torch.no_grad():
            for name, tensor in safetensors.torch.load(adapter.data).items():
                self.parameters[name].copy_(tensor)

    def _forward(self, data: Sequence[Datum]) -> list[Floats]:
        @torch.no_grad()  # The grad mode belongs to a thread, so it is set in the thread that computes.
        def compute(microbatch: Microbatch) -> Tensor:
            return self._score(self._base_model, microbatch, data).logprobs_N

        logprobs_D = zero_logprobs(data)
        for microbatch, logprobs_N in self._map_microbatches(compute, data, backward=False):
            scatter_logprobs(logprobs_N, microbatch, data, logprobs_D)
        return logprobs_D

    def _forward_backward(
        self, data: Sequence[Datum], loss: LossFunction, denominator: float
    ) -> tuple[BackwardResult, dict[str, Tensor]]:
        """Returns the result and the gradients by parameter name. It leaves the parameters' `grad` alone."""

        def compute(microbatch: Microbatch) -> _MicrobatchResult:
            logprobs_N, entropy_N, routing = self._score(self._base_model, microbatch, data)
            microbatch_data = [data[index] for index in microbatch.nodes_by_datum]
            terms = loss.terms(with_loss_inputs(logprobs_N, microbatch_data))
            value = terms.loss.sum() / denominator
            gradients = self._gradients_of(value)
            clipped = 0 if terms.clipped is None else int(terms.clipped.sum())
            entropy = entropy_N.sum().item()
            return _MicrobatchResult(logprobs_N.detach(), value.item(), entropy, clipped, routing, gradients)

        logprobs_D = zero_logprobs(data)
        total_loss = 0.0
        entropy = 0.0
        clipped = 0
        computed_tokens = 0
        replayed_routes = 0
        changed_routes = 0
        gradient_sums: dict[str, Tensor] = {}
        for microbatch, result in self._map_microbatches(compute, data, backward=True):
            scatter_logprobs(result.logprobs_N, microbatch, data, logprobs_D)
            total_loss += result.loss
            entropy += result.entropy
            clipped += result.clipped
            computed_tokens += microbatch.size
            replayed, changed = result.routing.count_changes()
            replayed_routes += replayed
            changed_routes += changed
            for name, gradient in zip(self.parameters, result.gradients, strict=True):
                if gradient is None:
                    continue
                if name in gradient_sums:
                    gradient_sums[name].add_(gradient)
                else:
                    gradient_sums[name] = gradient.contiguous()
        totals = BackwardResult(
            total_loss, logprobs_D, entropy, clipped, computed_tokens, replayed_routes, changed_routes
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
            with self._base_model.gradient_checkpointing():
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

    def _retry_on_oom(self, attempt: Callable[[], T]) -> T:
        """Returns `attempt()`. Each time that memory runs out, it halves the token budget for good and tries again."""
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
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
        flags = [self._nonfinite, *(parameter.grad is not None for parameter in parameters)]
        pieces = [torch.tensor(flags, dtype=torch.float32, device=rank_group.device)]
        for parameter in parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pieces.append(gradient.flatten())

        total = rank_group.all_reduce(torch.cat(pieces))
        flag_sums, *gradient_sums = total.split([len(piece) for piece in pieces])
        self._nonfinite, *has_gradient = (flag_sums > 0).tolist()
        for parameter, exists, gradient in zip(parameters, has_gradient, gradient_sums, strict=True):
            parameter.grad = gradient.view_as(parameter).clone() if exists else None

    @contextmanager
    def _temporary_weights(self, weights: Adapter | None) -> Iterator[None]:
        """Puts a snapshot's weights in place of the current ones for the duration of the block."""
        current = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            if weights is not None:
                tensors = safetensors.torch.load(weights.data)
                for name, parameter in self.parameters.items():
                    parameter.data = tensors[name].to(parameter)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = current[name]


def _sharing_keys(tokens: list[int], routes: Routes | None) -> list[int]:
    """Returns the numbers by which a sequence is packed. Sequences share a node only if its experts agree too."""
    if routes is None:
        return tokens
    return [token + key for token, key in zip(tokens, route_keys(routes), strict=True)]


def _is_out_of_memory(error: Exception) -> bool:
    # torch has an exception class only for a GPU's memory. Its CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)
