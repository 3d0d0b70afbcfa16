"""Rewrites bytecode so that it reports what it reads, writes and calls. CPython still runs it.

An instruction that may touch the outside is replaced by `hook[operands]`: a subscript is the one
kind of call that has the same instructions in every supported Python. The frame, its locals, its
line numbers and its exception handlers stay as they were.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, FreeVar, Instr

HookFactory = Callable[..., Any]  # (name, operands, *constants) -> hook
Steps = list[tuple[Any, ...]]

_NULL_FIRST = sys.version_info < (3, 13)  # whether a call's NULL lies under its callable
_EXTRA_STACK = 4

# The hook and the number of operands of each instruction that a hook replaces as it stands.
_EXPRESSIONS = {
    "BINARY_SUBSCR": ("get_item", 2),
    "BINARY_SLICE": ("get_slice", 3),
    "UNARY_NOT": ("negation", 1),
    "TO_BOOL": ("truth", 1),
    "FORMAT_SIMPLE": ("format", 1),
    "FORMAT_WITH_SPEC": ("format", 2),
}
_STATEMENTS = {
    "STORE_SUBSCR": ("set_item", 3),
    "DELETE_SUBSCR": ("delete_item", 2),
    "STORE_SLICE": ("set_slice", 4),
}
_NAMED_STATEMENTS = {
    "STORE_ATTR": ("set_attribute", 2),
    "DELETE_ATTR": ("delete_attribute", 1),
    "STORE_GLOBAL": ("set_global", 1),
    "DELETE_GLOBAL": ("delete_global", 0),
}
# These stay, and a hook first sees the operand at this depth and may exchange it.
_PREPARED = {
    "GET_ITER": ("iterable", 1),
    "GET_YIELD_FROM_ITER": ("iterable", 1),
    "UNPACK_SEQUENCE": ("iterable", 1),
    "UNPACK_EX": ("iterable", 1),
    "LIST_EXTEND": ("iterable", 1),
    "SET_UPDATE": ("keys", 1),
    "DICT_UPDATE": ("mapping", 1),
    "DICT_MERGE": ("mapping", 1),
    "SET_ADD": ("key", 1),
    "MAP_ADD": ("key", 2),
    "BEFORE_WITH": ("manager", 1),
    "MATCH_KEYS": ("matched", 2),
    "MATCH_CLASS": ("matched", 3),
    "GET_LEN": ("matched", 1),
}
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}
_GIVES_BOOL = ("IS_OP", "CONTAINS_OP", "UNARY_NOT", "CHECK_EXC_MATCH", "WITH_EXCEPT_START")
_GIVES_RESULT = ("CALL", "BINARY", "UNARY", "UNPACK", "COMPARE", "STORE_FAST", "LOAD_ATTR")
_CONVERSIONS = (None, str, repr, ascii)
_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX", "KW_NAMES")

_cache: dict[tuple[int, bool], CodeType] = {}
_rewritten: set[int] = set()


def is_rewritten(code: CodeType) -> bool:
    return id(code) in _rewritten


def rewritten(code: CodeType, hook: HookFactory, calls_only: bool, names: bool) -> CodeType:
    """The code with hooks. With `names`, it also reports which variable a result is stored in."""
    key = (id(code), calls_only)
    if key not in _cache:
        new = _Rewriter(code, hook, calls_only, names).run()
        _cache[key] = new
        _rewritten.add(id(new))
        weakref.finalize(code, _cache.pop, key, None)
        weakref.finalize(new, _rewritten.discard, id(new))
    return _cache[key]


class _Rewriter:
    def __init__(self, code: CodeType, hook: HookFactory, calls_only: bool, names: bool) -> None:
        self.code = code
        self.hook = hook
        self.calls_only = calls_only
        self.names = names
        self.old = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
        self.previous = ""  # the instruction before, unless a jump lands here
        self.decorating = False
        # A comprehension puts its variables back when it ends, and what it stores may be NULL.
        clears = (i for i in self.old if isinstance(i, Instr) and i.name == "LOAD_FAST_AND_CLEAR")
        self.restored = [getattr(item.arg, "name", item.arg) for item in clears]

    def run(self) -> CodeType:
        items = list(self._items())
        self.old[:] = items
        size = self.code.co_stacksize + _EXTRA_STACK
        return self.old.to_code(stacksize=size, compute_exception_stack_depths=False)

    def _items(self) -> Iterator[Any]:
        items: list[Any] = list(self.old)
        for position, item in enumerate(items):
            if not isinstance(item, Instr):
                self.previous = ""
                yield item
                continue
            steps = None
            if item.name in _CALLS:
                steps = self._call(item, items, position)
            else:
                self._track_decorators(item)
                steps = None if self.calls_only else self._replace(item)
            self.previous = item.name
            for step in steps or [()]:
                yield Instr(*step, location=item.location) if step else item

    def _track_decorators(self, item: Instr) -> None:
        """After a `def`, each call with no arguments applies a decorator."""
        if item.name == "LOAD_CONST" and isinstance(item.arg, CodeType):
            self.decorating = item.arg.co_name != "<lambda>"
        elif item.name not in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
            self.decorating = False

    def _apply(self, name: str, operands: int, *constants: Any) -> Steps:
        pack: Steps = [] if operands == 1 else [("BUILD_TUPLE", operands)]
        hook = self.hook(name, operands, *constants)
        return [*pack, ("LOAD_CONST", hook), ("SWAP", 2), ("BINARY_SUBSCR",)]

    def _exchange(self, name: str, depth: int, *constants: Any) -> Steps:
        swap: Steps = [("SWAP", depth)] if depth > 1 else []
        return [*swap, *self._apply(name, 1, *constants), *swap]

    def _call(self, item: Instr, items: list[Any], position: int) -> Steps | None:
        """An empty step stands for the instruction itself."""
        if self.previous in ("KW_NAMES", "PRECALL"):
            return None  # nothing may come between these and their call
        count: Any = item.arg
        if item.name == "KW_NAMES":
            count = next(later.arg for later in items[position + 1 :] if isinstance(later, Instr))
        steps: Steps = []
        if item.name == "CALL_FUNCTION_EX":
            count = 1 + (count & 1)
            steps = [] if self.calls_only else self._exchange("iterable", count)
        elif item.name == "CALL_KW":
            count += 1
        # A decorator, and the function of a comprehension, lie where NULL usually does.
        takes_self = count == 0 and (self.decorating or self.previous == "GET_ITER")
        depth = count + (2 if takes_self or not _NULL_FIRST else 1)
        return [*steps, *self._exchange("callee", depth), ()]

    def _with_null(self, steps: Steps, null: bool) -> Steps:
        if not null:
            return steps
        return [*steps, ("PUSH_NULL",), ("SWAP", 2)] if _NULL_FIRST else [*steps, ("PUSH_NULL",)]

    def _replace(self, item: Instr) -> Steps | None:
        name = item.name
        arg: Any = item.arg
        if name in _EXPRESSIONS:
            return self._apply(*_EXPRESSIONS[name])
        if name in _STATEMENTS:
            return [*self._apply(*_STATEMENTS[name]), ("POP_TOP",)]
        if name in _NAMED_STATEMENTS:
            return [*self._apply(*_NAMED_STATEMENTS[name], arg), ("POP_TOP",)]
        if name in _PREPARED:
            return [*self._exchange(*_PREPARED[name]), ()]
        if name in _UNARY:
            return self._apply("unary", 1, _UNARY[name])
        if name.startswith(("LOAD_", "STORE_", "DELETE_", "IMPORT_")):
            return self._variable(name, arg)
        if name.endswith(("_IF_TRUE", "_IF_FALSE")):
            is_bool = self.previous in _GIVES_BOOL or not _NULL_FIRST
            return None if is_bool else [*self._apply("truth", 1), ()]
        if name.endswith("_OR_POP"):
            jump = name.replace("JUMP", "POP_JUMP_FORWARD").removesuffix("_OR_POP")
            return [("COPY", 1), *self._apply("truth", 1), (jump, arg), ("POP_TOP",)]
        return self._operator(name, arg)

    def _variable(self, name: str, arg: Any) -> Steps | None:
        if name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            null, word = arg if isinstance(arg, tuple) else (name == "LOAD_METHOD", arg)
            hook = ("get_global", 0) if name == "LOAD_GLOBAL" else ("get_attribute", 1)
            return self._with_null(self._apply(*hook, word), null)
        if name == "LOAD_SUPER_ATTR":
            return self._with_null(self._apply("super_attribute", 3, arg[2]), arg[0])
        if name.endswith("_DEREF") and isinstance(arg, FreeVar):
            cell = ("LOAD_CLOSURE" if _NULL_FIRST else "LOAD_FAST", arg)
            if name == "LOAD_DEREF":
                return [(), cell, *self._apply("get_cell", 2, arg.name)]
            if name == "STORE_DEREF":
                return [cell, *self._apply("set_cell", 2), ()]
            return [cell, *self._apply("delete_cell", 1), ("POP_TOP",), ()]
        if name == "IMPORT_NAME":
            return self._apply("import", 2, arg)
        if name == "IMPORT_FROM":
            return [(), *self._apply("imported", 2, arg), ("UNPACK_SEQUENCE", 2)]
        if name.startswith("STORE_FAST") and self.names and self.previous.startswith(_GIVES_RESULT):
            words = arg if isinstance(arg, tuple) else (arg,)
            if all(isinstance(word, str) and word not in self.restored for word in words):
                return [*self._apply("name", 1, words[0]), ()]
        return None

    def _operator(self, name: str, arg: Any) -> Steps | None:
        if name == "BINARY_OP":
            return self._apply("binary", 2, BinaryOp(arg).name)
        if name == "COMPARE_OP":
            steps = self._apply("binary", 2, arg.name.removesuffix("_CAST"))
            return [*steps, *self._apply("truth", 1)] if arg.name.endswith("_CAST") else steps
        if name == "CONTAINS_OP":
            return self._apply("contains", 2, bool(arg))
        if name == "IS_OP":
            return self._apply("same", 2, bool(arg))
        if name == "CALL_INTRINSIC_1" and arg.name == "INTRINSIC_UNARY_POSITIVE":
            return self._apply("unary", 1, "pos")
        if name == "FORMAT_VALUE":
            count = 2 if arg & 4 else 1
            convert = self._exchange("text", count, _CONVERSIONS[arg & 3]) if arg & 3 else []
            return [*convert, *self._apply("format", count)]
        if name == "CONVERT_VALUE":
            return self._apply("text", 1, _CONVERSIONS[int(arg)])
        if name in ("BUILD_STRING", "BUILD_SET", "BUILD_MAP") and arg:
            count = arg * 2 if name == "BUILD_MAP" else arg
            return [("BUILD_TUPLE", count), *self._apply(name.lower(), 1)]
        return None
