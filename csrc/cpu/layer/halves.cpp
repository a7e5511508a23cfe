#include "cpu/layer/halves.h"

#include "cpu/layer/buffer.h"
#include "cpu/linear/linear.h"

namespace tq::cpu {
namespace {

// (tokens, width)
struct Values : Buffer {
  Values(const Pass& pass, int64_t width)
      : Buffer(pass.tokens() * width, pass.dtype), width(width) {}

  int64_t width;
};

// A product that is still to be run, with its result.
class Pending {
 public:
  Pending(const Pass& pass, const Parts& parts, const MatrixPart& part, const void* x,
          int64_t width)
      : matrix_(parts.projection(part, width)), y(pass, matrix_.weight.rows) {
    linear = {{matrix_.weight}, x, y.data(), pass.dtype, pass.tokens(), matrix_.int8};
    if (!part.bias) return;
    bias_.emplace(parts.tensor(part.bias), "bias");
    TQ_CHECK(bias_->rows() == 1 && bias_->width() == y.width, "bias must hold ", y.width,
             " values, got ", bias_->rows() * bias_->width());
    linear.layer = {matrix_.weight, bias_->data(), bias_->dtype};
  }

 private:
  Projection matrix_;
  std::optional<Floats> bias_;

 public:
  Values y;
  Linear linear;
};

// Some columns of (tokens, width).
struct Columns {
  const void* data;
  int64_t width, first;
};

// y: (batch, heads, length, head_dim), after RoPE if `rotation` has angles.
void split_heads(const Pass& pass, Columns x, int64_t heads, Rotation rotation,
                 const std::optional<Norm>& norm, void* y) {
  TQ_CHECK(x.first + heads * rotation.head_dim <= x.width, "a projection of width ", x.width,
           " must hold ", heads, " heads of ", rotation.head_dim);
  rotation.x = advanced(x.data, pass.dtype, x.first), rotation.x_stride = x.width;
  rotation.y = y, rotation.heads = heads;
  rotation.dtype = pass.dtype, rotation.batch = pass.batch, rotation.length = pass.length;
  rotate_heads(pass.machine, norm ? &*norm : nullptr, rotation);
}

// A dense block is an MoE block of one expert, which every token takes whole.
void feed_forward(const Pass& pass, const Parts& parts, const FeedForwardPart& part, const void* x,
                  void* y) {
  const int64_t hidden = pass.hidden, tokens = pass.tokens();
  const int64_t experts = checked_size(part.experts), top_k = checked_size(part.top_k);
  TQ_CHECK(top_k <= experts, "top_k must be from 1 to ", experts, ", got ", top_k);
  std::vector<int32_t> ids(tokens * top_k, 0);
  std::vector<float> shares(ids.size(), 1);
  if (part.router) {
    const Floats router(parts.tensor(part.router), "the router's weight");
    TQ_CHECK(router.rows() == experts && router.width() == hidden,
             "the router's weight must have shape (", experts, ", ", hidden, "), got (",
             router.rows(), ", ", router.width(), ")");
    route(pass.machine, {x, pass.dtype, router.data(), router.dtype, part.renormalizes != 0,
                         ids.data(), shares.data(), tokens, hidden, experts, top_k});
  }
  const Gating gating{part.is_gelu ? Gating::Kind::gelu_tanh : Gating::Kind::silu};
  const Projection gate = parts.projection(part.gate, hidden, experts);
  const bool is_joined = !part.up.packed;
  const Projection up = is_joined ? gate : parts.projection(part.up, hidden, experts);
  const Projection down =
      parts.projection(part.down, gate.weight.rows / (is_joined ? 2 : 1), experts);
  TQ_CHECK(up.weight.rows == down.weight.columns * (is_joined ? 2 : 1),
           "gate and up must each have down's ", down.weight.columns, " inputs as outputs");
  TQ_CHECK(down.weight.rows == hidden, "down must give the hidden size, ", hidden, "; got ",
           down.weight.rows);
  moe_ffn(pass.machine, {.choices = {ids.data(), tokens, top_k},
                         .router_weights = shares.data(),
                         .gate = gate.experts(),
                         .up = up.experts(),
                         .down = down.experts(),
                         .gating = gating,
                         .x = x,
                         .y = y,
                         .dtype = pass.dtype});
}

}  // namespace

Pass::Pass(const Tensor& x) : type(x.scalar_type()) {
  TQ_CHECK(x.is_cpu() && x.dim() == 3,
           "x must be on the CPU with shape (batch, length, hidden), got ", shape_text(x.sizes()),
           " on ", device_text(x));
  batch = x.size(0), length = x.size(1), hidden = x.size(2);
}

HeadSizes::HeadSizes(const BeforeAttention& part)
    : head_dim(checked_size(part.head_dim)),
      query_heads(checked_size(part.query_width) / head_dim),
      kv_heads(checked_size(part.kv_width) / head_dim) {
  TQ_CHECK(part.query_width % head_dim == 0 && part.kv_width % head_dim == 0,
           "queries and keys must be whole heads of ", head_dim);
}

void normalize(const Pass& pass, const Norm& norm, const void* x, void* y) {
  add_and_norm(pass.machine, &norm,
               {.x = x, .y = y, .dtype = pass.dtype, .tokens = pass.tokens(), .size = pass.hidden});
}

void before_attention(const Pass& pass, const Parts& parts, const BeforeAttention& part,
                      const void* x, const Tensor& cos, const Tensor& sin, const Heads& out) {
  const auto [head_dim, query_heads, kv_heads] = HeadSizes(part);
  const Floats cosines(cos, "cos"), sines(sin, "sin");
  const ShapeView angles = cos.sizes();
  TQ_CHECK(angles.size() == 3 && angles.equals(sin.sizes()) && angles[1] == pass.length &&
               (angles[0] == 1 || angles[0] == pass.batch) && angles[2] <= head_dim &&
               angles[2] % 2 == 0,
           "cos and sin must have shape (", pass.batch, " or 1, ", pass.length,
           ", an even size up to ", head_dim, "), got ", shape_text(angles), " and ",
           shape_text(sin.sizes()));
  TQ_CHECK(cosines.dtype == pass.dtype && sines.dtype == pass.dtype,
           "cos and sin must have x's dtype, ", pass.type);

  const auto split = [&](Columns query, Columns key, Columns value) {
    const Rotation rope{.cos = cosines.data(),
                        .sin = sines.data(),
                        .shares_angles = angles[0] == 1,
                        .head_dim = head_dim,
                        .rotated = angles[2]};
    split_heads(pass, query, query_heads, rope, parts.optional_norm(part.query_norm, head_dim),
                out.query);
    split_heads(pass, key, kv_heads, rope, parts.optional_norm(part.key_norm, head_dim), out.key);
    split_heads(pass, value, kv_heads, {.head_dim = head_dim}, std::nullopt, out.value);
  };
  const auto split_all = [&](const void* all, int64_t width) {
    split({all, width, 0}, {all, width, part.query_width},
          {all, width, part.query_width + part.kv_width});
  };
  if (!part.query.packed) return split_all(x, pass.hidden);

  const Values normed(pass, pass.hidden);
  normalize(pass, parts.norm(part.norm, pass.hidden), x, normed.data());
  const auto product = [&](const MatrixPart& matrix) {
    return Pending(pass, parts, matrix, normed.data(), pass.hidden);
  };
  const Pending query = product(part.query);
  if (!part.key.packed) {
    linear(pass.machine, query.linear);
    return split_all(query.y.data(), query.y.width);
  }
  const Pending key = product(part.key), value = product(part.value);
  linears(pass.machine, {query.linear, key.linear, value.linear});
  split({query.y.data(), query.y.width, 0}, {key.y.data(), key.y.width, 0},
        {value.y.data(), value.y.width, 0});
}

void after_attention(const Pass& pass, const Parts& parts, const AfterAttention& part,
                     const void* x, const void* attended, int64_t heads, int64_t head_dim,
                     void* y) {
  const int64_t hidden = pass.hidden, tokens = pass.tokens();
  const float scale = part.residual_scale;
  const auto normalize_if = [&](const NormPart& norm, const Values& values) {
    if (norm.weight) normalize(pass, parts.norm(norm, hidden), values.data(), values.data());
  };
  const Values joined(pass, heads * head_dim), normed(pass, hidden), sum(pass, hidden);
  join_heads(pass.machine, attended, joined.data(), pass.batch, pass.length, heads,
             head_dim * size_of(pass.dtype));
  const Pending output(pass, parts, part.output, joined.data(), joined.width);
  const Values& update = output.y;
  TQ_CHECK(update.width == hidden, "attention must give the hidden size, ", hidden, "; got ",
           update.width);
  linear(pass.machine, output.linear);
  normalize_if(part.after_attention, update);
  const Norm norm = parts.norm(part.before_feed_forward, hidden);
  add_and_norm(pass.machine, &norm,
               {x, update.data(), scale, sum.data(), normed.data(), pass.dtype, tokens, hidden});
  feed_forward(pass, parts, part.feed_forward, normed.data(), update.data());
  normalize_if(part.after_feed_forward, update);
  add_and_norm(pass.machine, nullptr,
               {sum.data(), update.data(), scale, y, nullptr, pass.dtype, tokens, hidden});
}

}  // namespace tq::cpu
