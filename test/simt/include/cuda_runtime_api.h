// The runtime's calls for host callbacks, pinned memory, graphs and the driver; see streams.cpp.
#pragma once

#include "cuda_runtime.h"

namespace simt {
struct Graph;
struct UserObject;
}  // namespace simt

using cudaGraph_t = simt::Graph*;
using cudaUserObject_t = simt::UserObject*;
using cudaHostFn_t = void (*)(void*);
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum { cudaHostAllocPortable = 1, cudaUserObjectNoDestructorSync = 1, cudaGraphUserObjectMove = 1 };

inline constexpr auto cudaErrorInsufficientDriver = cudaError_t(35),
                      cudaErrorCallRequiresNewerDriver = cudaError_t(36),
                      cudaErrorUnsupportedPtxVersion = cudaError_t(222);

cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void* argument);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph);
cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, cudaHostFn_t destroy,
                                 unsigned references, unsigned flags);
cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object,
                                      unsigned references, unsigned flags);
