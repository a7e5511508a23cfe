// The state here is never destroyed, since the driver's threads may still call at exit.
#include <cuda_runtime_api.h>

#include <bit>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "cuda/host/lifetime.h"
#include "cuda/launch.cuh"

namespace tq::cuda {
namespace {

struct Capture {
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;  // null outside a capture
};

Capture capture_of(const Queue& queue) {
  Capture capture;
  cudaStreamCaptureStatus status;
  check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(queue.stream), &status, &capture.id,
                                 &capture.graph),
        "asking whether the stream is captured");
  return status == cudaStreamCaptureStatusActive ? capture : Capture{};
}

// A capture forbids this by default, since a replay would not repeat it. None needs to.
char* pin(uint64_t size) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture");
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, size, cudaHostAllocPortable);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture's mode");
  check(status, "allocating pinned memory");
  return static_cast<char*>(memory);
}

// Device, stream, whether it is captured, and the capture's id.
using Sequence = std::tuple<int, void*, bool, unsigned long long>;

struct PinnedBlock {
  char* memory;
  uint64_t size;  // a power of two, so that a growing prompt pins at most twice its last size
  Sequence sequence;
  std::weak_ptr<char> users;
};

// Destroys objects on a thread of its own, for the driver's threads, which must not.
class Releaser {
 public:
  static Releaser& get() {
    static Releaser& releaser = *new Releaser;
    return releaser;
  }

  // Gives what to pass to `release`.
  void* hold(std::shared_ptr<void> object) {
    std::call_once(started_, [this] { std::thread([this] { run(); }).detach(); });
    return new Held{std::move(object)};
  }

  static void release(void* pointer) noexcept {
    Releaser& self = get();
    Held* held = static_cast<Held*>(pointer);
    const std::lock_guard lock(self.list_mutex_);
    held->next = self.released_;
    self.released_ = held;
    self.has_work_.notify_one();
  }

  void stop() {
    const std::lock_guard lock(destroying_);
    is_stopped_ = true;
  }

 private:
  struct Held {
    std::shared_ptr<void> object;
    Held* next = nullptr;
  };

  Held* take() {
    std::unique_lock lock(list_mutex_);
    has_work_.wait(lock, [&] { return released_ != nullptr; });
    Held* first = released_;
    released_ = first->next;
    return first;
  }

  void run() {
    while (true) {
      Held* held = take();
      const std::lock_guard lock(destroying_);
      if (is_stopped_) return;
      delete held;
    }
  }

  std::once_flag started_;
  std::mutex list_mutex_, destroying_;
  std::condition_variable has_work_;
  Held* released_ = nullptr;
  bool is_stopped_ = false;
};

}  // namespace

std::shared_ptr<char> pinned_for(const Queue& queue, int64_t size) {
  static auto& mutex = *new std::mutex;
  static auto& blocks = *new std::vector<PinnedBlock>;
  const Capture capture = capture_of(queue);
  const Sequence sequence{queue.device.index, queue.stream, capture.graph != nullptr, capture.id};
  const uint64_t rounded = std::bit_ceil<uint64_t>(size);

  const std::lock_guard lock(mutex);
  PinnedBlock* spare = nullptr;
  for (PinnedBlock& block : blocks) {
    if (block.size < rounded) continue;
    const std::shared_ptr<char> users = block.users.lock();
    if (users && block.sequence == sequence) return users;
    if (!users && (!spare || block.size < spare->size)) spare = &block;
  }
  if (!spare) spare = &blocks.emplace_back(PinnedBlock{pin(rounded), rounded});
  const std::shared_ptr<char> users(spare->memory, [](char*) {});
  spare->sequence = sequence;
  spare->users = users;
  return users;
}

void keep_while_queued(const Queue& queue, std::shared_ptr<void> object,
                       const std::function<void()>& enqueue) {
  static auto& mutex = *new std::mutex;
  const cudaGraph_t graph = capture_of(queue).graph;
  // After an error of CUDA's it stays held, as some of the work may be queued.
  void* held = Releaser::get().hold(std::move(object));
  if (graph) {
    cudaUserObject_t owner;
    check(cudaUserObjectCreate(&owner, held, Releaser::release, 1, cudaUserObjectNoDestructorSync),
          "making an object for the graph");
    check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
          "giving the graph an object");
  }
  const std::lock_guard lock(mutex);
  enqueue();
  if (!graph) {
    check(cudaLaunchHostFunc(static_cast<cudaStream_t>(queue.stream), Releaser::release, held),
          "queueing a release");
  }
}

void stop_releasing() { Releaser::get().stop(); }

}  // namespace tq::cuda
