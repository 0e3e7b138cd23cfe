"""`vllm-ssd drafter`: one drafter for many engines. See docs/deployment.md."""

import argparse
import json
import os
from typing import TYPE_CHECKING, Any

from vllm_ssd.cli.arguments import json_object, number, whole
from vllm_ssd.config.options import METHOD
from vllm_ssd.fleet.address import host_and_port, key_for

if TYPE_CHECKING:
    from vllm_ssd.link.messages import Load

_MOST_REQUESTS = 16_384
# A target's vocabulary may have this many more rows of padding than the draft's.
_PADDING = 1024


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("drafter", help="draft for engines on any host")
    parser.add_argument("model", help="the draft model")
    parser.add_argument(
        "--listen",
        default="tcp://127.0.0.1:7700",
        metavar="ADDRESS",
        help="any but loopback needs VLLM_SSD_KEY (default: %(default)s)",
    )
    parser.add_argument(
        "--http-port",
        type=whole(65535),
        metavar="N",
        help="for /health and /metrics (default: the port after that one)",
    )
    for flag, text in (("clients", "engines"), ("requests", "requests of each engine")):
        parser.add_argument(
            f"--max-{flag}",
            type=whole(1024),
            default=64,
            metavar="N",
            help=f"the most {text} (default: 64)",
        )
    parser.add_argument(
        "--drain-seconds",
        type=number(0, 86_400),
        default=25.0,
        metavar="S",
        help="how long it goes on for running requests after SIGTERM (default: 25)",
    )
    for flag, text in (
        ("--speculative-config", "the engines' own, if that has more than defaults"),
        ("--engine-args", """for vLLM, such as '{"max_model_len": 8192}'"""),
    ):
        parser.add_argument(
            flag, type=json_object, default={}, metavar="JSON", help=text
        )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    from vllm_ssd.fleet.standalone import Standalone

    (_, port), key = host_and_port(args.listen), key_for(args.listen)
    address = args.listen.replace("//localhost:", "//127.0.0.1:")
    if args.max_clients * args.max_requests > _MOST_REQUESTS:
        raise ValueError(
            f"--max-clients times --max-requests must be at most {_MOST_REQUESTS:,}."
        )
    if port == 65535 and not args.http_port:
        raise ValueError("There is no port after 65535. Give --http-port.")
    drafter = Standalone(address, key, args.http_port or port + 1, args.drain_seconds)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    drafter.run(load_of(args, address, key))


def load_of(args: argparse.Namespace, address: str, key: str) -> "Load":
    """What a worker would send, if its target were the draft itself."""
    from msgspec.structs import replace
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    from vllm_ssd.config.placement import Placement
    from vllm_ssd.fleet.traits import traits_of
    from vllm_ssd.link.messages import Invitation
    from vllm_ssd.sources.model import launch

    spec = args.speculative_config | {"method": METHOD, "model": args.model}
    # The engines' config may be pasted whole, with this drafter's address in it.
    given = {**(spec.get("speculator_options") or {}), "draft_device": "auto"}
    spec["speculator_options"] = given
    try:
        engine_args = EngineArgs(
            args.model, speculative_config=spec, **args.engine_args
        )
    except TypeError as error:
        raise ValueError(f"--engine-args: {error}") from None
    config = engine_args.create_engine_config()
    placement = Placement(gpu=None if current_platform.is_cpu() else 0)
    load = launch.load_message(config, placement)
    if share := args.engine_args.get("gpu_memory_utilization"):
        load.engine_args["gpu_memory_utilization"] = share
    traits = traits_of(config) | {"budget": json.dumps(load.options.budget)}
    return replace(
        load,
        num_slots=args.max_clients * args.max_requests,
        vocab_size=load.vocab_size + _PADDING,
        max_kv_bytes=config.cache_config.kv_cache_memory_bytes or load.max_kv_bytes,
        guests=Invitation(address, key, args.max_clients, args.max_requests, traits),
    )
