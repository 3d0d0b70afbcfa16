"""What a call writes, prints and hands out happens once per call, as in eager."""

import collections
import contextlib
import copy
import dataclasses
import io
import typing
import warnings

import torch
from torch import nn

from scenarios import outcome, scenario

COUNT = 0


@scenario(misses=1)
def test_history_grows_without_recompiling(jit):
    history, recent, totals = [], collections.deque(maxlen=2), {"loss": 0.0, "steps": 0}

    def f(x):
        loss = x.square().mean()
        history.append((loss, loss.item()))
        recent.append(loss * 2)
        totals["loss"] += loss.item()
        totals["steps"] += 1

    f = jit(f)
    for _ in range(5):
        yield f(torch.randn(3)), history, list(recent), totals


@scenario(misses=1)
def test_globals_cells_attributes_and_class_attributes(jit):
    global COUNT
    COUNT, level = 0, torch.zeros(3)

    class Meter:
        __slots__ = ("last",)
        calls = 0

    meter = Meter()

    def f(x):
        global COUNT
        nonlocal level
        COUNT += 1
        Meter.calls += 2
        level = level * 0.5 + x
        meter.last = level * COUNT
        return meter.last + Meter.calls

    f = jit(f)
    for _ in range(5):
        yield f(torch.randn(3)), COUNT, Meter.calls, level, meter.last


@scenario()
def test_read_after_write_and_removal(jit):
    def f(x, stack, table, seen):
        stack.append(x * 2)
        table["new"] = stack.pop(0) + len(stack)
        del table["old"]
        seen.add(len(table))
        return table.pop("scale") * x, table.setdefault("flag", True), sorted(table)

    f = jit(f)
    for size in (1, 1, 1, 2, 2):
        stack, seen = [torch.randn(3) for _ in range(size)], set()
        table = {"old": 1, "scale": float(size)}
        yield f(torch.randn(3), stack, table, seen), stack, table, seen


@scenario()
def test_default_dict_fills_itself(jit):
    groups = collections.defaultdict(list)
    f = jit(lambda x, name: groups[name].append(x + 1))
    for name in "aaaabbba":
        yield f(torch.randn(3), name), dict(groups)


@scenario(misses=1)
def test_objects_are_made_anew(jit):
    class Point(typing.NamedTuple):
        x: torch.Tensor
        label: str

    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        total: torch.Tensor

    class Node:
        def __init__(self, data):
            self.data, self.children = data, []

    def f(x):
        shared, node = [x + 1], Node(x * 3)
        node.children.append(node)
        ordered = collections.OrderedDict(b=shared, a=shared)
        return (
            Point(x.sin(), "p"),
            Frozen(x.sum()),
            node,
            ordered,
            x.max(0),
            lambda y: y + shared[0],
        )

    f, previous = jit(f), None
    for _ in range(3):
        point, frozen, node, ordered, largest, closure = f(torch.randn(3))
        yield point.x, point.label, frozen.total, node.data, dict(ordered), largest.values
        yield node.children[0] is node, ordered["a"] is ordered["b"], ordered["a"] is previous
        yield closure(1), [type(thing).__name__ for thing in (point, frozen, ordered, largest)]
        previous = ordered["a"]


@scenario()
def test_key_value_cache_goes_in_and_comes_out(jit):
    class Cache:
        def __init__(self):
            self.keys = []

        def update(self, layer, key):
            if layer == len(self.keys):
                self.keys.append(key)
            else:
                self.keys[layer] = torch.cat([self.keys[layer], key])
            return self.keys[layer]

    def f(x, cache=None):
        cache = cache or Cache()
        for layer in range(2):
            x = x + cache.update(layer, x.tanh()).mean()
        return x, cache

    f = jit(f)
    for _ in range(2):
        x, cache = f(torch.randn(2))
        for _ in range(3):
            x, returned = f(x, cache)
            yield x, returned is cache, cache.keys


@scenario()
def test_copies_are_independent(jit):
    class Config:
        def __init__(self):
            self.scales = [1.0, 2.0]

    config = Config()

    def f(x):
        own = copy.deepcopy(config)
        own.scales.append(3.0)
        return x * sum(own.scales), own.scales, copy.copy(config).scales is config.scales

    f = jit(f)
    for config.scales[0] in (1.0, 1.0, 1.0, 5.0, 5.0):
        yield f(torch.randn(3)), config.scales


@scenario(misses=1)
def test_prints_in_order_with_current_values(jit):
    def f(x, step):
        y = x * 2
        print("step", step, y, sep=" | ")
        print({"y": y, "step": step}, [y.max().item(), "a"], (y,))
        y.add_(1)
        print(f"{step:03d}: {y.sum():.1f} {y!r}", "{:.2f}".format(y[0]), "%.1f" % y[1].item())  # noqa: UP031, UP032
        return y

    f = jit(f)
    for step in range(4):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            y = f(torch.randint(99, (3,)).float(), step)
        yield y, text.getvalue()


@scenario(misses=1)
def test_warnings_are_given_on_each_call(jit):
    def f(x):
        warnings.warn("old style", DeprecationWarning, stacklevel=1)
        return x + 1

    f = jit(f)
    for _ in range(3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = f(torch.randn(3))
        yield y, [(str(w.message), w.category.__name__, w.filename, w.lineno) for w in caught]


@scenario(falls_back="such as a bad index")
def test_effects_stop_where_the_error_is(jit):
    log = []

    def f(x, counter, index):
        log.append("before")
        counter.add_(1)
        noise = torch.rand(1)
        picked = x[index]
        log.append("after")
        counter.add_(10)
        return picked + noise

    f, counter = jit(f), torch.zeros(())
    for position in (0, 1, 2, 7, 7, 0):
        yield outcome(f, torch.randn(3), counter, torch.tensor([position])), log, counter


@scenario()
def test_buffers_and_submodules_are_assigned(jit):
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.zeros(3))

        def forward(self, x):
            self.level = self.level * 0.9 + x
            self.latest = nn.functional.mse_loss(x, self.level) + nn.L1Loss()(x, self.level)
            return self.level

    model = Smoother()
    f = jit(model)
    for _ in range(4):
        yield f(torch.randn(3)), dict(model.state_dict()), model.latest


@scenario()
def test_overlapping_inputs(jit):
    def f(a, b):
        a.mul_(2)
        return b + 1, b[1:]

    f = jit(f)
    for cut in (
        lambda m: (m[:4], m[4:]),
        lambda m: (m[:4], m[2:6]),
        lambda m: (m[3:7], m[2:6]),
        lambda m: (m[::2], m[1::2]),
        lambda m: (m[:4], m[4:]),
    ):
        for _ in range(3):
            memory = torch.randn(8)
            a, b = cut(memory)
            y, tail = f(a, b)
            yield y, memory, tail.data_ptr() - memory.data_ptr(), memory._version


@scenario()
def test_version_counters(jit):
    def f(x, y, z):
        x.add_(1).mul_(2)
        y[0].zero_()
        z.data.sub_(1)
        torch._foreach_mul_([x, y], 2)

    f = jit(f)
    for _ in range(3):
        tensors = [torch.randn(2, 3) for _ in range(3)]
        yield f(*tensors), tensors, [tensor._version for tensor in tensors]


@scenario()
def test_temporaries_change_shape_in_place(jit):
    def f(x):
        y, out = x * 2, torch.empty(0)
        y.t_().unsqueeze_(0)
        torch.add(y, 1, out=out)
        return y, out.sum(1)

    f = jit(f)
    for _ in range(3):
        yield f(torch.randn(2, 3))


@scenario(misses=1)
def test_lists_are_read_around_their_writes(jit):
    history, counts, stack = [*torch.zeros(2, 3)], [0, 5], [torch.randn(3) for _ in range(9)]

    def f(x):
        history.append(history[-1] + x)
        counts[0] += 1
        return (
            history[-1] + history[-2] + history[0],
            len(history),
            counts[-2] * counts[1],
            stack.pop(),
        )

    f = jit(f)
    for _ in range(5):
        yield f(torch.randn(3)), history, counts, stack


@scenario(misses=1)
def test_tensors_that_require_gradients_are_printed(jit):
    weight = nn.Parameter(torch.ones(2))

    def f(x):
        loss = (x * weight).sum()
        print(weight, loss, x * weight, "%.1f %d" % (loss.detach(), x[0]))  # noqa: UP031
        return loss

    f = jit(f)
    for _ in range(3):
        with contextlib.redirect_stdout(io.StringIO()) as text:
            f(torch.randint(9, (2,)).float()).backward()
        yield text.getvalue(), weight.grad


@scenario()
def test_an_input_changes_shape_in_place(jit):
    f = jit(lambda x, y: x.t_().unsqueeze_(0).add_(1).sum(1) + y.shape[0])
    for same in (False, False, False, True, True):
        x = torch.randn(2, 3)
        yield f(x, x if same else torch.randn(2, 3)), x, x.stride(), x._version


@scenario(falls_back="their order decides the result")
def test_a_write_that_overlaps_what_it_reads_runs_in_eagers_order(jit):
    f = jit(lambda x: x[:, 1:].add_(x[:, :-1]) * 1)
    for _ in range(3):
        yield f(torch.randn(3, 4))


@scenario(falls_back="changes the shape or the memory of out", misses=2)
def test_an_empty_out_is_resized(jit):
    f = jit(lambda x, out: torch.mul(x, 2, out=out).sum())
    for step in range(4):
        memory = torch.zeros(9 * (step == 3))
        out = memory[:0]
        yield f(torch.randn(2, 3).t(), out), out, out.stride(), out._version, memory


@scenario(falls_back="spent", misses=3)
def test_an_iterator_over_a_list_advances(jit):
    def f(x):
        return x * next(batches, 2) + next(batches, 3)

    f, batches = jit(f), iter(list(torch.randn(7, 3)))
    for _ in range(5):
        yield f(torch.randn(3)), batches.__length_hint__()
