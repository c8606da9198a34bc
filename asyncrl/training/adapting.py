"""An early check of `lora.targets`."""

from asyncrl.config.schema import Lora
from asyncrl.models.adapter_spec import AdapterSpec
from asyncrl.models.files import ModelFiles


def lora_config(files: ModelFiles, lora: Lora) -> AdapterSpec:
    return AdapterSpec(files, lora)
