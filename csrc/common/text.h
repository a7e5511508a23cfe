// The type for `str` arguments of ops. torch's own conversion to std::string (up to 2.13 at least)
// leaks a heap copy on every call, which a long-running server would feel.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

namespace tq {

struct Text : std::string {
  using std::string::string;
};

}  // namespace tq

template <>
struct torch::stable::detail::ToImpl<tq::Text> {
  static tq::Text call(StableIValue value, uint64_t /*build_version*/, bool /*is_internal*/) {
    const auto handle = torch::stable::detail::to<StringHandle>(value);
    size_t length;
    const char* data;
    TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
    TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
    tq::Text text(data, length);
    TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
    return text;
  }
};
