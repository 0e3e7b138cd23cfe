"""A look at the speculative config's keys, before vLLM calls some unexpected."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any


def before_validation(check: Callable[[Mapping[str, Any]], None]) -> None:
    """This runs whether or not SSD is selected, so it imports and requires nothing."""
    args = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if args and (create := getattr(args, "create_speculative_config", None)):

        @wraps(create)
        def with_hook(self: Any, *given: Any, **named: Any) -> Any:
            check({"method": self.spec_method, **(self.speculative_config or {})})
            return create(self, *given, **named)

        args.create_speculative_config = with_hook
