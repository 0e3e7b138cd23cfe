"""What a user's script has registered for the draft, which a new process would lack."""

import os
import pickle
import sys
from typing import Any, NamedTuple

import cloudpickle
from transformers import CONFIG_MAPPING, AutoConfig
from vllm import ModelRegistry
from vllm.config import LoadConfig, ModelConfig

from vllm_ssd.compat.check import require, vllm_imports

with vllm_imports():
    from vllm.model_executor import model_loader
    from vllm.model_executor.layers import quantization
    from vllm.transformers_utils import config as config_formats

require(ModelRegistry, "models")
require(model_loader, "get_model_loader_cls", "register_model_loader")
require(config_formats, "_CONFIG_FORMAT_TO_CONFIG_PARSER", "register_config_parser")
require(quantization, "_CUSTOMIZED_METHOD_TO_QUANT_CONFIG")


class _Classes(NamedTuple):
    """Each dict is by the name that the class was registered under."""

    models: dict[str, Any]  # A class, or its name as "module:class".
    configs: dict[str, type]
    loaders: dict[str, type]
    quantizations: dict[str, type]
    parsers: dict[str, type]


def export(draft: ModelConfig, loading: LoadConfig) -> bytes:
    """The classes of the user's main script travel as code. Importing that script in
    the drafter could start another engine."""
    models, loader = draft.registry.models, model_loader.get_model_loader_cls(loading)
    custom = quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG
    kinds = draft.hf_config.model_type, draft.hf_text_config.model_type
    parsers = config_formats._CONFIG_FORMAT_TO_CONFIG_PARSER
    configs = CONFIG_MAPPING._extra_content
    classes = _Classes(
        {n: _class_of(models[n]) for n in draft.architectures if n in models},
        {n: configs[n] for n in kinds if n in configs and _is_users(configs[n])},
        {loading.load_format: loader} if _is_users(loader) else {},
        {n: custom[n] for n in custom if n == draft.quantization},
        {n: parsers[n] for n in parsers if _is_users(parsers[n])},
    )
    # In a spawned worker that script has another name, which cloudpickle does not know.
    cloudpickle.register_pickle_by_value(sys.modules["__main__"])
    folders = [os.path.abspath(folder) for folder in sys.path]
    return pickle.dumps((folders, cloudpickle.dumps(classes)))


def restore(exported: bytes) -> None:
    """Only for what this process's own worker has exported, since it runs that code."""
    folders, pickled = pickle.loads(exported)
    sys.path += [folder for folder in folders if folder not in sys.path]
    classes: _Classes = pickle.loads(pickled)
    for name, model in classes.models.items():
        ModelRegistry.register_model(name, model)
    for name, config in classes.configs.items():
        AutoConfig.register(name, config, exist_ok=True)
    for name, loader in classes.loaders.items():
        model_loader.register_model_loader(name)(loader)
    for name, config in classes.quantizations.items():
        quantization.register_quantization_config(name)(config)
    for name, parser in classes.parsers.items():
        config_formats.register_config_parser(name)(parser)


def _class_of(entry: Any) -> Any:
    if hasattr(entry, "model_cls"):
        return entry.model_cls
    return f"{entry.module_name}:{entry.class_name}"


def _is_users(cls: type) -> bool:
    """The drafter finds the libraries' classes itself, and a checkpoint's own."""
    return not cls.__module__.startswith(
        ("vllm.", "transformers.", "transformers_modules.")
    )
