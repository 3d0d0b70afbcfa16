import math

import pytest
import torch
import torch.nn.functional as F

from scenarios import outcome, scenario

USES = {
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "bound": lambda x, n: x.clamp(max=n),
    "fill": lambda x, n: x.masked_fill(x > 0, n),
    "value": lambda x, n: x.addcdiv_(x, x.exp(), value=n),
    "slope": lambda x, n: F.leaky_relu(x, n),
    "factor": lambda x, n: x * n,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("use", USES)
def test_a_number_beyond_the_dtype_raises_where_eager_raises(use, dtype):
    def run(jit):
        fn = jit(lambda x, total, n: USES[use](x, total.add_(1).item() * n.item()))
        for number in (0.5, 0.25, 1e300, 2.0, math.inf, torch.finfo(dtype).min):
            x, total = torch.randn(5).to(dtype), torch.zeros(())
            yield outcome(fn, x, total, torch.tensor(number, dtype=torch.float64)), x, total

    expected = {} if use == "factor" else {"falls_back": "torch raises an error", "hits": 4}
    scenario(**expected)(run)()
