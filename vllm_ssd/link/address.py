"""Where a shared drafter listens, and the key that guards the way there."""

import ipaddress
import os
import re
from pathlib import Path

from vllm_ssd.options import ADDRESS

KEY, KEY_FILE = "VLLM_SSD_KEY", "VLLM_SSD_KEY_FILE"
_LEAST_KEY, _MOST_KEY = 32, 1024  # Characters.
_HOW = (
    f"Give both sides the same one in {KEY} or {KEY_FILE}, from `openssl rand -hex 32`."
)


def host_and_port(address: str) -> tuple[str, int]:
    if not re.fullmatch(ADDRESS, address):
        raise ValueError(
            f"An address looks like tcp://127.0.0.1:7700, not {address!r}."
        )
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if not 0 < int(port) < 65536:
        raise ValueError(f"The port of {address} must be from 1 to 65535.")
    return "127.0.0.1" if host == "localhost" else host.strip("[]"), int(port)


def key_for(address: str) -> str | None:
    """Prompts cross the link, so only loopback may go without a key."""
    (host, _), key = host_and_port(address), _given_key()
    if key is None and not _is_loopback(host):
        raise ValueError(f"{address} is not loopback, so it needs a key. {_HOW}")
    return key


def _given_key() -> str | None:
    key, path = os.environ.get(KEY) or None, os.environ.get(KEY_FILE)
    if key and path:
        raise ValueError(f"Both {KEY} and {KEY_FILE} are set. Keep one.")
    if path:
        # Neither the path nor Python's error is shown, since either may hold the key.
        try:
            with Path(path).open(encoding="utf-8-sig") as file:
                key = file.read(2 * _MOST_KEY)
        except OSError as error:
            raise ValueError(f"{KEY_FILE} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ValueError(f"{KEY_FILE} must name a file of UTF-8 text.") from None
    if key is None:
        return None
    if not re.fullmatch(rf"[ -~]{{{_LEAST_KEY},{_MOST_KEY}}}", key := key.strip()):
        raise ValueError(
            f"The key in {KEY_FILE if path else KEY} must be one line of {_LEAST_KEY} "
            f"to {_MOST_KEY} ASCII characters. {_HOW}"
        )
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a name, which could lead anywhere.
        return False
