"""Random programs of views, writes, broadcasts, reductions and casts, checked against eager.

A program is Python source, so the one that Hypothesis prints can be pasted and run. Each line is
tried on real tensors while it is drawn, and left out if eager refuses it.

There are two families, so that rounding cannot flip a comparison: exact programs do arithmetic on
small multiples of a quarter in every dtype, and smooth ones use only continuous functions.
"""

import dataclasses
import linecache
import warnings

import torch
from hypothesis import strategies as st

import thunder_magic as thunder

EXACT_DTYPES = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "int8", "bool"]
SMOOTH_DTYPES = ["float32", "float64"]
SIZES = [1, 2, 3, 4, 4, 6, 9, 17, 40]

# {x} is a tensor, {y} and {z} broadcast to it, {o} is one of those or a number, {n} a number.
# {d} and {e} are axes of {x}, {i} <= {j} positions and {index} a tensor of positions along {d}.
VIEWS = [
    "{x}.transpose({d}, {e})",
    "{x}.movedim({d}, 0)",
    "{x}.select({d}, {i})",
    "{x}.narrow({d}, {i}, {j} - {i} + 1)",
    "{x}[..., ::2]",
    "{x}[1:]",
    "{x}.unsqueeze({d})",
    "{x}.squeeze()",
    "{x}.reshape(-1)",
    "{x}.flatten({d})",
    "{x}.unflatten({d}, (2, -1))",
    "{x}.chunk(2, {d})[-1]",
    "{x}.unbind({d})[{i}]",
    "{x}.diagonal(0, {d}, {e})",
    "{x}.unfold({d}, 2, 1)",
    "{x}.expand(2, *{x}.shape)",
    "{x}.contiguous()",
    "{x}.detach()",
    "{x}.to(torch.{dtype})",
]
VALUES = [
    "{x} + {o}",
    "{o} - {x}",
    "{x} * {o}",
    "-{x}",
    "{x}.abs()",
    "{x}.relu()",
    "torch.maximum({x}, {y})",
    "{x}.clamp(-1, 2)",
    "{x}.clone()",
    "torch.zeros_like({x})",
    "torch.rand({x}.shape).mul(8).floor()",
    "torch.arange({x}.shape[-1]) + {x}",
    "{x}.sum({d})",
    "{x}.sum(({d}, {e}), keepdim=True)",
    "{x}.sum()",
    "{x}.amax({d}, keepdim=True)",
    "{x}.amin({d})",
    "{x}.cumsum({d})",
    "torch.cat([{x}, {y}.expand_as({x})], {d})",
    "torch.stack([{x}, {x} + 1], {d})",
    "{x}.flip({d})",
    "{x}.roll(1, {d})",
    "{x}.tril()",
    "{x}.index_select({d}, {index})",
    "{x}.movedim({d}, 0)[{index}]",
    "torch.nn.functional.pad({x}, (1, 2))",
    "{x} @ {y}.mT",
]
WRITES = [
    "{x}.add_({o})",
    "{x}.sub_({y}, alpha=2)",
    "{x}.mul_({o})",
    "{x}.neg_()",
    "{x}.relu_()",
    "{x}.clamp_(-1, 2)",
    "{x}.addcmul_({y}, {z})",
    "{x}.copy_({y})",
    "{x}.fill_({n})",
    "{x}.zero_()",
    "{x}.tril_()",
    "{x}.cumsum_({d})",
    "{x}.random_(0, 2)",
    "{x}.movedim({d}, 0)[{i}] = {o}",
    "{x}.movedim({d}, 0)[{i}] += {n}",
    "{x}[..., 1:] = {x}[..., :-1].clone()",
    "{x}.movedim({d}, 0)[{index}] = {n}",
    "{x}.index_fill_({d}, {index}, {n})",
    "{x}.index_add_({d}, {index}, {x}.index_select({d}, {index}))",
    "{x}.index_copy_({d}, {index}, -{x}.index_select({d}, {index}))",
    "torch.add({y}.expand_as({x}), {z}, out={x})",
    "torch._foreach_mul_([{x}, {y}], 2)",
    "torch._foreach_add_([{x}], [{y}])",
]
EXACT_VALUES = [
    "{x} > {o}",
    "{x} == {y}",
    "torch.where({x} > 0, {y}, {z})",
    "{x}.masked_fill({y} < 0, {n})",
    "{x}.floor()",
    "{x} // 2",
    "{x} % 3",
    "{x} & {y}",
    "{x}.any({d})",
    "{x}.argmax({d})",
    "{x}.max({d}).values",
]
EXACT_WRITES = ["{x}.masked_fill_({y} > 0, {n})", "{x}[{x} < 0] = {n}", "{x}.ge_({o})"]
SMOOTH_VALUES = [
    "{x}.sin()",
    "{x}.tanh()",
    "{x}.sigmoid()",
    "({x} * 0.1).exp()",
    "({x}.abs() + 1).log()",
    "{x} / ({y} * {y} + 1)",
    "{x}.mean({d})",
    "{x}.var({d}, correction=0, keepdim=True)",
    "{x}.softmax({d})",
    "{x}.log_softmax({d})",
    "torch.nn.functional.gelu({x})",
    "torch.nn.functional.dropout({x}, 0.25)",
]
SMOOTH_WRITES = ["{x}.tanh_()", "{x}.div_(3)", "{x}.lerp_({y}, 0.25)", "{x}.normal_()"]


@dataclasses.dataclass(repr=False)
class Program:
    """`inputs` makes the arguments, which `body` then works on."""

    inputs: dict[str, str]
    body: list[str]
    results: list[str]

    def __repr__(self):
        names = ", ".join(self.inputs)
        lines = ["def make_inputs():", *(f"    {k} = {v}" for k, v in self.inputs.items())]
        lines += [f"    return [{names}]", f"def program({names}):"]
        lines += [f"    {line}" for line in self.body]
        return "\n".join(["", *lines, f"    return [{', '.join(self.results)}]", ""])

    def load(self):
        source, scope = repr(self), {"torch": torch, "data": data}
        file = f"<program {hash(source)}>"
        linecache.cache[file] = (len(source), None, source.splitlines(True), file)
        exec(compile(source, file, "exec"), scope)
        return scope["program"], scope["make_inputs"]


def data(shape, dtype):
    steps = torch.randint(-8, 9, shape)
    return (steps / 4 if dtype.is_floating_point else steps // 2).to(dtype)


@st.composite
def programs(draw, max_lines=10, writes=True):
    def pick(options):
        return options[draw(st.integers(0, len(options) - 1))]

    torch.manual_seed(0)
    exact = draw(st.booleans())
    dtypes = EXACT_DTYPES if exact else SMOOTH_DTYPES
    values = VALUES + (EXACT_VALUES if exact else SMOOTH_VALUES)
    kinds = [values, values, VIEWS]
    if writes:
        kinds += [WRITES + (EXACT_WRITES if exact else SMOOTH_WRITES)] * 2 + [VIEWS]
    shape = [pick(SIZES) for _ in range(pick([2, 2, 3, 1]))]
    program, scope = Program({}, [], []), {"torch": torch, "data": data}
    for name in "abc"[: pick([1, 2, 3])]:
        dtype = f"torch.{pick([dtypes[0], *dtypes])}"
        layouts = [
            f"data({shape}, {dtype})",
            f"data({shape[::-1]}, {dtype}).permute({list(range(len(shape)))[::-1]})",
            f"data({[*shape[:-1], 2 * shape[-1] + 1]}, {dtype})[..., 1::2]",
            f"data({shape[-1:]}, {dtype})",
            f"data({[*shape[:-1], 1]}, {dtype}).expand({shape})",
            f"data([], {dtype})",
        ]
        shared = ["a", "a[...]", "a[0]"] if name != "a" and scope["a"].ndim else []
        program.inputs[name] = pick(layouts + shared)
        exec(f"{name} = {program.inputs[name]}", scope)
    names = list(program.inputs)
    for number in range(draw(st.integers(1, max_lines))):
        kind = pick(kinds)
        line = pick(kind).format(**_operands(pick, scope, names, dtypes))
        name = f"v{number}" if kind is VIEWS or kind is values else None
        line = f"{name} = {line}" if name else line
        if _is_sound(line, scope, names):
            program.body.append(line)
            names += [name] if name else []
    program.results = [names[-1], *(pick(names) for _ in range(pick([0, 1, 2])))]
    return program


def _operands(pick, scope, names, dtypes):
    x = pick(names[::-1])
    shape = scope[x].shape or (1,)
    fitting = [name for name in names[::-1] if _broadcasts(scope[name].shape, scope[x].shape)]
    d, e = (pick(range(len(shape))) for _ in range(2))
    i, j = sorted(pick(range(max(shape[d], 1))) for _ in range(2))
    y, z, n = pick(fitting), pick(fitting), pick([2, -1, 0.5, 0])
    index = f"torch.tensor({sorted({i, j}, reverse=True)})"
    axes = {"d": d, "e": e, "i": i, "j": j, "index": index}
    return {"x": x, "y": y, "z": z, "n": n, "o": pick([y, n]), "dtype": pick(dtypes), **axes}


def _broadcasts(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(n in (1, m) for n, m in pairs)


def _is_sound(line, scope, names):
    """Run the line. Whether eager defines its result, and the numbers stay small."""
    if _races(line, scope, names):
        return False
    before = set(scope)
    try:
        with warnings.catch_warnings(action="error"):
            exec(line, scope)
    except (RuntimeError, IndexError, TypeError, ValueError, Warning):
        return False
    made = [scope[name] for name in scope.keys() - before]
    return all(t.numel() <= 70_000 and t.ndim <= 5 and (t.double().abs() < 100).all() for t in made)


def _races(line, scope, names):
    """Whether a write meets its own memory in another place, which leaves the result undefined."""
    if line.startswith("v") and line.split()[1:2] == ["="]:
        return False
    words = "".join(c if c.isalnum() else " " for c in line).split()
    used = [scope[name] for name in dict.fromkeys(words) if name in names]
    written = scope[words[-1]] if "out=" in line else used[0]
    if ("] = " in line or "foreach" in line) and len(used) == 1 and words[-1] in names:
        return True
    for tensor in used if "foreach" in line else [written]:
        count = tensor.untyped_storage().nbytes() // tensor.itemsize
        addresses = torch.arange(count).as_strided(tensor.shape, tensor.stride())
        if addresses.unique().numel() < tensor.numel():
            return True
    return any(t is not written and _memory(t) == _memory(written) for t in used)


def _memory(tensor):
    return tensor.untyped_storage().data_ptr()


def _observe(fn, make_inputs, seed, device):
    torch.manual_seed(seed)
    with torch.device(device):
        inputs = make_inputs()
    if device == "cpu":
        results = fn(*inputs)
    else:
        with torch.device(device):
            results = fn(*inputs)
    tensors = [*inputs, *results]
    facts = {
        "strides": [
            [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1] for t in tensors
        ],
        "offsets": [t.storage_offset() for t in tensors if t.numel()],
        "identity": [[t is u for u in tensors] for t in tensors],
        "aliasing": [[_memory(t) == _memory(u) for u in tensors] for t in tensors if t.numel()],
        "versions": [t._version for t in inputs],
        "next random number": torch.rand((), device=device).item(),
    }
    facts["strides"] = [row for row, t in zip(facts["strides"], tensors, strict=True) if t.numel()]
    memory = [t.new_empty(0).set_(t.untyped_storage()) for t in inputs]  # the gaps too
    return [*results, *memory], facts


def check(program, executors, device="cpu"):
    """Compare with eager on fresh inputs. Gives the jitted function."""
    fn, make_inputs = program.load()
    jitted = thunder.jit(fn, executors=executors)
    for seed in range(3):
        want, expected = _observe(fn, make_inputs, seed, device)
        got, found = _observe(jitted, make_inputs, seed, device)
        for ours, theirs in zip(got, want, strict=True):
            loose = {"rtol": 1e-4, "atol": 1e-4} if theirs.dtype.itemsize > 2 else {}
            tolerance = loose if theirs.is_floating_point() else {}
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        for key, fact in expected.items():
            assert found[key] == fact, f"{key}: {found[key]}, eager has {fact}"
    # Inputs that overlap themselves cannot be copied faithfully, so writing them runs eagerly.
    if not any("expand" in text for text in program.inputs.values()):
        assert thunder.cache_hits(jitted) == 2, thunder.explain(jitted)
    return jitted
