"""The part of `asyncrl check` that shows what the adapter covers, and what the model's architecture costs."""

from asyncrl.cli.check_output import show_warning
from asyncrl.config.schema import Training
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.costs import adapter_warnings, model_costs
from asyncrl.models.device import pick_device
from asyncrl.models.files import ModelFiles
from asyncrl.monitoring.terminal import say


def show_adapter(config: Training, files: ModelFiles) -> None:
    spec = AdapterSpec(files, config.lora)
    say(
        f"\nThe adapter has {spec.parameters:,} parameters, and adapts {spec.adapted_share:.0%} of the model's weights."
    )
    say(f"  Adapted: {', '.join(spec.targets)}")
    if spec.experts:
        ranks = {adapter.parameter: adapter.rank for adapter in spec.experts}
        say(f"  Each expert has its own: {', '.join(f'{name} of rank {rank}' for name, rank in ranks.items())}")
    if frozen := [target for target in spec.all_targets if target not in spec.targets]:
        say(f"  Not adapted: {', '.join(frozen)}")
    costs = model_costs(files, is_on_gpu=pick_device(config.learner).type == "cuda")
    for warning in costs + adapter_warnings(files, config.lora):
        show_warning(warning)
