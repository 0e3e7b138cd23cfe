"""Two hosts in network namespaces, joined by a wire that delays and loses packets.

The wire is a thread between two TUN devices, so the kernel needs no netem. It takes
root and iproute2. Neither namespace has a route to anywhere else.
"""

import fcntl
import os
import random
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque

NEAR, FAR = "10.77.0.1", "10.77.0.2"
DEVICE = "wire"
_INSIDE = "SSD_FAR_NAMESPACE"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def enter() -> None:
    """Runs this script again on the near host, and ends with its status."""
    if _INSIDE in os.environ:
        return
    near, far = (f"ssd-{os.getpid()}-{side}" for side in ("near", "far"))
    env = os.environ | {_INSIDE: far, "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    try:
        for name in (near, far):
            _ip("netns", "add", name)
            _ip("-n", name, "link", "set", "lo", "up")
        command = ["ip", "netns", "exec", near, sys.executable, *sys.argv]
        raise SystemExit(subprocess.run(command, env=env).returncode)
    finally:
        for name in (near, far):
            subprocess.run(["ip", "netns", "delete", name])


def on_far_host(*command: str) -> list[str]:
    return ["ip", "netns", "exec", os.environ[_INSIDE], *command]


class Wire:
    def __init__(self) -> None:
        self.delay = self.loss = 0.0  # Seconds each way, and the share of packets.
        far = self._plug()
        _ip("link", "set", DEVICE, "netns", os.environ[_INSIDE])
        self._ends = self._plug(), far
        for where, address in (((), NEAR), (("-n", os.environ[_INSIDE]), FAR)):
            _ip(*where, "address", "add", f"{address}/30", "dev", DEVICE)
            _ip(*where, "link", "set", DEVICE, "up")
        threading.Thread(target=self._carry, daemon=True).start()

    def _plug(self) -> int:
        end = os.open("/dev/net/tun", os.O_RDWR)
        request = struct.pack("16sH22x", DEVICE.encode(), _TUN_WITHOUT_HEADER)
        fcntl.ioctl(end, _TUNSETIFF, request)
        return end

    def _carry(self) -> None:
        chance, flying = random.Random(0), deque[tuple[float, int, bytes]]()
        while True:
            wait = max(0.0, flying[0][0] - time.monotonic()) if flying else None
            for end in select.select(self._ends, [], [], wait)[0]:
                packet, other = os.read(end, 1 << 16), sum(self._ends) - end
                if chance.random() >= self.loss:
                    flying.append((time.monotonic() + self.delay, other, packet))
            while flying and flying[0][0] <= time.monotonic():
                os.write(*flying.popleft()[1:])


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True)
