"""Says where asyncrl is slower or less exact on a model than it could be, before any weights are loaded."""

import importlib.util

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import EXPERTS, AdapterSpec
from asyncrl.models.files import ModelFiles
from asyncrl.models.layout import layout_of


def adapter_warnings(files: ModelFiles, lora: Lora) -> list[str]:
    """Returns a warning if the adapter leaves out a mixture's experts, as a dense model's list of targets does."""
    spec = AdapterSpec(files, lora)
    if spec.experts or not spec.layout.experts:
        return []
    return [
        f"The routed experts get no adapter, so only {spec.adapted_share:.0%} of the model's weights are adapted. To "
        f'adapt them in a new run, add "{EXPERTS}" to lora.targets, or leave lora.targets out.'
    ]


def model_costs(files: ModelFiles, is_on_gpu: bool) -> list[str]:
    """Returns one sentence or two for each cost. A model that is supported in full has none."""
    layout = layout_of(files)
    family = files.family
    config = files.config.get_text_config()
    costs = []
    if not layout.allows_trees:
        layers = "recurrent layers" if layout.has_unknown_mixers else "attention"
        costs.append(
            f"asyncrl cannot run the {layers} of {config.model_type} models over a prefix tree. So the learner "
            "computes a group's prompt again for each reply, and the embedded engine samples one reply at a time."
        )
    if layout.experts and family.experts is None:
        costs.append(
            f"asyncrl does not know how {config.model_type} models choose their experts. So there is no routing "
            "replay, and each forward pass adds the adapter to a copy of every expert, which takes time and memory."
        )
    mixer = family.mixer
    if (
        is_on_gpu
        and layout.recurrent
        and mixer
        and mixer.gpu_package
        and not importlib.util.find_spec(mixer.gpu_package)
    ):
        costs.append(
            f"The `{mixer.gpu_package}` kernels are not installed, so this model's recurrent layers take several times "
            f"the time and memory on a GPU. Install asyncrl with its `{mixer.gpu_extra}` extra."
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        length = rope.get("original_max_position_embeddings")
        costs.append(
            f"This model changes the rotary frequencies of a whole batch once any sequence in it passes {length} "
            "tokens. Keep prompts and replies within that, or the sampler's and the learner's logprobs will differ."
        )
    return costs
