"""Spoils a message: mostly one of its values, and sometimes its bytes."""

import math

import msgspec

_VALUES = [
    *(0, 1, -1, -2, 5, 16, 255, 49151, 49152, 60_000, 2**31, -(2**31) - 1),
    *(2**63 - 1, 2**64 - 1, -(2**63), 0.5, 1e-300, 1e38, 1e300, -1e300),
    *(math.inf, -math.inf, math.nan, None, True, "", "os", "Sleep", "\n"),
    *(b"", b"\xff" * 7, b"\xff" * 88, [], [[]], [-1], [7] * 300, {}, {2**40: 1.0}),
]


def spoilt(rng, message):
    data = msgspec.msgpack.encode(message)
    if rng.random() < 0.2:
        return _spoilt_bytes(rng, data)
    whole = msgspec.msgpack.decode(data)
    holder, key = rng.choice(list(_places(whole)))
    value = holder[key]
    if isinstance(value, bytes) and value and rng.random() < 0.8:
        holder[key] = _spoilt_bytes(rng, value)
    else:  # A value of the same type gets past the decoder.
        alike = [one for one in _VALUES if type(one) is type(value)]
        holder[key] = rng.choice(alike if alike and rng.random() < 0.8 else _VALUES)
    return msgspec.msgpack.encode(whole)


def _spoilt_bytes(rng, data):
    start = rng.randrange(len(data))
    if rng.random() < 0.2:
        return data[:start]
    noise = rng.randbytes(min(rng.choice([1, 4, 64]), len(data) - start))
    return data[:start] + noise + data[start + len(noise) :]


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(min(len(holder), 8)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
