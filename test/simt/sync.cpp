// Launches, and barriers between threads and between kernels.
#include "cuda/ptx.cuh"

using namespace simt;
using tq::cuda::Level;

cudaError_t simt::launch(const cudaLaunchConfig_t& config, const void* kernel,
                         std::function<void()> body) {
  Launch launch{
      config.gridDim.x, {config.blockDim.x}, int(config.dynamicSmemBytes), 1, false, body};
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id == cudaLaunchAttributeClusterDimension) {
      launch.cluster_size = config.attrs[i].val.clusterDim.x;
    } else {
      launch.starts_early = true;
    }
  }
  const int allowed = std::max(48 << 10, shared_allowances[{kernel, settings.device.index}]);
  if (launch.shared_bytes > allowed || launch.blocks == 0 || launch.threads.x > 1024 ||
      launch.cluster_size > 8 || launch.blocks % launch.cluster_size != 0 ||
      (config.numAttrs > 0 && settings.device.level < Level::sm90)) {
    return cudaErrorInvalidValue;
  }
  note_launch(launch.starts_early ? "early" : "kernel");
  run(launch);
  return cudaSuccess;
}

void simt::require_level(Level level) {
  require(settings.device.level >= level, "an instruction that this device lacks");
}

namespace tq::cuda::ptx {

void sync_warp() { meet(self().warp->barrier, kWarpSize); }

void sync_block(Site site) {
  if (!is_removed(site)) meet(self().block->barrier, blockDim.x);
}

void sync_cluster(Site site) {
  require_level(Level::sm90);
  if (!is_removed(site)) meet(cluster_barrier(), blockDim.x * current_launch().cluster_size);
}

void wait_for_earlier_kernels(Site site) {
  if (is_removed(site)) return;
  if (is_memory_hidden()) wait_for_change(earlier_kernels_ended);
  self().may_touch_global = true;
}

}  // namespace tq::cuda::ptx
