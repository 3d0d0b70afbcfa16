"""Views, copies, creation and indexing."""

import pytest
import torch
import torch.nn.functional as F

from thunder_compiler.decompositions import Decomposer
from thunder_compiler.errors import CheckFailed
from thunder_compiler.ir import Op, TensorType, Value

aten = torch.ops.aten

MOVES = {
    "views": lambda x: x.permute(2, 0, 1)[1:, -1, ::2].unsqueeze(0).expand(3, -1, -1),
    "split": lambda x: torch.cat(x.split([1, 4, 1], -1)[::-1], -1),
    "stack": lambda x: torch.stack(x.unbind(1), -1),
    "pad": lambda x: F.pad(x, (2, -1, 0, 3), value=0.5),
    "roll": lambda x: x.roll((1, -8), (0, 2)).roll(5),
    "flip": lambda x: x.flip(0, -1),
    "repeat": lambda x: x.repeat(2, 1, 2, 3),
    "triangles": lambda x: x.tril(1) + x.triu(-2),
    "shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2),
    "cross": lambda x: torch.linalg.cross(x[..., :3], x[..., 3:]),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1].contiguous()),
}


@pytest.mark.parametrize("name", MOVES)
def test_move_and_its_derivative(matches, name):
    matches(MOVES[name], torch.randn(4, 5, 6), backward=True, scaled=True)


def test_moves_of_a_strided_tensor(matches):
    def f(x):
        pads = F.pad(x, (2, 1, 1, 0), "reflect"), F.pad(x, (2, 1, 0, 3), "replicate")
        scatters = x.slice_scatter(x[:, :2], 1, 1, 5, 3), x.select_scatter(x[0], 0, -1)
        return pads, scatters, x.diagonal(1, 0, 2), x.diagonal(-2), x.unfold(2, 3, 2)

    matches(f, torch.randn(6, 5, 4).permute(2, 1, 0), exact=True)


def test_cat_promotes_and_skips_empty_pieces(matches):
    matches(
        lambda *xs: torch.cat(xs, -1), torch.empty(0), torch.randn(2, 3), torch.ones(2, 1).int()
    )


def test_creation(matches):
    def f():
        ranges = torch.arange(5), torch.arange(9, -3, -2), torch.arange(0.5, 3, 0.3)
        return ranges, torch.eye(3, 4), torch.full((2, 3), 7, dtype=torch.uint8), torch.zeros(())

    matches(f)


def test_indexing(matches):
    def f(x, i, j):
        plain = x[i], x[:, i, j], x[i, :, j], x[i[:, None], j], x.take(j), x.index_select(-1, i)
        rows = i.view(3, 1, 1).expand(3, 5, 1)
        written = x[:3].scatter(2, rows, 1.0), x[:3].scatter_add(2, rows, x[:3, :, :1])
        masked = x.index_put((x[:, :, 0] > 0,), x[0, 0, 0])
        return plain, written, masked, x.gather(2, rows), F.embedding(rows, x[0])

    matches(f, torch.randn(4, 5, 6), torch.tensor([3, 0, 3]), torch.tensor([-1, 2, -5]), exact=True)


@pytest.mark.parametrize("bad", [-1, 5])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: (aten.embedding.default, x, i),
        lambda x, i: (aten.index_select.default, x, 1, i),
        lambda x, i: (aten.gather.default, x, 0, i.expand(5, 5)),
        lambda x, i: (aten.nll_loss_forward.default, x, i, None, 1, -100),
    ],
)
def test_index_out_of_range_is_left_to_eager(compiled, call, bad):
    x, index = torch.randn(5, 5), torch.arange(5)
    operator, *args = call(x, index)
    run = compiled(operator, *args)
    index[2] = bad
    with pytest.raises((IndexError, RuntimeError)):
        operator(*args)
    with pytest.raises(CheckFailed):
        run(*filter(torch.is_tensor, args))


def test_shared_expansions_tell_equal_numbers_apart():
    def fill(decomposer, number):
        result = Value("y", TensorType.dense([2], torch.float32, torch.device("cpu")))
        (part,) = decomposer.parts(Op(aten.full.default, ([2], number), {}, result))
        assert part.result is result
        return repr(part.args[1])

    decomposer = Decomposer()
    assert [fill(decomposer, n) for n in (0.0, -0.0, 0.0)] == ["0.0", "-0.0", "0.0"]


@pytest.mark.parametrize(
    ("operator", "sizes"), [(aten.split.Tensor, 3), (aten.split_with_sizes.default, [1, 5, 2])]
)
def test_one_piece_of_a_split(operator, sizes):
    x = Value("x", TensorType.of(torch.empty(8)))
    last = Value("last", TensorType.of(torch.empty(2)))
    (part,) = Decomposer().parts(Op(operator, (x, sizes), {}, [None, None, last]))
    assert (part.args, part.result) == ((x, 0, 6, 8, 1), last)
