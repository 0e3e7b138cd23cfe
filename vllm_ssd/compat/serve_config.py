"""The config that `vllm serve` would build, and the YAML file of its `--config`."""

from pathlib import Path
from typing import NoReturn

import yaml
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

from vllm_ssd.compat.check import vllm_imports

with vllm_imports():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def as_served(args: EngineArgs) -> VllmConfig:
    """A server's defaults for the batch differ from those of `LLM`."""
    return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def read_engine_args(path: Path, model: str | None) -> AsyncEngineArgs:
    """`model` replaces the file's, as on the command line of `vllm serve`."""
    try:
        settings = yaml.safe_load(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it must hold settings, such as 'model: NAME'")
        if not (model := model or settings.get("model")):
            raise ValueError("it names no model, so give --model")
        argv = ["--config", str(path), "--model", str(model)]
        args = make_arg_parser(_Parser()).parse_args(argv)
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from None
    return AsyncEngineArgs.from_cli_args(args)
