"""Makes Triton's interpreter faster, by remembering what it would work out again and again."""

import functools

import triton.language as tl
from triton.runtime import interpreter


def install():
    _patch_language_once()
    _remember_types()
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)


def _patch_language_once():
    """The interpreter patches the whole language anew for each call of a function."""
    patch, done = interpreter._patch_lang, set()

    def once(function):
        names = function.__globals__
        key = (names.get("tl") is tl, names.get("core") is tl.core)
        if key not in done:
            patch(function)
            done.add(key)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = once


def _by_name(function):
    """Caches a function of a type. Types compare slowly, and their names tell them apart."""
    known = {}

    def cached(type):
        if type.name not in known:
            known[type.name] = function(type)
        return known[type.name]

    return cached


def _remember_types():
    """Each operation builds a tensor and its type, whose fields follow from the shape and dtype."""
    start_block, start_tensor = tl.block_type.__init__, tl.tensor.__init__
    blocks = {}

    @functools.wraps(start_block)
    def block(self, element_ty, shape):
        key = (element_ty.name, *shape)
        if key not in blocks:
            start_block(self, element_ty, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key].copy()

    @_by_name
    def fields(type):
        start_tensor(tensor := object.__new__(tl.tensor), None, type)
        return vars(tensor)

    def tensor(self, handle, type):
        self.__dict__ = {**fields(type), "handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = block, tensor
