"""Whatever a call reads from outside may change before the next one."""

import abc
import collections
import contextvars
import dataclasses
import enum
import functools
import operator
import sys
import threading
import types
import weakref

import numpy
import torch
from torch import nn

from scenarios import outcome, scenario

GAIN = 2.0


def thrice(fn, *more):
    return [fn(torch.randn(3), *more) for _ in range(3)]


@scenario(misses=2)
def test_global_is_rebound(jit):
    global GAIN
    f = jit(lambda x: x * GAIN)
    for GAIN in (2.0, -3.5, torch.randn(3), 2.0):  # noqa: B007
        yield thrice(f)


@scenario()
def test_global_hides_a_builtin_and_goes_again(jit):
    namespace = {}
    f = jit(eval("lambda x: abs(x)", namespace))
    yield thrice(f)
    namespace["abs"] = torch.cos
    yield thrice(f)
    del namespace["abs"]
    yield thrice(f)


@scenario(misses=4)
def test_function_is_patched_in_place_as_autoreload_does(jit):
    def helper(x, shift=1, *, scale=2):
        return x * scale + shift

    f = jit(lambda x: helper(x))
    yield thrice(f)
    helper.__code__ = (lambda x, shift=1, *, scale=2: x / scale - shift).__code__
    yield thrice(f)
    helper.__defaults__ = (5,)
    yield thrice(f)
    helper.__kwdefaults__["scale"] = 7
    yield thrice(f)


@scenario(misses=1)
def test_new_closure_with_the_same_code_is_a_hit(jit):
    def shifted_by(offset):
        return lambda x: x + offset

    f = jit(lambda x, step: step(x) * 2)
    for _ in range(4):
        yield f(torch.randn(3), shifted_by(torch.randn(3)))


@scenario()
def test_class_attributes_properties_and_methods(jit):
    class Base:
        slope = 0.5

        def apply(self, x):
            return x * self.slope

    class Child(Base):
        @property
        def bias(self):
            return self.slope + 1

    thing = Child()
    f = jit(lambda x: thing.apply(x) + thing.bias)
    for owner, name, new in (
        (Base, "slope", 0.25),
        (Child, "slope", 3.0),
        (thing, "slope", -1.0),
        (Child, "apply", lambda self, x: x.sin()),
        (thing, "apply", torch.cos),
        (Child, "bias", 9),
    ):
        yield thrice(f)
        setattr(owner, name, new)
    yield thrice(f)


@scenario()
def test_attribute_hooks_slots_and_descriptors(jit):
    class Doubled:
        def __get__(self, owner, cls):
            return owner.raw * 2

    class Settings:
        __slots__ = ("extra", "raw")
        doubled = Doubled()

        def __getattribute__(self, name):
            return super().__getattribute__({"alias": "doubled"}.get(name, name))

        def __getattr__(self, name):
            return defaults[name]

    defaults, settings = {"extra": 1.0}, Settings()
    f = jit(lambda x: x * settings.alias + settings.extra)
    for settings.raw in (1.0, 2.0):
        yield thrice(f)
    defaults["extra"] = 5.0
    yield thrice(f)
    settings.extra = -8.0
    yield thrice(f)


@scenario()
def test_containers_are_edited(jit):
    items, table, names = [torch.randn(3)], {"a": 1.0}, {"x"}

    def f(x):
        for item in items:
            x = x + item
        x = x * sum(table.values()) + table.get("b", 0)
        return -x if "y" in names else x

    f = jit(f)
    for edit in (
        lambda: items.append(torch.randn(3)),
        lambda: items.__setitem__(0, 2.0),
        lambda: table.update(a=4.0),
        lambda: table.update(b=2.0),
        lambda: names.add("y"),
        items.clear,
    ):
        yield thrice(f)
        edit()
    yield thrice(f)


@scenario()
def test_equal_values_of_other_types_or_signs(jit):
    f = jit(
        lambda x, n, pair: (torch.full((2,), n), x / pair[0], 1 / (x.abs() * n), type(n).__name__)
    )
    for number in (1, 1.0, True, 0.0, -0.0, 0):
        yield thrice(f, number, [number, "a"])


@scenario()
def test_argument_equal_to_a_literal_is_not_mistaken_for_it(jit):
    def f(x, pair, number):
        low, high = 0.5, 2.0
        return x * pair[0] + number, x * low + high, (0.5, 2.0)

    f = jit(f)
    for pair in ((0.5, 2.0), (3.0, 4.0), (0.5, 2.0)):
        yield thrice(f, pair, pair[0])


@scenario()
def test_two_paths_to_one_object(jit):
    def f(x, first, second):
        first["n"] = 5.0
        return x * second["n"], first is second

    f = jit(f)
    for same in (False, True, False):
        for _ in range(3):
            first = {"n": 1.0}
            yield f(torch.randn(3), first, first if same else {"n": 2.0})


@scenario()
def test_tensors_compared_or_hashed_by_identity(jit):
    f = jit(lambda a, b: (a + b) * len({a, b}) + (a is b))
    for same in (False, True, False):
        for _ in range(3):
            a = torch.randn(3)
            yield f(a, a if same else torch.randn(3))


@scenario()
def test_hooks_and_layers_of_a_module(jit):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).requires_grad_(False)
    f = jit(model)
    yield thrice(f)
    handle = model[0].register_forward_hook(lambda module, args, out: out * 3)
    yield thrice(f)
    handle.remove()
    model.append(nn.Softplus())
    yield thrice(f)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, args: args[0] + 1):
        yield thrice(f)
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    yield thrice(f)


@scenario()
def test_objects_that_c_code_holds(jit):
    class Mode(enum.Enum):
        UP, DOWN = 1, -1

    Pair = collections.namedtuple("Pair", "left right")
    state = types.SimpleNamespace(
        mode=Mode.UP, pair=Pair(1.0, 2.0), fn=functools.partial(torch.add, alpha=2)
    )
    local, variable = threading.local(), contextvars.ContextVar("shift", default=0.0)
    target = nn.Identity()
    target.gain, reference = 1.0, weakref.ref(target)

    def f(x):
        x = state.fn(x, x.sin()) * state.mode.value + state.pair.right
        return x * getattr(local, "scale", 1.0) * reference().gain + variable.get()

    f = jit(f)
    for edit in (
        lambda: setattr(state, "mode", Mode.DOWN),
        lambda: setattr(state, "pair", Pair(0.0, 7.0)),
        lambda: state.fn.keywords.update(alpha=5),
        lambda: setattr(local, "scale", 3.0),
        lambda: variable.set(4.0),
        lambda: setattr(target, "gain", 0.5),
    ):
        yield thrice(f)
        edit()
    yield thrice(f)


@scenario()
def test_callbacks_from_c_are_observed(jit):
    weights = {"a": 3.0, "b": 1.0, "c": 2.0}

    def f(x):
        order = sorted(weights, key=lambda name: weights[name])
        terms = map(lambda name: x * weights[name], filter(lambda name: weights[name] > 1.5, order))
        best = max(weights.items(), key=operator.itemgetter(1))[0]
        return functools.reduce(lambda a, b: a * 2 - b, terms), order, best

    f = jit(f)
    for weights["b"] in (1.0, 9.0, 1.75):
        yield thrice(f)


@scenario()
def test_special_methods_of_the_users_classes(jit):
    @dataclasses.dataclass
    class Bag:
        items: list

        def __len__(self):
            return len(self.items)

        def __getitem__(self, index):
            return self.items[index]

        def __rmul__(self, other):
            return other * len(self)

        def __call__(self, x):
            return x + self[-1]

    bag = Bag([1.0, 2.0])
    f = jit(
        lambda x: (x * bag + sum(bag), bag(x) if bag else x, 2.0 in bag, bag == Bag([1.0, 2.0]))
    )
    for bag.items in ([1.0, 2.0], [4.0], [], [1.0, 2.0]):
        yield thrice(f)


@scenario()
def test_memoized_function_is_cleared(jit):
    scale = [1.0]

    @functools.lru_cache
    def table(size):
        return torch.arange(size) * scale[0]

    f = jit(lambda x: x + table(len(x)))
    yield thrice(f)
    scale[0] = 5.0
    yield thrice(f)
    table.cache_clear()
    yield thrice(f)


@scenario()
def test_module_attribute_and_import_inside(jit):
    module = sys.modules["settings_for_a_test"] = types.ModuleType("settings_for_a_test")

    def f(x):
        import math

        from settings_for_a_test import scale

        return x * scale * math.pi

    f = jit(f)
    for module.scale in (1.0, 2.0, torch.randn(3)):
        yield thrice(f)


@scenario()
def test_missing_things_appear(jit):
    table, thing = {}, types.SimpleNamespace()

    def f(x):
        try:
            x = x * table["scale"]
        except KeyError:
            x = -x
        return x + thing.shift if hasattr(thing, "shift") else x

    f = jit(f)
    yield thrice(f)
    table["scale"] = 4.0
    yield thrice(f)
    thing.shift = 1.0
    yield thrice(f)


@scenario()
def test_thing_that_was_read_goes_missing(jit):
    table = {"scale": 2.0}
    f = jit(lambda x: x * table["scale"])
    yield thrice(f)
    table.clear()
    yield outcome(f, torch.randn(3))


@scenario(misses=1)
def test_numpy_arrays_that_become_tensors(jit):
    def f(data, target):
        torch.from_numpy(target).add_(torch.tensor(data, dtype=torch.float32))
        return torch.as_tensor(data) * float(numpy.sqrt(len(data)))

    f = jit(f)
    for _ in range(4):
        target = torch.randn(3).numpy()
        yield f(torch.randn(3).double().numpy(), target), target.tolist()


@scenario()
def test_thread_state(jit):
    weight = torch.randn(3, 3)

    def f(x):
        y = x @ weight + torch.ones(3)
        return y.sum(), y.dtype, torch.is_grad_enabled(), torch.zeros(1).device

    f = jit(f)
    autocast = functools.partial(torch.autocast, "cpu")
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode, autocast):
        with context():
            results = thrice(f)
        yield results, [result[0].is_inference() for result in results]
    with torch.device("cpu"):
        yield thrice(f)
    torch.set_default_dtype(torch.float64)
    try:
        yield [f(torch.randn(3).float()) for _ in range(3)]
    finally:
        torch.set_default_dtype(torch.float32)


@scenario(misses=1)
def test_thread_state_changed_inside(jit):
    layer = nn.Linear(3, 3)

    @torch.inference_mode()
    def f(x):
        with torch.autocast("cpu"):
            low = layer(x).reshape(-1)
        with torch.device("cpu"):
            return low, layer(x) + torch.ones(3)

    for low, high in thrice(jit(f)):
        yield low, high, low.is_inference(), torch.is_inference_mode_enabled()


@scenario()
def test_key_that_is_made_inside_and_compared_by_value(jit):
    @dataclasses.dataclass(frozen=True)
    class Key:
        size: int

    table = {}
    f = jit(lambda x: x * table.get(Key(len(x)), 1.0) + (Key(3) in table))
    yield thrice(f)
    for table[Key(3)] in (2.0, torch.randn(3), torch.randn(3)):
        yield thrice(f)


@scenario(misses=2)
def test_class_is_registered_later(jit):
    class Kind(abc.ABC):  # noqa: B024
        pass

    f = jit(lambda x: x + isinstance(x, Kind))
    yield thrice(f)
    Kind.register(torch.Tensor)
    yield thrice(f)


@scenario(misses=1)
def test_a_default_device_keeps_attention_off_its_fast_path(jit):
    layer = nn.MultiheadAttention(4, 2, batch_first=True).eval().requires_grad_(False)
    f = jit(lambda x: (layer(x, x, x), torch.overrides.has_torch_function([x])))
    for _ in range(3):
        with layer.in_proj_weight.device:
            found = f(torch.randn(2, 3, 4))
        yield found


@scenario(misses=1)
def test_numbers_change_freely_under_a_default_device(jit):
    f = jit(lambda x, rate: x * torch.tensor([rate, 1.0]))
    for rate in (0.1, 0.2, 0.3):
        with (x := torch.randn(2)).device:
            found = f(x, rate)
        yield found


@scenario(misses=1)
def test_attention_layer_takes_its_fast_path(jit):
    layer = nn.MultiheadAttention(4, 2, batch_first=True).eval().requires_grad_(False)
    f = jit(lambda x: layer(x, x, x))
    for _ in range(3):
        yield f(torch.randn(2, 3, 4))


@scenario()
def test_a_method_of_one_tensor_and_new_bases_are_noticed(jit):
    first, second = (type("Base", (), {"scale": scale}) for scale in (2, 3))
    settings = type("Settings", (first,), {})()
    f, x = jit(lambda x: x.sum() * settings.scale), torch.randn(3)
    yield f(x), f(x)
    x.sum = x.mean
    yield f(x)
    del x.sum
    type(settings).__bases__ = (second,)
    yield f(x)


@scenario()
def test_a_hook_gets_the_module_that_it_was_registered_on(jit):
    original, seen = torch.nn.Linear(2, 2), []
    original.register_forward_hook(lambda module, *_: seen.append(module is original))
    model = jit(original)
    handle = model.register_forward_pre_hook(lambda module, _: seen.append(module is model))
    for step in range(4):
        yield model(torch.randn(2)), list(seen)
        if step == 2:
            handle.remove()
