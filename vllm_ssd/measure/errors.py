"""Errors as a person should read them."""


def explain(error: BaseException) -> str:
    """Pydantic, which builds vLLM's configs, buries a message among their fields."""
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        return " ".join(
            ": ".join([*map(str, one["loc"]), one["msg"].removeprefix("Value error, ")])
            for one in error.errors()
        )
    return str(error) or type(error).__name__
