"""The cache of machine code on disk."""

import ctypes
import dataclasses
import multiprocessing
import os
import stat

import pytest

from thunder_compiler.executors.llvm import machine
from thunder_compiler.executors.llvm.jit import cache, libraries


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_MAGIC_CACHE_DIR", str(tmp_path))
    return tmp_path / "llvm-1"


@pytest.fixture
def compilations(monkeypatch):
    seen, begin = [], libraries.begin
    monkeypatch.setattr(libraries, "begin", lambda ir, target: seen.append(ir) or begin(ir, target))
    return seen


def answer(number, target=None):
    library = libraries.load(f"define i64 @f() {{ ret i64 {number} }}", ["f"], machine=target)
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library["f"])()


def test_code_is_compiled_once_for_each_text_and_processor(folder, compilations):
    other = dataclasses.replace(machine.host(), cpu="generic")
    assert [answer(1), answer(1), answer(2), answer(1, other)] == [1, 1, 2, 1]
    assert len(compilations) == len(list(folder.iterdir())) == 3


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    answer(3)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [answer(3), answer(3), len(compilations)] == [3, 3, 2]


def test_an_entry_under_another_name_is_not_used(folder):
    answer(4), answer(5)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert [answer(4), answer(5)] == [4, 5]


def test_it_is_private(folder, compilations):
    answer(6)
    assert not any(
        stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.iterdir()]
    )
    folder.chmod(0o777)
    assert [answer(6), len(compilations)] == [6, 2]


def test_a_place_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("THUNDER_MAGIC_CACHE_DIR", str(tmp_path / "file"))
    assert answer(7) == 7


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10 * 4096)
    for number in range(1, 64):
        cache.write(f"{number:x}", b"code")
        os.utime(folder / f"{number:x}", (number, number))
    assert cache.read("1") == b"code"
    cache.write("40", b"code")
    assert {int(path.name, 16) for path in folder.iterdir()} == {1, *range(56, 65)}


def rewrite_and_read(byte):
    for _ in range(200):
        cache.write("a1", bytes([byte]) * 50_000)
        found = cache.read("a1")
        if found is None or len(found) != 50_000 or len(set(found)) != 1:
            os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_two_processes_only_ever_see_whole_entries(folder):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=rewrite_and_read, args=(byte,)) for byte in (1, 2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert [path.name for path in folder.iterdir()] == ["a1"]
