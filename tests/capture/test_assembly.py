"""Code that is taken apart and put together keeps its jumps, lines and handlers."""

import argparse
import asyncio.base_events
import dis
import inspect
import types

import pytest

from thunder_compiler.capture.bytecode import assembly


def codes_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def padded(code, count):
    old = assembly.disassemble(code)
    steps = [[*[("NOP", 0)] * count, (name, arg)] for name, arg, _ in old]
    return code.replace(**assembly.assemble(code, old, steps))


def meaning(code):
    """As `dis` reads it, with instructions counted in place of bytes."""
    kept, numbers = [], {}
    for instruction in dis.get_instructions(code):
        numbers[instruction.offset] = len(kept)
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            kept.append(instruction)
    numbers[len(code.co_code)] = len(kept)
    rows = [
        (i.opname, numbers[i.argval] if i.opcode in dis.hasjrel else i.arg, i.positions)
        for i in kept
    ]
    handlers = dis.Bytecode(code).exception_entries
    return rows, [(*map(numbers.get, entry[:3]), *entry[3:]) for entry in handlers]


@pytest.mark.parametrize("module", [argparse, asyncio.base_events])
@pytest.mark.parametrize("count", [0, 9])
def test_real_code_means_the_same(module, count):
    for code in codes_in(compile(inspect.getsource(module), "module", "exec")):
        assert meaning(padded(code, count)) == meaning(code), code


def test_jumps_grow_as_long_as_they_must():
    def search(items):
        total = 0
        for item in items:
            try:
                total += 12 // item
            except ZeroDivisionError:
                continue
        return total

    for count in (11, 40, 4000):
        assert types.FunctionType(padded(search.__code__, count), globals())([3, 0, 4]) == 7
