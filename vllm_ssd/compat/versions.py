"""The releases of vLLM that the plugin is tested with."""

from importlib.metadata import version

from packaging.version import Version

OLDEST, NEWEST = "0.35", "0.36"
HOW_TO_INSTALL = f"Install an unmodified release: uv pip install 'vllm=={NEWEST}.*'"


def installed() -> str:
    return version("vllm")


def refuse_an_older_vllm() -> None:
    if Version(installed()).release < Version(OLDEST).release:
        raise RuntimeError(
            f"vllm-ssd needs vLLM {OLDEST} or later, but found {installed()}. "
            f"{HOW_TO_INSTALL}"
        )


def is_newer() -> bool:
    """vLLM numbers its nightly builds as patches of the last release, although they
    hold the changes of the next."""
    found, newest = Version(installed()), Version(NEWEST)
    if found.is_devrelease:
        return found > newest
    return found.release[:2] > newest.release


def warning_for_a_newer_vllm() -> str:
    return (
        f"vLLM {installed()} is newer than {NEWEST}, the last that this vllm-ssd was "
        "tested with. SSD starts if its checks of vLLM pass, and verifies only chains, "
        "on vLLM's own attention. Upgrade vllm-ssd to get trees."
    )
