"""Moves a vector whose lanes lie at known distances from an address."""

from collections.abc import Sequence

from thunder_compiler.executors.llvm.builder import BITS, Function, Vector, concatenated

_GAP = 4  # a load may pass over elements that it does not need, up to this distance


def load(code: Function, element: str, pointer: str, offsets: Sequence[int]) -> Vector:
    runs = _runs(offsets, _GAP)
    if len(runs) > 1 and all(len(run) == 1 for run in runs):
        whole = Vector(code, element, len(runs), "poison")
        for lane, run in enumerate(runs):
            number = code.let(f"load {element}, ptr {_at(code, element, pointer, run[0])}")
            whole = whole.made(f"insertelement {whole}, {element} {number}, i32 {lane}")
    else:
        rows = [_load_run(code, element, pointer, run) for run in runs]
        if _is_transposed(offsets, runs):
            return concatenated(_transposed(rows))
        whole = concatenated(rows)
    lanes = {offset: lane for lane, offset in enumerate(k for run in runs for k in run)}
    return whole.shuffle([lanes[offset] for offset in offsets])


def store(x: Vector, pointer: str, offsets: Sequence[int], streamed: int = 0) -> None:
    """`streamed` is the alignment of a store that should pass the caches by."""
    code, runs = x.code, _runs(offsets, 1)
    if _is_transposed(offsets, runs):
        n = len(runs)
        rows = _transposed([x.shuffle(range(k * n, k * n + n)) for k in range(n)])
    else:
        lanes = {offset: lane for lane, offset in enumerate(offsets)}
        rows = [x.shuffle([lanes[offset] for offset in run]) for run in runs]
    how = f"{streamed}, !nontemporal !{{i32 1}}" if streamed else BITS[x.element] // 8
    for run, row in zip(runs, rows, strict=True):
        code.do(f"store {row}, ptr {_at(code, x.element, pointer, run[0])}, align {how}")


def prefetch(code: Function, pointer: str, distance: int, size: int) -> None:
    """Ask for the cache lines of `size` bytes. An address outside any tensor does no harm."""
    for start in range(distance, distance + size, 64):
        hints = [("i32", "0"), ("i32", "3"), ("i32", "1")]  # to read, to keep, data
        code.call("void", "llvm.prefetch.p0", ("ptr", _at(code, "i8", pointer, start)), *hints)


def gather(element: str, pointer: str, offsets: Vector) -> Vector:
    code, lanes = offsets.code, offsets.lanes
    result = Vector(code, element, lanes, "poison")
    for lane in range(lanes):
        place = _at(code, element, pointer, code.let(f"extractelement {offsets}, i32 {lane}"))
        number = code.let(f"load {element}, ptr {place}")
        result = result.made(f"insertelement {result}, {element} {number}, i32 {lane}")
    return result


def _at(code: Function, element: str, pointer: str, offset: int | str) -> str:
    return code.let(f"getelementptr {element}, ptr {pointer}, i64 {offset}") if offset else pointer


def _load_run(code: Function, element: str, pointer: str, run: range) -> Vector:
    place = _at(code, element, pointer, run[0])
    text = code.let(f"load <{len(run)} x {element}>, ptr {place}, align {BITS[element] // 8}")
    return Vector(code, element, len(run), text)


def _runs(offsets: Sequence[int], gap: int) -> list[range]:
    runs: list[range] = []
    for offset in sorted(set(offsets)):
        start = runs.pop().start if runs and offset - runs[-1][-1] <= gap else offset
        runs.append(range(start, offset + 1))
    return runs


def _is_transposed(offsets: Sequence[int], runs: list[range]) -> bool:
    """Whether the lanes are a square, of which each run is a column."""
    n = len(runs)
    if n < 2 or n & (n - 1) or any(len(run) != n for run in runs):
        return False
    return list(offsets) == [run[k] for k in range(n) for run in runs]


def _transposed(rows: list[Vector]) -> list[Vector]:
    """Each round trades one bit of the row number for the same bit of the lane number."""
    n, rows = len(rows), list(rows)
    for bit in (n >> k for k in range(1, n.bit_length())):
        low = [n + lane - bit if lane & bit else lane for lane in range(n)]
        high = [n + lane if lane & bit else lane + bit for lane in range(n)]
        for k in (k for k in range(n) if not k & bit):
            a, b = rows[k], rows[k + bit]
            rows[k], rows[k + bit] = a.shuffle(low, b), a.shuffle(high, b)
    return rows
