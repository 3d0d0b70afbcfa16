// The CUDA kernel of every operator: it runs the CPU kernel, or a model, on the same memory.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "generator.h"
#include "host_views.h"

namespace simulated {

// Models of CUDA kernels are registered under a key that no tensor has.
constexpr auto kModelKey = c10::DispatchKey::PrivateUse3;

// How an operator behaves on CUDA. operators.py says which has which.
struct Traits {
  bool launches, synchronizes, asserts, mixes_devices, bumps_versions;
  std::set<size_t> host_results;  // outside a capture
};

// Keeps autograd, autocast and Python's modes away from the simulation's own work.
class BelowEverything {
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
  at::impl::TorchFunctionDisabledState before_ = at::impl::PythonTorchFunctionTLS::get_disabled_state();

 public:
  BelowEverything() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~BelowEverything() { at::impl::PythonTorchFunctionTLS::set_disabled_state(before_); }
};

class Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(Traits traits) : traits_(std::move(traits)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Values* stack) {
    if (is_view(op.schema()))  // The CPU's kernel reads no data, and keeps the device.
      return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    BelowEverything guard;
    Values arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    if (traits_.launches) {
      bind_context();
      check_devices(op, arguments);
      if (makes_host_wait(op, arguments)) synchronize(name(op));
    }
    bool is_recorded = traits_.launches && is_capturing();
    if (traits_.launches && !is_recorded && op.schema().name() != "aten::_local_scalar_dense")
      count("operator " + name(op));

    HostViews views;
    Values results;
    if (is_recorded) {
      results = rehearse(op, arguments, views);
    } else {
      try {
        results = run(op, views.of(arguments));
      } catch (const c10::Error& error) {
        if (!traits_.asserts) throw;
        results = rehearse(op, arguments, views);  // This raises unless the data was at fault.
        report_assertion(name(op) + ": " + error.what_without_backtrace());
      }
    }
    views.update_device(traits_.launches);
    for (size_t k = 0; k < results.size(); k++)
      if (is_recorded || !traits_.host_results.count(k))
        results[k] = map_tensors(results[k], [&](auto& t) { return views.on_device(t, traits_.launches); });
    if (is_recorded) record(step(op, arguments, results));
    if (traits_.bumps_versions)
      for (auto& tensor : tensors_in(arguments[0]))
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  Traits traits_;

  static std::string name(const c10::OperatorHandle& op) { return op.schema().name().substr(6); }

  static bool is_view(const c10::FunctionSchema& schema) {
    auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return alias && !alias->isWrite();
  }

  static bool is_pageable(const at::Tensor& tensor) {
    return tensor.is_cpu() && !PinnedMemory::holds(tensor.storage().data());
  }

  void check_devices(const c10::OperatorHandle& op, const Values& arguments) const {
    if (traits_.mixes_devices) return;
    for (size_t k = 0; k < arguments.size(); k++) {
      auto& parameter = op.schema().arguments()[k];
      if (arguments[k].isOptionalTensorList() || parameter.name() == "scalars") continue;
      if (parameter.name() == "philox_seed" && name(op).find("efficient") != std::string::npos)
        TORCH_CHECK(!arguments[k + 2].toDouble() || arguments[k].toTensor().is_cuda() == is_capturing(),
                    "With dropout, the seed must be on the device in a capture, and else on the host.");
      bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
      for (auto& tensor : tensors_in(arguments[k]))
        TORCH_CHECK(tensor.is_cuda() || (tensor.is_cpu() && !tensor.dim() && !is_written),
                    "Expected all tensors to be on the same device, but found at least two devices, ",
                    "cuda:0 and ", tensor.device(), "! (argument ", parameter.name(), " of ", name(op), ")");
    }
  }

  bool makes_host_wait(const c10::OperatorHandle& op, const Values& arguments) const {
    if (name(op) == "copy_") {
      auto &to = arguments[0].toTensor(), &from = arguments[1].toTensor();
      if (to.is_cuda() == from.is_cuda() || !to.numel()) return false;
      return !arguments[2].toBool() || is_pageable(to) || (is_pageable(from) && is_capturing());
    }
    if (name(op) == "repeat_interleave") return arguments[1].isNone();
    if (arguments.size() > 1 && arguments[1].isOptionalTensorList()) {
      auto indices = tensors_in(arguments[1]);
      bool fills = arguments.size() > 2 && arguments[2].isTensor() && arguments[2].toTensor().is_cpu();
      for (auto& index : indices) {
        bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
        if (index.is_cpu() || (is_mask && !(fills && indices.size() == 1))) return true;
      }
    }
    return traits_.synchronizes;
  }

  static Values run(const c10::OperatorHandle& op, Values stack) {
    bool has_model = op.hasKernelForDispatchKey(kModelKey);
    for (size_t k = 0; k < stack.size(); k++)
      if (op.schema().arguments()[k].name() == "generator")
        stack[k] = philox(stack[k].isNone() ? default_generator : stack[k].toGenerator()).draw_for_host();
    op.redispatchBoxed(c10::DispatchKeySet(has_model ? kModelKey : c10::DispatchKey::CPU), &stack);
    return stack;
  }

  // Finds the layout of the results without touching the device. Zeros or ones suit any operator.
  static Values rehearse(const c10::OperatorHandle& op, const Values& arguments, HostViews& views) {
    is_rehearsing = true;
    auto reset = c10::make_scope_exit([] { is_rehearsing = false; });
    try {
      return run(op, (views = HostViews(0)).of(arguments));
    } catch (const c10::Error&) {
      return run(op, (views = HostViews(1)).of(arguments));
    }
  }

  // The call as a graph holds it: addresses of the device's tensors, and values of the host's.
  Step step(const c10::OperatorHandle& op, Values arguments, const Values& results) const {
    std::vector<std::pair<const char*, size_t>> ranges;
    for (auto& tensor : tensors_in(arguments))
      if (tensor.is_cuda() && tensor.numel())
        ranges.emplace_back(static_cast<const char*>(tensor.const_data_ptr()), tensor.itemsize());
    for (auto& value : arguments)
      value = map_tensors(value, [](auto& tensor) {
        bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
        return is_pageable(tensor) && !is_number ? tensor.clone() : tensor;
      });
    return [op, ranges, asserts = traits_.asserts, arguments = HostViews().of(arguments),
            targets = tensors_in(HostViews().of(results))] {
      BelowEverything guard;
      for (auto [start, size] : ranges)
        if (!memory.is_reachable(start, size))
          fail(700, "an illegal memory access was encountered: a graph's " + name(op) + " uses freed memory");
      std::vector<at::Tensor> made;
      try {
        made = tensors_in(run(op, arguments));
      } catch (const c10::Error& error) {
        if (!asserts) throw;
        return report_assertion(name(op) + ": " + error.what_without_backtrace());
      }
      for (size_t k = 0; k < made.size(); k++) {
        auto &to = targets.at(k).storage(), &from = made[k].storage();
        if (to.data() != from.data()) std::memcpy(to.mutable_data(), from.data(), to.nbytes());
      }
    };
  }
};

inline void add_kernel(const std::string& name, Traits traits) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(std::move(traits))));
}

}  // namespace simulated
