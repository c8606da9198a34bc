"""The one place that calls torch.compile. Setting TORCH_COMPILE_DISABLE=1 leaves out all that needs it."""

from collections.abc import Callable
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch
import torch._dynamo.exc
import torch._functorch.config
import torch.fx.experimental._config

P = ParamSpec("P")
T = TypeVar("T")

MIN_COMPILED_TOKENS = 257
"""A smaller pass gains nothing, and its sizes of 1 would make torch compile everything again."""

COMPILER_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)

_DYNAMO_SETTINGS = {
    "specialize_float": True,
    # One function has a variant for each type of layer, with and without gradients. Past this limit torch would run it
    # uncompiled, so we have it raise instead.
    "recompile_limit": 64,
    "fail_on_recompile_limit_hit": True,
}
_INDUCTOR_OPTIONS: dict[str, Any] = {
    "deterministic": True,  # Otherwise the order of a kernel's sums depends on timings taken when it was compiled.
    "unroll_reductions_threshold": 17,  # As a reduction, the sum over a token's experts is several times slower.
}


def may_compile(device: torch.device) -> bool:
    """Returns whether compiled kernels are wanted. On a CPU they would need a C++ compiler, and gain little."""
    return device.type != "cpu" and not torch._dynamo.config.disable


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Returns the function compiled for any number of tokens. The first call does the compiling."""

    @cache
    def optimized(compile_function: Callable[[Callable[P, T]], Callable[P, T]]) -> Callable[P, T]:
        return compile_function(function)

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        shape_config: Any = torch.fx.experimental._config
        autograd_config: Any = torch._functorch.config
        with (
            torch._dynamo.config.patch(_DYNAMO_SETTINGS),
            shape_config.patch(use_duck_shape=False),  # Sizes that are equal by chance would have to stay equal.
            autograd_config.patch(guess_tangent_strides_as_outputs=True),  # Attention's gradients would be copied.
        ):
            return optimized(_compile)(*args, **kwargs)

    return call


def fix_sizes(tensor: torch.Tensor, *axes: int) -> None:
    """Tells the compiler that these axes never change their size. Only then can a kernel rely on their alignment."""
    if torch.compiler.is_compiling():
        for axis in axes:
            torch._dynamo.mark_static(tensor, axis)


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function of a compiled layer that has to run as it is, because it reads the Python objects of a pass."""
    marked: Callable[P, T] = torch.compiler.disable(function)
    return marked


def replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Makes a module within a compiled layer call `forward`, which is never compiled.

    Assigning to `module.forward` would make torch compile each layer anew, since it compares that by its identity.
    """
    module.replaced_forward = forward
    module.__class__ = _with_replaced_forward(module.__class__)


@cache
def _with_replaced_forward(module_class: type) -> type:
    @never_compiled
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        return module.replaced_forward(*args, **kwargs)

    return type(module_class.__name__, (module_class,), {"forward": forward, "__module__": module_class.__module__})


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True, options=_INDUCTOR_OPTIONS)
