// The ops behind torchqkern.hf.optimize_: a run of whole decoder layers, and the pieces of one.
// They are private: their schemas may change in any release, and they have no gradients.
#include <torch/csrc/stable/library.h>

#include "cpu/layer/buffer.h"
#include "cpu/layer/cached.h"
#include "cpu/layer/turning.h"
#include "cpu/team.h"

namespace tq::cpu {
namespace {

using Tensors = std::vector<Tensor>;

Tensor new_rows(const Pass& pass) {
  return allocate({pass.batch, pass.length, pass.hidden}, pass.type);
}

Tensor new_heads(const Pass& pass, int64_t heads, int64_t head_dim) {
  return allocate({pass.batch, heads, pass.length, head_dim}, pass.type);
}

Tensor checked_heads(const Pass& pass, const Tensor& x, const char* name) {
  TQ_CHECK(x.is_cpu() && x.scalar_type() == pass.type && x.dim() == 4 && x.size(0) == pass.batch &&
               x.size(2) == pass.length,
           name, " must be (", pass.batch, ", heads, ", pass.length,
           ", head_dim) with x's dtype and device, got ", shape_text(x.sizes()));
  return as_contiguous(x);
}

Tensor rms_norm_op(const Tensor& x, const Tensors& tensors, const Tensor& bytes) {
  const Pass pass(x);
  const Tensor y = new_rows(pass);
  normalize(pass, Parts(tensors).norm(part_in<NormPart>(bytes), pass.hidden),
            as_contiguous(x).const_data_ptr(), y.mutable_data_ptr());
  return y;
}

std::tuple<Tensor, Tensor, Tensor> before_attention_op(const Tensor& x, const Tensor& cos,
                                                       const Tensor& sin, const Tensors& tensors,
                                                       const Tensor& bytes) {
  const Pass pass(x);
  const auto part = part_in<BeforeAttention>(bytes);
  const auto [head_dim, query_heads, kv_heads] = HeadSizes(part);
  const Tensor q = new_heads(pass, query_heads, head_dim), k = new_heads(pass, kv_heads, head_dim),
               v = new_heads(pass, kv_heads, head_dim);
  before_attention(pass, Parts(tensors), part, as_contiguous(x).const_data_ptr(), cos, sin,
                   {q.mutable_data_ptr(), k.mutable_data_ptr(), v.mutable_data_ptr()});
  return {q, k, v};
}

// Gives y after run(pass, sizes, heads, y). All four are (batch, their heads, length, head_dim).
template <class Run>
Tensor attended(const Tensor& query, const Tensor& key, const Tensor& value, const Run& run) {
  check_rank(query, "query", 4, "(batch, heads, length, head_dim)");
  const Pass pass(query.scalar_type(), query.size(0), query.size(2), 0);
  const Tensor q = checked_heads(pass, query, "query"), k = checked_heads(pass, key, "key"),
               v = checked_heads(pass, value, "value");
  TQ_CHECK(k.sizes().equals(v.sizes()) && k.size(3) == q.size(3),
           "query, key and value must have one head size, and the latter two one shape");
  const HeadSizes sizes({q.size(3), q.size(1) * q.size(3), k.size(1) * k.size(3)});
  const Tensor y = new_heads(pass, sizes.query_heads, sizes.head_dim);
  run(pass, sizes, Heads{q.mutable_data_ptr(), k.mutable_data_ptr(), v.mutable_data_ptr()},
      y.mutable_data_ptr());
  return y;
}

Tensor append_and_attend_op(const Tensor& query, const Tensor& key, const Tensor& value,
                            const Tensors& tensors, const Tensor& bytes) {
  return attended(query, key, value, [&](const Pass& pass, HeadSizes sizes, Heads heads, void* y) {
    attention::append_and_attend(pass, Parts(tensors), part_in<CachePart>(bytes), sizes, heads, y);
  });
}

// kv_write_slots and paged_attention, with each token a sequence of length 1.
Tensor write_and_attend_op(const Tensor& query, const Tensor& key, const Tensor& value,
                           const Tensor& key_pool, const Tensor& value_pool, const Text& key_format,
                           const Text& value_format, const OptionalTensor& balance,
                           int64_t key_rotation, int64_t value_rotation, const Tensor& slots,
                           const Tensor& block_table, const Tensor& query_starts,
                           const Tensor& key_lengths, double scale, double softcap,
                           int64_t window) {
  using namespace attention;
  const Turns turns{key_rotation, value_rotation, balance ? &*balance : nullptr, softcap != 0};
  return attended(query, key, value, [&](const Pass& pass, HeadSizes sizes, Heads heads, void* y) {
    TQ_CHECK(pass.length == 1, "query must have a length of 1, got ", pass.length);
    const auto view = [&](const NewRows& x) {
      const int64_t count = x.heads / pass.batch, dim = x.dim;
      return torch::stable::from_blob(x.data, {pass.batch, count, dim}, {count * dim, dim, 1},
                                      query.device(),
                                      x.dtype == DType::f32 ? ScalarType::Float : pass.type);
    };
    as_stored(
        pass, sizes, turns, heads, y,
        [&](const NewRows& q, const NewRows& k, const NewRows& v, float* lacking, void* out) {
          kv_write_slots_op(key_pool, view(k), slots, key_format);
          kv_write_slots_op(value_pool, view(v), slots, value_format);
          OptionalTensor offsets;
          if (lacking)
            offsets = torch::stable::squeeze(view({lacking, DType::f32, q.heads, 1, 1}), 2);
          const Tensor result = std::get<0>(paged_attention_op(
              view(q), key_pool, value_pool, key_format, value_format, block_table, query_starts,
              key_lengths, std::nullopt, scale, softcap, window, std::nullopt, offsets, 1));
          std::memcpy(out, result.const_data_ptr(), q.heads * q.dim * size_of(q.dtype));
        });
  });
}

Tensor after_attention_op(const Tensor& x, const Tensor& attended, const Tensors& tensors,
                          const Tensor& bytes) {
  const Pass pass(x);
  const Tensor heads = checked_heads(pass, attended, "attended"), y = new_rows(pass);
  after_attention(pass, Parts(tensors), part_in<AfterAttention>(bytes),
                  as_contiguous(x).const_data_ptr(), heads.const_data_ptr(), heads.size(1),
                  heads.size(3), y.mutable_data_ptr());
  return y;
}

// y may be x.
void run_layer(const Pass& pass, const Parts& parts, const WholeLayer& layer, const void* x,
               void* y) {
  const HeadSizes sizes(layer.before);
  const auto room = [&](int64_t heads) {
    return Buffer(pass.tokens() * heads * sizes.head_dim, pass.dtype);
  };
  const Buffer q = room(sizes.query_heads), k = room(sizes.kv_heads), v = room(sizes.kv_heads),
               attended = room(sizes.query_heads);
  const Heads heads{q.data(), k.data(), v.data()};
  before_attention(pass, parts, layer.before, x, parts.tensor(layer.cos), parts.tensor(layer.sin),
                   heads);
  attention::append_and_attend(pass, parts, layer.cache, sizes, heads, attended.data());
  after_attention(pass, parts, layer.after, x, attended.data(), sizes.query_heads, sizes.head_dim,
                  y);
}

// `bytes` has a WholeLayer for each layer, and `tensors` each layer's list in turn.
Tensor run_layers_op(const Tensor& x, const Tensors& tensors, const Tensor& bytes) {
  Pass pass(x);
  const Tensor input = as_contiguous(x), y = new_rows(pass);
  const std::vector<WholeLayer> layers = parts_in<WholeLayer>(bytes);
  Team::run(torch_machine().threads, [&](const Threads& team) {
    pass.machine.threads = team;
    const void* from = input.const_data_ptr();
    void* const to = y.mutable_data_ptr();
    std::span<const Tensor> rest(tensors);
    for (const WholeLayer& layer : layers) {
      TQ_CHECK(layer.tensors >= 0 && layer.tensors <= std::ssize(rest),
               "a layer must have at most the ", rest.size(), " tensors that are left, got ",
               layer.tensors);
      run_layer(pass, Parts(rest.first(layer.tensors)), layer, from, to);
      from = to, rest = rest.subspan(layer.tensors);
    }
  });
  return y;
}

}  // namespace

#define TQ_PARTS "Tensor[] tensors, Tensor parts"
#define TQ_CACHES "Tensor(a!)[] tensors, Tensor parts"

STABLE_TORCH_LIBRARY(_torchqkern, m) {
  m.def("rms_norm(Tensor x, " TQ_PARTS ") -> Tensor");
  m.def("before_attention(Tensor x, Tensor cos, Tensor sin, " TQ_PARTS
        ") -> (Tensor, Tensor, Tensor)");
  m.def("append_and_attend(Tensor query, Tensor key, Tensor value, " TQ_CACHES ") -> Tensor");
  m.def(
      "write_and_attend(Tensor query, Tensor key, Tensor value, Tensor(a!) key_pool, "
      "Tensor(b!) value_pool, str key_format, str value_format, Tensor? balance, "
      "int key_rotation, int value_rotation, Tensor slots, Tensor block_table, "
      "Tensor query_starts, Tensor key_lengths, float scale, float softcap, int window) -> Tensor");
  m.def("after_attention(Tensor x, Tensor attended, " TQ_PARTS ") -> Tensor");
  m.def("run_layers(Tensor x, " TQ_CACHES ") -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(_torchqkern, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  m.impl("before_attention", TORCH_BOX(&before_attention_op));
  m.impl("append_and_attend", TORCH_BOX(&append_and_attend_op));
  m.impl("write_and_attend", TORCH_BOX(&write_and_attend_op));
  m.impl("after_attention", TORCH_BOX(&after_attention_op));
  m.impl("run_layers", TORCH_BOX(&run_layers_op));
}

}  // namespace tq::cpu
