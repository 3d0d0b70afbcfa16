// The library's face to Python. All parts are headers, so that torch's are compiled only once.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "driver.h"
#include "graphs.h"
#include "operators.h"
#include "runtime.h"

namespace py = pybind11;
using namespace simulated;

// A C function of the given name and module, which calls `target`.
static py::object builtin(const std::string& module, const std::string& name, py::object target) {
  auto call = +[](PyObject* self, PyObject* args, PyObject* kwargs) {
    return PyObject_Call(PyDict_GetItemString(PyModule_GetDict(self), "target"), args, kwargs);
  };
  auto* method = new PyMethodDef{strdup(name.c_str()), PyCFunction(call), METH_VARARGS | METH_KEYWORDS};
  auto self = py::reinterpret_steal<py::object>(PyModule_New(module.c_str()));
  self.attr("target") = target;
  return py::reinterpret_steal<py::object>(PyCFunction_NewEx(method, self.ptr(), py::str(module).ptr()));
}

static void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const c10::AcceleratorError& error) {
    py::object type = py::module_::import("torch._C").attr("AcceleratorError");
    PyErr_SetString(type.ptr(), error.what_without_backtrace());
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

struct Properties {};

PYBIND11_MODULE(device, m) {
  py::register_local_exception_translator(&translate);
  c10::SetAllocator(c10::kCUDA, &memory);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(&choose_attention);

  m.def("builtin", &builtin);
  m.def("method", [](py::object f) { return py::reinterpret_steal<py::object>(PyInstanceMethod_New(f.ptr())); });
  m.def("add_kernel", [](std::string name, bool launches, bool synchronizes, bool asserts,
                         bool mixes_devices, bool bumps_versions, std::set<size_t> host_results) {
    add_kernel(name, {launches, synchronizes, asserts, mixes_devices, bumps_versions, host_results});
  });
  m.def("start", [](uintptr_t generator) {
    using Pointer = c10::intrusive_ptr<c10::GeneratorImpl>;
    default_generator = at::Generator(Pointer::reclaim_copy(reinterpret_cast<c10::GeneratorImpl*>(generator)));
    bind_context();
  });
  m.def("draw", [](uint64_t increment) { return philox(default_generator).draw(increment); });

  m.def("counts", [] { return Lock(mutex), std::map(counts); });
  m.def("report_assertion", &report_assertion);
  m.def("take_assertions", [] { return Lock(mutex), std::exchange(assertions, {}); });

  m.def("current_stream", [] { return current_stream; });
  m.def("set_stream", [](int64_t stream) { current_stream = stream; });
  m.def("is_capturing", [] { return is_capturing(); });
  m.def("synchronize", [] { synchronize("device"); });
  m.def("on_launch", [](py::object function) { launch_kernel = function; });
  m.def("submit", [](int64_t stream, py::object kernel) {
    if (is_capturing(stream)) return record([kernel] { kernel(); });
    count("kernel");
    kernel();
  });

  m.attr("CAPACITY") = kCapacity;
  m.def("set_memory_limit", [](size_t limit) { return std::exchange(memory.limit, limit); });
  m.def("is_reachable", [](uintptr_t start, size_t size) {
    auto* address = reinterpret_cast<const char*>(start);
    return memory.is_reachable(address, size) || PinnedMemory::holds(address);
  });
  m.def("use_pool", [](PoolId id, int change) { return memory.use_pool(id, change); });
  m.def("choose_pool", [](std::optional<PoolId> id) { DeviceMemory::chosen_pool = id; });

  py::class_<Graph>(m, "Graph")
      .def(py::init())
      .def("begin", &Graph::begin)
      .def("end", &Graph::end)
      .def("replay", &Graph::replay)
      .def("reset", &Graph::reset)
      .def("pool", &Graph::pool);

  // An A100 with few multiprocessors, so that small tensors take every path of a kernel.
  py::class_<Properties> properties(m, "_CudaDeviceProperties");
  properties.attr("__module__") = "torch._C";
  properties.def_property_readonly("name", [](Properties&) { return "Simulated GPU"; });
  properties.def_property_readonly("gcnArchName", [](Properties&) { return "Simulated GPU"; });
  for (auto [name, value] : std::map<const char*, int64_t>{
           {"major", 8}, {"minor", 0}, {"multi_processor_count", 4}, {"total_memory", kCapacity},
           {"warp_size", 32}, {"max_threads_per_multi_processor", 2048}, {"max_threads_per_block", 1024},
           {"regs_per_multiprocessor", 65536}, {"L2_cache_size", 40 << 20}, {"is_integrated", 0},
           {"clock_rate", 1410000}, {"memory_clock_rate", 1215000}, {"memory_bus_width", 5120},
           {"shared_memory_per_block", 48 << 10}, {"shared_memory_per_multiprocessor", 164 << 10}})
    properties.def_property_readonly(name, [value](Properties&) { return value; });
  m.attr("properties") = Properties();
}
