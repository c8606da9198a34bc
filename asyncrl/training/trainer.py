"""The adapter, its optimiser, and the passes that join them."""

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
from asyncrl.models.base import BaseModel, language_model
from asyncrl.models.files import ModelFiles
from asyncrl.models.memory import sizes
from asyncrl.runtime.errors import UserError
from asyncrl.runtime.heap import return_freed_memory
from asyncrl.training.adapting import add_lora, describe, lora_config
from asyncrl.training.backend import BackwardResult
from asyncrl.training.budget import lanes, token_budget
from asyncrl.training.data import weighted
from asyncrl.training.logprobs import choose_packing, rate, score
from asyncrl.training.loss import Loss
from asyncrl.training.packing import Microbatch, pack_bundles
from asyncrl.training.rank_group import RankGroup
from asyncrl.training.scored import blank_logprobs, for_loss, scored_positions, spread
from asyncrl.training.sharding import shard
from asyncrl.types import Datum, Floats
from asyncrl.weights.adapter import HEAD, Adapter, Attribute

log = logging.getLogger(__name__)

T = TypeVar("T")

STATE_FORMAT = 1
_SMALLEST_BUDGET = 16


class _Share(NamedTuple):
    pack: Microbatch
    logprobs_N: Tensor
    loss: float
    entropy: float
    clipped: int
    gradients: Sequence[Tensor | None]


class Trainer:
    """Logprobs come back as an array a datum, as long as its inputs, and zero where nothing is scored."""

    def __init__(
        self,
        files: ModelFiles,
        lora: Lora,
        dtype: str,
        device: torch.device,
        seed: int,
        pack_tokens: int | None = None,
        attributes: Sequence[Attribute] = (),
        team: RankGroup | None = None,
        sharded: bool = False,
    ) -> None:
        """With `attributes` it is a reward model, and gives its head's outputs in place of logprobs.

        In a team, every rank makes the same calls, each with its share of the data.
        """
        config, self._team, self._sharers = lora_config(files, lora), team, team if sharded else None
        self.parameters: dict[str, torch.nn.Parameter] = {}

        def divide(model: Any) -> None:
            self.parameters = add_lora(model, config, seed)
            shard(model, language_model(model, files), self.parameters.values(), device)

        self._network = BaseModel(files, dtype, device, divide if sharded else None)
        self._pack = choose_packing(self._network)
        self.parameters = self.parameters or add_lora(self._network.model, config, seed)
        self._budget = token_budget(
            pack_tokens, device, sizes(files, lora, dtype), team.size if team and sharded else 1
        )
        self._lanes = 1 if team else lanes(device)
        return_freed_memory()
        self.peft_config, self._score = describe(config, files, attributes), score
        if attributes:
            head = torch.zeros(len(attributes), self._network.width, device=device)
            self.parameters[HEAD] = torch.nn.Parameter(head)
            self._score = partial(rate, self.parameters[HEAD])
        self._adam = torch.optim.AdamW(self.parameters.values(), fused=True)
        self._nonfinite = False  # by a loss that was not finite, since the last step

    def forward(self, data: Sequence[Datum], weights: Adapter | None = None) -> list[Floats]:
        """Logprobs under the present weights, or under a snapshot."""
        with self._using(weights):
            return self._retry_on_oom(lambda: self._forward(data))

    def forward_backward(self, data: Sequence[Datum], loss: Loss, denominator: float) -> BackwardResult:
        """Add to the gradients those of the loss, summed over all tokens and divided by `denominator`."""
        backward, gradients = self._retry_on_oom(lambda: self._forward_backward(data, loss, denominator))
        for name, gradient in gradients.items():  # only now, so that an attempt that ran out of memory adds nothing
            parameter = self.parameters[name]
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient
        self._nonfinite |= not math.isfinite(backward.loss)
        return backward

    def optim_step(self, settings: Optimizer, learning_rate: float) -> float:
        """Apply and clear the gradients. Gives their norm before clipping.

        If that or a loss was not finite, none is applied, and the norm is not finite.
        """
        if self._team:
            self._add_up(self._team)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), settings.max_grad_norm or torch.inf)
        norm, self._nonfinite = norm + (math.nan if self._nonfinite else 0), False
        if norm.isfinite():
            self._adam.param_groups[0].update(
                lr=learning_rate,
                betas=(settings.beta1, settings.beta2),
                eps=settings.eps,
                weight_decay=settings.weight_decay,
            )
            self._adam.step()
        self._adam.zero_grad()
        return norm.item()

    def drop_gradients(self) -> None:
        self._adam.zero_grad()
        self._nonfinite = False

    def snapshot(self, dtype: str = "float32") -> Adapter:
        tensors = {name: p.detach().to("cpu", getattr(torch, dtype)) for name, p in self.parameters.items()}
        return Adapter(safetensors.torch.save(tensors, {"format": "pt"}))

    def save(self) -> bytes:
        """The weights and the optimiser's state, as safetensors."""
        tensors = {f"weight/{name}": p.detach().cpu() for name, p in self.parameters.items()}
        for name, parameter in self.parameters.items():
            tensors |= {f"{kind}/{name}": value.cpu() for kind, value in self._adam.state.get(parameter, {}).items()}
        return safetensors.torch.save(tensors | {"format": torch.tensor(STATE_FORMAT)})

    @torch.no_grad()
    def start_from(self, adapter: Adapter) -> None:
        """Weights that are known to fit, with Adam begun anew. A head that they lack stays as it is."""
        self._adam.state.clear()
        self.drop_gradients()
        for name, tensor in safetensors.torch.load(adapter.data).items():
            self.parameters[name].copy_(tensor)

    @torch.no_grad()
    def load(self, saved: bytes) -> None:
        by_name: dict[str, dict[str, Tensor]] = {}
        tensors = safetensors.torch.load(saved)
        if (version := int(tensors.pop("format"))) > STATE_FORMAT:
            raise UserError(f"The checkpoint has format {version}, from a later asyncrl. Upgrade to read it.")
        for key, tensor in tensors.items():
            kind, name = key.split("/")
            by_name.setdefault(name, {})[kind] = tensor
        if strays := by_name.keys() ^ self.parameters.keys():
            raise ValueError(f"the saved state is of another adapter: {min(strays)}")
        for name, parameter in self.parameters.items():
            parameter.copy_(by_name[name].pop("weight"))
        state = {index: by_name[name] for index, name in enumerate(self.parameters) if by_name[name]}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})
        self.drop_gradients()

    def _add_up(self, team: RankGroup) -> None:
        """A parameter that no rank has a gradient for keeps none, so that Adam passes over it as on one rank."""
        own = list(self.parameters.values())
        marks = torch.tensor(
            [self._nonfinite, *(p.grad is not None for p in own)], dtype=torch.float32, device=team.device
        )
        flat = torch.cat([marks, *((torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in own)])
        marks, *sums = team.all_reduce(flat).split([len(marks), *(p.numel() for p in own)])
        self._nonfinite, *exist = map(bool, marks.tolist())
        for parameter, exists, gradient in zip(own, exist, sums, strict=True):
            parameter.grad = gradient.view_as(parameter).clone() if exists else None

    def _retry_on_oom(self, attempt: Callable[[], T]) -> T:
        """Each time that memory runs out the token budget is halved, and stays so."""
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                # torch has a class only for a GPU's memory.
                if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)):
                    raise
            if self._sharers:  # the others are in the middle of a pass
                raise UserError(f"A rank ran out of memory. Set learner.pack_tokens below {self._budget}.")
            if self._budget <= _SMALLEST_BUDGET:
                raise UserError(
                    "The learner runs out of memory even with one sequence at a time. Lower sampling.max_tokens, "
                    "or give it more: `asyncrl check` estimates what it needs."
                )
            self._budget, self._lanes = self._budget // 2, 1
            log.warning("Out of memory. Going on with learner.pack_tokens = %d.", self._budget)

    def _forward(self, data: Sequence[Datum]) -> list[Floats]:
        @torch.no_grad()  # which holds only for the thread that says so
        def scores_of(pack: Microbatch) -> tuple[Tensor, Microbatch]:
            return self._score(self._network, pack, data)[0], pack

        logprobs_D = blank_logprobs(data)
        for logprobs_N, pack in self._each(scores_of, list(self._packs(data)), backward=False):
            spread(logprobs_N, pack, data, logprobs_D)
        return logprobs_D

    def _forward_backward(
        self, data: Sequence[Datum], loss: Loss, denominator: float
    ) -> tuple[BackwardResult, dict[str, Tensor]]:
        def share_of(pack: Microbatch) -> _Share:
            logprobs_N, entropy_N = self._score(self._network, pack, data)
            terms = loss.terms(for_loss(logprobs_N, [data[index] for index in pack.places]))
            value = terms.loss.sum() / denominator
            gradients = torch.autograd.grad(value, list(self.parameters.values()), allow_unused=True)
            clipped = 0 if terms.clipped is None else int(terms.clipped.sum())
            return _Share(pack, logprobs_N.detach(), value.item(), entropy_N.sum().item(), clipped, gradients)

        logprobs_D, sums = blank_logprobs(data), dict[str, Tensor]()
        total, entropy, clipped, computed = 0.0, 0.0, 0, 0
        for share in self._each(share_of, list(self._packs(data)), backward=True):
            spread(share.logprobs_N, share.pack, data, logprobs_D)
            total, entropy, clipped = total + share.loss, entropy + share.entropy, clipped + share.clipped
            computed += share.pack.tokens_B_T.size
            for name, gradient in zip(self.parameters, share.gradients, strict=True):
                if gradient is not None:
                    sums[name] = sums[name].add_(gradient) if name in sums else gradient.contiguous()
        return BackwardResult(total, logprobs_D, entropy, clipped, computed), sums

    def _each(self, compute: Callable[[Microbatch], T], packs: Sequence[Microbatch], backward: bool) -> Iterator[T]:
        """In an order that does not depend on the lanes, so that neither do the sums."""
        # Shards are gathered by all ranks together, so one with fewer packs makes idle passes.
        lacking = self._sharers.most(len(packs)) - len(packs) if self._sharers else 0
        load_matching_adapter = [pack for pack in packs if pack.tokens_B_T.size <= self._budget]
        if self._lanes > 1 and len(load_matching_adapter) > 1:
            with ThreadPoolExecutor(self._lanes, "lane") as threads:
                yield from threads.map(compute, load_matching_adapter)
        else:
            yield from map(compute, load_matching_adapter)
        for pack in packs:
            if pack.tokens_B_T.size > self._budget:
                with self._network.recomputing():
                    result = compute(pack)
                yield result
        for _ in range(lacking):
            with torch.set_grad_enabled(backward):
                (idle,) = self._packs(data := [weighted([0, 0], [0, 1])])
                scores_N = self._score(self._network, idle, data)[0]
            if backward:
                torch.autograd.grad(scores_N.sum(), list(self.parameters.values()), allow_unused=True)

    def _packs(self, data: Sequence[Datum]) -> Iterator[Microbatch]:
        sequences = [datum.model_input.to_ints() for datum in data]
        if data and "bundle" in data[0].loss_fn_inputs:
            packs = pack_bundles(self._pack, sequences, [d.loss_fn_inputs["bundle"][0] for d in data], self._budget)
        else:
            packs = self._pack(sequences, self._budget)
        return (pack for pack in packs if any(len(scored_positions(data[index])) for index in pack.places))

    @contextmanager
    def _using(self, weights: Adapter | None) -> Iterator[None]:
        own = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            if weights is not None:
                tensors = safetensors.torch.load(weights.data)
                for name, parameter in self.parameters.items():
                    parameter.data = tensors[name].to(parameter)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = own[name]
