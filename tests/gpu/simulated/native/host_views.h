// Shows the device's tensors to CPU kernels, and brings what those make back to the device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include "memory.h"

namespace simulated {

using Values = std::vector<c10::IValue>;

// Maps the tensors of a value, which may be a list of them.
inline c10::IValue map_tensors(const c10::IValue& value,
                               const std::function<at::Tensor(const at::Tensor&)>& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t k = 0; k < list.size(); k++) list.set(k, map_tensors(list.get(k), function));
  return list;
}

inline std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for (auto& value : values) map_tensors(value, [&](auto& tensor) { return found.emplace_back(tensor); });
  return found;
}

inline void copy_layout(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

inline at::Tensor tensor_like(const at::Tensor& like, c10::Storage storage) {
  c10::DispatchKeySet keys(storage.device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_layout(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// The views of one call. They do not own the device's memory, just as a kernel's pointers do not.
class HostViews {
 public:
  // With a `filling`, the views are of scratch memory in which every element has that value.
  explicit HostViews(std::optional<int> filling = {}) : filling_(filling) {}

  Values of(Values values) {
    for (auto& value : values) {
      if (value.isDevice()) {
        check_device(value.toDevice());
        value = c10::Device(c10::kCPU);
      } else if (value.isStorage()) {
        TORCH_CHECK(value.toStorage().device().is_cuda(), "Attempted to set the storage of a tensor on ",
                    "device \"cuda:0\" to a storage on different device \"", value.toStorage().device(), "\".");
        value = view(value.toStorage());
      } else {
        value = map_tensors(value, [&](auto& tensor) { return view(tensor); });
      }
    }
    return values;
  }

  // Repeats on the device's tensors what the kernel did to their sizes and storages.
  void update_device(bool with_data) {
    for (auto& [device, host] : storages_) {
      if (host.nbytes() <= device.nbytes()) continue;
      auto grown = memory.allocate(host.nbytes());
      if (!filling_) std::memcpy(grown.get(), host.data(), with_data ? host.nbytes() : device.nbytes());
      device.set_data_ptr_noswap(std::move(grown));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors_) {
      if (device.is_same(host) || !device.is_cuda()) continue;
      auto storage = on_device(host.storage(), with_data);
      if (!storage.is_alias_of(device.storage()))
        device.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset())
        copy_layout(device, host);
    }
  }

  at::Tensor on_device(const at::Tensor& result, bool with_data) {
    for (auto& [device, host] : tensors_)
      if (host.is_same(result)) return device;
    return tensor_like(result, on_device(result.storage(), with_data));
  }

 private:
  std::optional<int> filling_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors_;
  std::map<const void*, size_t> positions_;  // of the device's tensors and storages, in those lists

  c10::Storage view(const c10::Storage& device) {
    auto [position, is_new] = positions_.emplace(device.unsafeGetStorageImpl(), storages_.size());
    if (!is_new) return storages_[position->second].second;
    auto* allocator = c10::GetCPUAllocator();
    auto data = filling_ ? allocator->allocate(device.nbytes())
                         : c10::DataPtr(const_cast<void*>(device.data()), c10::Device(c10::kCPU));
    if (filling_ && device.nbytes()) std::memset(data.get(), 0, device.nbytes());
    c10::Storage host({}, device.nbytes(), std::move(data), allocator, device.resizable());
    return storages_.emplace_back(device, host).second;
  }

  at::Tensor view(const at::Tensor& tensor) {
    auto [position, is_new] = positions_.emplace(tensor.unsafeGetTensorImpl(), tensors_.size());
    if (!is_new) return tensors_[position->second].second;
    bool is_as_it_is = !tensor.is_cuda() && !(filling_ && tensor.dim() && tensor.is_cpu());
    auto host = is_as_it_is ? tensor : tensor_like(tensor, view(tensor.storage()));
    if (!is_as_it_is && filling_.value_or(0)) host.fill_(*filling_);
    return tensors_.emplace_back(tensor, host).second;
  }

  c10::Storage on_device(const c10::Storage& result, bool with_data) {
    for (auto& [device, host] : storages_)
      if (host.is_alias_of(result)) return device;
    c10::Storage device({}, result.nbytes(), &memory, true);
    if (with_data && !filling_ && result.nbytes())
      std::memcpy(device.mutable_data(), result.data(), result.nbytes());
    return storages_.emplace_back(device, result).first;
  }
};

}  // namespace simulated
