// The ops behind torchqkern.hf.optimize_: all of a decoder layer before its attention, and all
// after. They are private: their schemas may change in any release, and they have no gradients.
#include <torch/csrc/stable/library.h>

#include "cpu/layer/parts.h"
#include "cpu/linear/linear.h"

namespace tq::cpu {
namespace {

using Tensors = std::vector<Tensor>;

// The steps of one call, on the tokens of x: (batch, length, hidden). Each gives a new tensor of
// x's dtype.
class Steps {
 public:
  Steps(const Tensor& x, const Tensors& tensors)
      : parts(tensors),
        machine_(torch_machine()),
        type_(x.scalar_type()),
        dtype_(parse_dtype(type_, "x")) {
    TQ_CHECK(x.is_cpu() && x.dim() == 3,
             "x must be on the CPU with shape (batch, length, hidden), got ", shape_text(x.sizes()),
             " on ", device_text(x));
    batch_ = x.size(0), length_ = x.size(1), tokens_ = batch_ * length_;
  }

  Tensor normalized(const Tensor& x, const Norm& norm) const {
    const Tensor y = rows(width(x));
    add_and_norm(machine_, &norm,
                 {.x = x.const_data_ptr(),
                  .y = y.mutable_data_ptr(),
                  .dtype = dtype_,
                  .tokens = tokens_,
                  .size = width(x)});
    return y;
  }

  // x + scale * update. `normed`, if not null, gets that after `norm`.
  Tensor added(const Tensor& x, const Tensor& update, float scale, const Norm* norm = nullptr,
               const Tensor* normed = nullptr) const {
    TQ_CHECK(width(update) == width(x), "a block must give the hidden size, ", width(x), "; got ",
             width(update));
    const Tensor sum = rows(width(x));
    add_and_norm(machine_, norm,
                 {x.const_data_ptr(), update.const_data_ptr(), scale, sum.mutable_data_ptr(),
                  normed ? normed->mutable_data_ptr() : nullptr, dtype_, tokens_, width(x)});
    return sum;
  }

  Tensor projected(const Tensor& x, const MatrixPart& part) const {
    const Projection p = parts.projection(part, width(x));
    Layer layer{p.weight};
    std::optional<Floats> bias;
    if (part.bias) {
      bias.emplace(parts.tensor(part.bias), "bias");
      TQ_CHECK(bias->rows() == 1 && bias->width() == p.weight.rows, "bias must hold ",
               p.weight.rows, " values, got ", bias->rows() * bias->width());
      layer = {p.weight, bias->data(), bias->dtype};
    }
    const Tensor y = rows(p.weight.rows);
    linear(machine_, {layer, x.const_data_ptr(), y.mutable_data_ptr(), dtype_, tokens_, p.int8});
    return y;
  }

  // Columns [first, first + count) of x as (batch, heads, length, head_dim), after RoPE if there
  // are angles. `rotation` has the rest.
  Tensor heads(const Tensor& x, int64_t first, int64_t count, Rotation rotation,
               const std::optional<Norm>& norm) const {
    TQ_CHECK(first + count <= width(x) && count % rotation.head_dim == 0, "a projection of width ",
             width(x), " must hold ", count, " values of heads of ", rotation.head_dim);
    rotation.heads = count / rotation.head_dim;
    const Tensor y = allocate({batch_, rotation.heads, length_, rotation.head_dim}, type_);
    rotation.x = advanced(x.const_data_ptr(), dtype_, first), rotation.x_stride = width(x);
    rotation.y = y.mutable_data_ptr();
    rotation.dtype = dtype_, rotation.batch = batch_, rotation.length = length_;
    rotate_heads(machine_, norm ? &*norm : nullptr, rotation);
    return y;
  }

  // The inverse of `heads`, with no rotation.
  Tensor joined(const Tensor& x) const {
    TQ_CHECK(x.is_cpu() && x.scalar_type() == type_ && x.dim() == 4 && x.size(0) == batch_ &&
                 x.size(2) == length_,
             "attended must be (", batch_, ", heads, ", length_, ", head_dim) with x's dtype and ",
             "device, got ", shape_text(x.sizes()));
    const Tensor dense = as_contiguous(x), y = rows(x.size(1) * x.size(3));
    join_heads(machine_, dense.const_data_ptr(), y.mutable_data_ptr(), batch_, length_, x.size(1),
               x.size(3) * size_of(dtype_));
    return y;
  }

  // A dense block is an MoE block of one expert, which every token takes whole.
  Tensor fed_forward(const Tensor& x, const FeedForwardPart& part) const {
    const int64_t hidden = width(x), experts = checked_size(part.experts);
    const int64_t top_k = checked_size(part.top_k);
    TQ_CHECK(top_k <= experts, "top_k must be from 1 to ", experts, ", got ", top_k);
    std::vector<int32_t> ids(tokens_ * top_k, 0);
    std::vector<float> shares(ids.size(), 1);
    if (part.router) {
      const Floats router(parts.tensor(part.router), "the router's weight");
      TQ_CHECK(router.rows() == experts && router.width() == hidden,
               "the router's weight must have shape (", experts, ", ", hidden, "), got (",
               router.rows(), ", ", router.width(), ")");
      route(machine_,
            {x.const_data_ptr(), dtype_, router.data(), router.dtype, part.renormalizes != 0,
             ids.data(), shares.data(), tokens_, hidden, experts, top_k});
    }
    const Gating gating{part.is_gelu ? Gating::Kind::gelu_tanh : Gating::Kind::silu};
    const Projection gate = parts.projection(part.gate, hidden, experts);
    const bool is_joined = !part.up.packed;
    const Projection up = is_joined ? gate : parts.projection(part.up, hidden, experts);
    const Projection down =
        parts.projection(part.down, gate.weight.rows / (is_joined ? 2 : 1), experts);
    TQ_CHECK(up.weight.rows == down.weight.columns * (is_joined ? 2 : 1),
             "gate and up must each have down's ", down.weight.columns, " inputs as outputs");
    const Tensor y = rows(down.weight.rows);
    TQ_CHECK(width(y) == hidden, "down must give the hidden size, ", hidden, "; got ", width(y));
    moe_ffn(machine_, {.choices = {ids.data(), tokens_, top_k},
                       .router_weights = shares.data(),
                       .gate = gate.experts(),
                       .up = up.experts(),
                       .down = down.experts(),
                       .gating = gating,
                       .x = x.const_data_ptr(),
                       .y = y.mutable_data_ptr(),
                       .dtype = dtype_});
    return y;
  }

  Tensor rows(int64_t width) const { return allocate({batch_, length_, width}, type_); }
  static int64_t width(const Tensor& x) { return x.sizes().back(); }

  const Parts parts;

 private:
  const Machine machine_;
  const ScalarType type_;
  const DType dtype_;
  int64_t batch_, length_, tokens_;
};

Tensor rms_norm_op(const Tensor& x, const Tensors& tensors, const Tensor& bytes) {
  const Steps steps(x, tensors);
  return steps.normalized(as_contiguous(x),
                          steps.parts.norm(part_in<NormPart>(bytes), Steps::width(x)));
}

// Gives queries, keys and values, each (batch, heads, length, head_dim). With no
// projections, x holds the three side by side already.
std::tuple<Tensor, Tensor, Tensor> before_attention_op(const Tensor& x, const Tensor& cos,
                                                       const Tensor& sin, const Tensors& tensors,
                                                       const Tensor& bytes) {
  const Steps steps(x, tensors);
  const Parts& parts = steps.parts;
  const auto layer = part_in<BeforeAttention>(bytes);
  const Floats cosines(cos, "cos"), sines(sin, "sin");
  const int64_t head_dim = checked_size(layer.head_dim),
                query_width = checked_size(layer.query_width),
                kv_width = checked_size(layer.kv_width);
  TQ_CHECK(cos.dim() == 3 && cos.sizes().equals(sin.sizes()) && cos.size(1) == x.size(1) &&
               (cos.size(0) == 1 || cos.size(0) == x.size(0)) && cosines.width() <= head_dim &&
               cosines.width() % 2 == 0,
           "cos and sin must have shape (", x.size(0), " or 1, ", x.size(1),
           ", an even size up to ", head_dim, "), got ", shape_text(cos.sizes()), " and ",
           shape_text(sin.sizes()));
  TQ_CHECK(cos.scalar_type() == x.scalar_type() && sin.scalar_type() == x.scalar_type(),
           "cos and sin must have x's dtype, ", x.scalar_type());

  Tensor q = as_contiguous(x), k = q, v = q;
  int64_t key_start = query_width, value_start = query_width + kv_width;
  if (layer.query.packed) {
    const Tensor normed = steps.normalized(q, parts.norm(layer.norm, Steps::width(x)));
    q = k = v = steps.projected(normed, layer.query);
    if (layer.key.packed) {
      k = steps.projected(normed, layer.key);
      v = steps.projected(normed, layer.value);
      key_start = value_start = 0;
    }
  }
  const Rotation none{.head_dim = head_dim};
  const Rotation rope{.cos = cosines.data(),
                      .sin = sines.data(),
                      .shares_angles = cos.size(0) == 1,
                      .head_dim = head_dim,
                      .rotated = cosines.width()};
  q = steps.heads(q, 0, query_width, rope, parts.optional_norm(layer.query_norm, head_dim));
  k = steps.heads(k, key_start, kv_width, rope, parts.optional_norm(layer.key_norm, head_dim));
  return {q, k, steps.heads(v, value_start, kv_width, none, std::nullopt)};
}

// x is the layer's input, and attended: (batch, heads, length, head_dim). Gives the layer's output.
Tensor after_attention_op(const Tensor& x, const Tensor& attended, const Tensors& tensors,
                          const Tensor& bytes) {
  const Steps steps(x, tensors);
  const Parts& parts = steps.parts;
  const auto layer = part_in<AfterAttention>(bytes);
  const auto maybe_normalized = [&](const Tensor& y, const NormPart& part) {
    const std::optional<Norm> norm = parts.optional_norm(part, Steps::width(y));
    return norm ? steps.normalized(y, *norm) : y;
  };
  const float scale = layer.residual_scale;
  const Tensor update = maybe_normalized(steps.projected(steps.joined(attended), layer.output),
                                         layer.after_attention);
  const Norm norm = parts.norm(layer.before_feed_forward, Steps::width(x));
  const Tensor normed = steps.rows(Steps::width(x));
  const Tensor sum = steps.added(as_contiguous(x), update, scale, &norm, &normed);
  const Tensor fed = steps.fed_forward(normed, layer.feed_forward);
  return steps.added(sum, maybe_normalized(fed, layer.after_feed_forward), scale);
}

}  // namespace

#define TQ_PARTS "Tensor[] tensors, Tensor parts"

STABLE_TORCH_LIBRARY(_torchqkern, m) {
  m.def("rms_norm(Tensor x, " TQ_PARTS ") -> Tensor");
  m.def("before_attention(Tensor x, Tensor cos, Tensor sin, " TQ_PARTS
        ") -> (Tensor, Tensor, Tensor)");
  m.def("after_attention(Tensor x, Tensor attended, " TQ_PARTS ") -> Tensor");
  m.def(
      "append_and_attend(Tensor query, Tensor key, Tensor value, Tensor(a!) key_cache, "
      "Tensor(b!) value_cache, str key_format, str value_format, Tensor? balance, "
      "int key_rotation, int value_rotation, int first, int at, Tensor? mask, float scale, "
      "float softcap, str causal, int window) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(_torchqkern, CPU, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  m.impl("before_attention", TORCH_BOX(&before_attention_op));
  m.impl("after_attention", TORCH_BOX(&after_attention_op));
}

}  // namespace tq::cpu
