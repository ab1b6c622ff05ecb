"""CityHash64 version 1.0 (Pike and Alakuijala), by which CatBoost identifies a category.

Later versions of the algorithm, which the `cityhash` package has, give other values.
"""

from struct import unpack_from

_MASK = (1 << 64) - 1
_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_PAIR_MULTIPLIER = 0x9DDFEA08EB382D69


def compute_city_hash(data: bytes) -> int:
    """Return the unsigned 64-bit hash of `data`."""
    size = len(data)
    if size <= 16:
        return _hash_short(data) & _MASK
    if size <= 32:
        a, b = unpack_from("<2Q", data)
        d, c = unpack_from("<2Q", data, size - 16)
        a, c, d = a * _K1, c * _K2, d * _K0
        return _hash_pair(
            _rotate(a - b, 43) + _rotate(c, 30) + d, a + _rotate(b ^ _K3, 20) - c + size
        )
    return (_hash_medium(data) if size <= 64 else _hash_long(data)) & _MASK


def _rotate(value: int, shift: int) -> int:
    value &= _MASK
    return (value >> shift | value << (64 - shift)) & _MASK


def _mix_bits(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _hash_pair(first: int, second: int) -> int:
    mixed = _mix_bits((first ^ second) * _PAIR_MULTIPLIER)
    return _mix_bits((second ^ mixed) * _PAIR_MULTIPLIER) * _PAIR_MULTIPLIER & _MASK


def _hash_short(data: bytes) -> int:
    """Hash up to 16 bytes."""
    size = len(data)
    if size > 8:
        head, tail = int.from_bytes(data[:8], "little"), int.from_bytes(data[-8:], "little")
        return _hash_pair(head, _rotate(tail + size, size)) ^ tail
    if size >= 4:
        head, tail = int.from_bytes(data[:4], "little"), int.from_bytes(data[-4:], "little")
        return _hash_pair(size + (head << 3), tail)
    if size:
        head, tail = data[0] + (data[size >> 1] << 8), size + (data[-1] << 2)
        return _mix_bits(head * _K2 ^ tail * _K3) * _K2
    return _K2


def _hash_medium(data: bytes) -> int:
    """Hash 33 to 64 bytes."""
    head, tail = unpack_from("<4Q", data), unpack_from("<4Q", data, len(data) - 32)

    def mix_words(start: int, words: tuple[int, ...]) -> tuple[int, int]:
        end = start + words[1] + words[2]
        rotations = _rotate(start + words[3], 52) + _rotate(end, 31)
        return end + words[3], rotations + _rotate(start, 37) + _rotate(start + words[1], 7)

    v = mix_words(head[0] + (len(data) + tail[2]) * _K0, head)
    w = mix_words(head[2] + tail[0], tail)
    return _mix_bits(_mix_bits((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2


def _hash_block(data: bytes, offset: int, a: int, b: int) -> tuple[int, int]:
    """Hash the 32 bytes at `offset` with the seeds `a` and `b`."""
    w, x, y, z = unpack_from("<4Q", data, offset)
    a += w
    total = a + x + y
    return (total + z) & _MASK, (_rotate(b + a + z, 21) + _rotate(total, 44) + a) & _MASK


def _hash_long(data: bytes) -> int:
    """Hash more than 64 bytes: first the last 64, then each 64 from the start."""
    size = len(data)
    tail = unpack_from("<8Q", data, size - 64)
    x, y, z = unpack_from("<Q", data)[0], tail[6] ^ _K1, tail[1] ^ _K0
    v, w = _hash_block(data, size - 64, size, y), _hash_block(data, size - 32, size * _K1, _K0)
    z += _mix_bits(v[1]) * _K1
    x, y = _rotate(z + x, 39) * _K1, _rotate(y, 33) * _K1
    for offset in range(0, (size - 1) & ~63, 64):
        words = unpack_from("<8Q", data, offset)
        x = _rotate(x + y + v[0] + words[2], 37) * _K1 ^ w[1]
        y = _rotate(y + v[1] + words[6], 42) * _K1 ^ v[0]
        z = _rotate(z ^ w[0], 33)
        v = _hash_block(data, offset, v[1] * _K1, x + w[0])
        w = _hash_block(data, offset + 32, z + w[1], y)
        x, z = z, x
    return _hash_pair(_hash_pair(v[0], w[0]) + _mix_bits(y) * _K1 + z, _hash_pair(v[1], w[1]) + x)
