// CUDA's random generator, whose state is a seed and a Philox offset.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "state.h"

namespace simulated {

class PhiloxGenerator : public c10::GeneratorImpl {
 public:
  PhiloxGenerator() : GeneratorImpl(kGpu, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  // The seed and offset for one kernel. The offset advances by a multiple of four.
  std::pair<uint64_t, uint64_t> draw(uint64_t increment) {
    Lock lock(mutex);
    std::pair state(seed_, offset_);
    (is_rehearsing ? offset_in_capture_ : offset_) += (increment + 3) / 4 * 4;
    return state;
  }

  // A generator for a CPU kernel that stands in for a CUDA one.
  at::Generator draw_for_host() {
    auto [seed, offset] = draw(4);
    uint64_t mixed = (seed * 0x9E3779B97F4A7C15 + offset + 1) * 0xBF58476D1CE4E5B9;
    return at::detail::createCPUGenerator(mixed >> 32);
  }

  void set_current_seed(uint64_t seed) override {
    if (is_capturing() && seed == seed_) return;
    refuse_in_capture("set_current_seed");
    seed_ = seed;
    offset_ = 0;
  }

  uint64_t current_seed() const override { return seed_; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return seed_;
  }

  void set_offset(uint64_t offset) override {
    refuse_in_capture("set_offset");
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    offset_ = offset;
  }

  uint64_t get_offset() const override {
    refuse_in_capture("get_offset");
    return offset_;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    uint64_t words[] = {seed_, is_capturing() ? offset_in_capture_ : offset_};
    auto state = at::detail::empty_cpu({sizeof words}, c10::kByte);
    std::memcpy(state.mutable_data_ptr(), words, sizeof words);
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    uint64_t words[2];
    TORCH_CHECK(state.numel() == sizeof words, "RNG state is wrong size");
    std::memcpy(words, state.data(), sizeof words);
    set_current_seed(words[0]);
    if (!is_capturing()) return set_offset(words[1]);
    uint64_t shift = words[1] - std::exchange(offset_in_capture_, words[1]);
    record([self = c10::intrusive_ptr<PhiloxGenerator>::reclaim_copy(this), shift] { self->offset_ += shift; });
  }

 private:
  uint64_t seed_ = c10::default_rng_seed_val;
  uint64_t offset_ = 0;
  uint64_t offset_in_capture_ = 0;  // Only its changes matter.

  static void refuse_in_capture(const char* method) {
    TORCH_CHECK(!is_capturing(), "Cannot call CUDAGeneratorImpl::", method, " during CUDA graph capture.");
  }

  GeneratorImpl* clone_impl() const override {
    refuse_in_capture("clone_impl");
    auto* copy = new PhiloxGenerator;
    copy->seed_ = seed_;
    copy->offset_ = offset_;
    return copy;
  }
};

inline auto& default_generator = *new at::Generator;

inline PhiloxGenerator& philox(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  return *generator.get<PhiloxGenerator>();
}

}  // namespace simulated
