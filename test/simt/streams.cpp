// A stream whose work can be held back, or captured as a graph, and run later.
//
// Host functions and the destructors of user objects run on one lasting thread, as the driver's
// do, and a call of this file from there is an error. A copy's host side must be pinned, or it
// would make the caller wait. Pinning in a capture needs the relaxed mode.
#include <cuda_runtime_api.h>

#include <memory>
#include <semaphore>
#include <thread>

#include "cuda/hooks.h"
#include "cuda/host/driver.h"

namespace simt {

struct UserObject {
  void* pointer;
  cudaHostFn_t destroy;
};

struct Graph {
  std::vector<std::function<void()>> work;
  std::vector<std::unique_ptr<UserObject>> objects;
};

namespace {

std::map<int, Graph> graphs;
int captured = 0;  // the id of the graph that is being captured
std::map<const char*, size_t> pinned;
int driver_version = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local bool is_drivers_thread = false;

void on_drivers_thread(cudaHostFn_t function, void* argument) {
  struct Mailbox {
    std::binary_semaphore posted{0}, done{0};
    UserObject call;
  };
  static Mailbox& box = *[] {
    auto* box = new Mailbox;
    std::thread([box] {
      for (is_drivers_thread = true;; box->done.release()) {
        box->posted.acquire();
        box->call.destroy(box->call.pointer);
      }
    }).detach();
    return box;
  }();
  box.call = {argument, function};
  box.posted.release();
  box.done.acquire();
}

bool is_pinned(const void* memory, size_t bytes) {
  const auto* start = static_cast<const char*>(memory);
  return std::ranges::any_of(pinned, [&](const auto& block) {
    return block.first <= start && start + bytes <= block.first + block.second;
  });
}

cudaError_t allowed_if(bool condition) {
  if (is_drivers_thread) std::abort();
  return condition ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t enqueue(const char* kind, std::function<void()> work) {
  note_launch(kind);
  held_work ? held_work->push_back(std::move(work)) : work();
  return allowed_if(true);
}

}  // namespace

// Until simt_end_graph, work goes to graph `id`. Unless `is_capture`, callers cannot tell: it is
// a stream that lags behind them.
TQ_EXPORT const char* simt_begin_graph(int id, int is_capture) {
  held_work = &graphs[id].work;
  captured = is_capture ? id : 0;
  return "";
}

TQ_EXPORT const char* simt_end_graph() {
  held_work = nullptr;
  captured = 0;
  return "";
}

TQ_EXPORT const char* simt_run_graph(int id) {
  return tq::cuda::answer([&](std::ostream&) {
    for (const auto& work : graphs.at(id).work) work();
  });
}

TQ_EXPORT const char* simt_destroy_graph(int id) {
  for (const auto& object : graphs[id].objects) on_drivers_thread(object->destroy, object->pointer);
  graphs.erase(id);
  return "";
}

TQ_EXPORT const char* simt_pinned_sizes() {
  return tq::cuda::answer([](std::ostream& out) {
    for (const auto& block : pinned) out << block.second << '\n';
  });
}

// Calls `function` where a host function would run.
TQ_EXPORT const char* simt_on_drivers_thread(cudaHostFn_t function, void* argument) {
  on_drivers_thread(function, argument);
  return "";
}

// What device.cu makes of this status, with this driver.
TQ_EXPORT const char* simt_check_driver(int status, int version) {
  driver_version = version;
  return tq::cuda::answer(
      [&](std::ostream&) { tq::cuda::check_driver(cudaError_t(status), "selecting the device"); });
}

}  // namespace simt

cudaError_t cudaDriverGetVersion(int* version) {
  *version = simt::driver_version;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  *memory = std::memset(std::aligned_alloc(256, bytes), simt::kPoison, bytes);
  simt::pinned[static_cast<char*>(*memory)] = bytes;
  return simt::allowed_if(!simt::captured || simt::capture_mode == cudaStreamCaptureModeRelaxed);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if (!simt::is_pinned(kind == cudaMemcpyDeviceToHost ? to : from, bytes))
    return cudaErrorInvalidValue;
  return simt::enqueue("copy", [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* argument) {
  return simt::enqueue("host", [=] { simt::on_drivers_thread(function, argument); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, simt::capture_mode);
  return simt::allowed_if(true);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph) {
  *status = simt::captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (simt::captured) *id = simt::captured, *graph = &simt::graphs[simt::captured];
  return simt::allowed_if(true);
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy,
                                 unsigned references, unsigned flags) {
  *object = new simt::UserObject{pointer, destroy};
  return simt::allowed_if(references == 1 && flags == cudaUserObjectNoDestructorSync);
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned references, unsigned flags) {
  graph->objects.emplace_back(object);
  return simt::allowed_if(references == 1 && flags == cudaGraphUserObjectMove);
}
