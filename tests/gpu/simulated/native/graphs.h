// CUDA graphs: a capture collects steps in place of running them, and a replay runs them.
#pragma once

#include <c10/util/ScopeExit.h>

#include "memory.h"

namespace simulated {

class Graph {
 public:
  ~Graph() { reset(); }

  void begin(PoolId pool, bool is_global) {
    Lock lock(mutex);
    TORCH_CHECK(!is_captured_, "This CUDAGraph instance already owns a captured graph. ",
                "To capture a new graph, create a new instance.");
    TORCH_CHECK(current_stream != 0, "CUDA graphs must be captured on a non-default stream.");
    if (capture) fail(401, "the operation cannot be performed in the present state (a capture is under way)");
    memory.use_pool(*(pool_ = pool), 1);
    stream_ = current_stream;
    capture = own_ = new Capture{{stream_}, std::this_thread::get_id(), is_global, pool};
  }

  void end() {
    Lock lock(mutex);
    TORCH_CHECK(own_ && current_stream == stream_, "Capture must end on the same stream it began on.");
    std::unique_ptr<Capture> ended(std::exchange(own_, capture = nullptr));
    if (ended->is_invalid) fail(901, "operation failed due to a previous error during capture");
    steps_ = std::move(ended->steps);
    is_captured_ = true;
  }

  void replay() {
    TORCH_CHECK(is_captured_, "Called CUDAGraph::replay without a preceding successful capture.");
    if (is_capturing()) invalidate_capture("replay");
    count("graph");
    is_replaying = true;
    auto reset = c10::make_scope_exit([] { is_replaying = false; });
    for (auto& step : steps_) step();
  }

  void reset() {
    if (own_) delete std::exchange(own_, capture = nullptr);
    if (pool_) memory.use_pool(*std::exchange(pool_, std::nullopt), -1);
    steps_.clear();
    is_captured_ = false;
  }

  PoolId pool() const {
    TORCH_CHECK(is_captured_, "Called CUDAGraph::pool() without a preceding successful capture.");
    return *pool_;
  }

 private:
  Capture* own_ = nullptr;
  int64_t stream_ = 0;
  std::optional<PoolId> pool_;
  std::vector<Step> steps_;
  bool is_captured_ = false;
};

}  // namespace simulated
