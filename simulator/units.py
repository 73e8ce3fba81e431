"""Bytes and nanoseconds, rounded and written for people."""

MIB = 1 << 20


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def byte_unit(count: float) -> tuple[int, str]:
    """The largest unit of which `count` bytes are at least one."""
    units = ((1 << 40, "TiB"), (1 << 30, "GiB"), (MIB, "MiB"), (1 << 10, "KiB"))
    return next((unit for unit in units if count >= unit[0]), (1, "B"))


def time_unit(ns: float) -> tuple[int, str]:
    """The largest unit, from microseconds up, of which `ns` is at least one."""
    return next((unit for unit in ((10**9, "s"), (10**6, "ms")) if ns >= unit[0]), (10**3, "µs"))


def format_bytes(count: int) -> str:
    size, unit = byte_unit(count)
    return f"{count} B" if size == 1 else f"{count / size:.2f} {unit}"


def format_time(ns: float) -> str:
    size, unit = time_unit(ns)
    return f"{ns / size:.{1 if unit == 'µs' else 3}f} {unit}"


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
