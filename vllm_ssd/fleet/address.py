"""Where a shared drafter listens, and the key that guards the way there."""

import ipaddress
import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from vllm_ssd.config.options import ADDRESS, KEY, KEY_FILE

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


def key_for(address: str) -> str:
    """Prompts cross the link, and any local user can reach loopback, so every address
    has a key. Only loopback can use this user's own, which other hosts lack."""
    host, _ = host_and_port(address)
    key, path = os.environ.get(KEY), os.environ.get(KEY_FILE)
    if key and path:
        raise ValueError(f"Both {KEY} and {KEY_FILE} are set. Keep one.")
    if key:
        return _checked(key, KEY)
    if path:
        # The path is not shown, since a user may have put the key itself there.
        return _read(Path(path), KEY_FILE)
    if not _is_loopback(host):
        raise ValueError(f"{address} is not loopback, so it needs a key. {_HOW}")
    return _users_key()


def key_origin() -> str:
    """Where `key_for` finds the key, for the log."""
    if given := next(filter(os.environ.get, (KEY, KEY_FILE)), None):
        return f"the key in {given}"
    return (
        f"the key in {_users_key_file()}. If the two sides have separate users or "
        f"containers, give both the same {KEY}"
    )


def _users_key_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "vllm-ssd", "key")


def _users_key() -> str:
    path = _users_key_file()
    try:
        if not path.exists():
            _create(path)
        status = path.stat()
    except OSError as error:
        raise ValueError(
            f"Cannot keep a key in {path}: {error.strerror}. {_HOW}"
        ) from None
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise ValueError(
            f"Another user may know the key in {path}. Delete it to get a new one, or "
            f"set {KEY}."
        )
    return _read(path, str(path))


def _create(path: Path) -> None:
    """Both sides may start at once. The first link wins, and is to a complete file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # Its mode is 600.
        print(secrets.token_hex(32), file=file, flush=True)
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)


def _read(path: Path, name: str) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _checked(file.read(2 * _MOST_KEY), name)
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ValueError(f"{name} must be a file of UTF-8 text.") from None


def _checked(key: str, name: str) -> str:
    if not re.fullmatch(rf"[ -~]{{{_LEAST_KEY},{_MOST_KEY}}}", key := key.strip()):
        raise ValueError(
            f"The key in {name} must be one line of {_LEAST_KEY} to {_MOST_KEY} ASCII "
            f"characters. {_HOW}"
        )
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a name, which could lead anywhere.
        return False
