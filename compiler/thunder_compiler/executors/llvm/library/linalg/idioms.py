"""The routines share these short sequences of IR on float32."""

from collections.abc import Sequence

from thunder_compiler.executors.llvm.builder import Function, Pointer, Vector, concatenated


def floats(code: Function, number: float, lanes: int) -> Vector:
    return code.constant("float", lanes, number)


def zeros_on_stack(code: Function, count: int) -> Pointer:
    memory = code.stack("float", count)
    memory.store(floats(code, 0, count))
    return memory


def flag_if_nan(flag: Pointer, x: Vector) -> None:
    with x.code.when(x.is_nan().any()):
        flag.write(1)


def quartets(addresses: Sequence[Pointer]) -> Vector:
    """Loads four floats from each address, as one vector."""
    return concatenated([address.load(4) for address in addresses])


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Transposes each 4 x 4 block of four vectors."""
    n = rows[0].lanes

    def mix(a: Vector, b: Vector, picks: list[int]) -> Vector:
        return a.shuffle([start + pick for start in range(0, n, 4) for pick in picks], b)

    low = [mix(rows[i], rows[i + 1], [0, n, 1, n + 1]) for i in (0, 2)]
    high = [mix(rows[i], rows[i + 1], [2, n + 2, 3, n + 3]) for i in (0, 2)]
    return [mix(a, b, [i, i + 1, n + i, n + i + 1]) for a, b in (low, high) for i in (0, 2)]
