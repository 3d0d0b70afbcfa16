"""The tests of the capture, autodiff and the runtime, with the GPU as the default device."""

import importlib

import pytest
import torch

from gpu import backends

pytestmark = backends.needs("triton-simulated")

MODULES = [
    *(f"capture.test_{name}" for name in ("library", "numbers", "reads", "values", "writes")),
    *(f"autodiff.test_{name}" for name in ("functions", "gradients", "steps")),
    *("passes.test_functionalize", "passes.test_simplify", "runtime.test_falling_back"),
]
LEFT_OUT = {
    "eager needs a CPU tensor or generator there": """
        draws_of_python_and_numpy numpy_arrays_that_become_tensors thread_state
        thread_state_changed_inside shapes_that_the_data_decides lengths_that_torch_reads_directly
        seeds_set_inside a_library_operator_with_its_own_gradient
        a_library_operator_is_called_by_its_own_name
    """,
    "on a GPU a bad index is an assertion, and no exception": """
        effects_stop_where_the_error_is early_write_is_undone_when_the_call_fails
        unused_work_still_raises a_step_that_raises_changes_no_weight
    """,
    "they assert what only the CPU does": """
        flags_of_cudnn_do_not_stop_a_call_on_the_cpu foreach_is_split_only_to_be_fused
        the_update_is_fused_and_in_place sums_over_many_16_bit_rows_are_no_worse_than_eagers
        ctc_loss_depends_on_its_lengths_and_not_on_its_targets
    """,
    "on a GPU each dropout rate has a trace of its own": """
        a_rate_changes_without_a_trace_for_each_value a_large_mask_is_drawn_with_a_run_time_rate
        an_attribute_becomes_a_run_time_value_once_it_has_changed
    """,
    "the default device adds a frame": "traceback_has_the_users_lines_and_few_of_ours",
    "the simulated GPU has no sparse tensors": "sparse_tensor",
}


@pytest.fixture
def executor():
    return "triton"


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with torch.device("cuda"):
        yield


def _adopt_tests():
    left_out = {f"test_{name}" for names in LEFT_OUT.values() for name in names.split()}
    found = set()
    for module in map(importlib.import_module, MODULES):
        for name, thing in vars(module).items():
            found.add(name)
            if name.startswith("test_") and name not in left_out:
                globals()[f"{name}_in_{module.__name__.replace('.test', '')}"] = thing
    assert left_out <= found


if "triton-simulated" in backends.NAMES:
    _adopt_tests()
