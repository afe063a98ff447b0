// One op in the place of a layer's norms, its two rotations and the writes to its cache.
#include "csrc/accelerate/rules/rotation.h"
#include "csrc/accelerate/rules/writes.h"

namespace mlx_fused {
namespace {

// A layer rotates its queries within this many calls of its keys.
constexpr int kReach = 2;

bool go_together(const Write& a, const Write& b) {
  const bool same_pools = a.slots && a.after[0].primitive_id() == b.after[0].primitive_id();
  return same_pools ||
      (!a.slots && !b.slots && a.index == b.index && a.before.size() == b.before.size() &&
       a.after[0].primitive().stream() == b.after[0].primitive().stream() &&
       std::equal(a.rows.shape().begin(), a.rows.shape().end() - 1, b.rows.shape().begin()));
}

// For a cache that has only keys.
Write no_values(const Write& keys) {
  const auto empty = [&](mx::Shape shape) {
    shape.back() = 0;
    return mx::array(static_cast<const float*>(nullptr), std::move(shape), keys.rows.dtype());
  };
  return {empty(keys.rows.shape()), {empty(keys.before[0].shape())}, {}};
}

// Heads without the bias of their projection, which a quantized one adds in a launch of its own.
struct Unbiased {
  Unbiased(const mx::array& given, mx::Stream stream) : heads(given) {
    static const std::vector kSwapped = {0, 2, 1, 3};
    if (!is_pending_transpose(given, kSwapped) || !is_pending_reshape(given.inputs()[0])) {
      return;
    }
    const mx::array &split = given.inputs()[0], &sum = split.inputs()[0];
    const mx::array* added = added_bias(sum);
    if (added && sum.primitive().stream() == stream &&
        sum.shape(-1) == given.shape(1) * given.shape(3)) {
      bias = added;
      heads = mx::swapaxes(mx::reshape(sum.inputs()[0], split.shape(), stream), 1, 2, stream);
    }
  }

  mx::array heads;
  const mx::array* bias = nullptr;
};

bool decline(const Step& step, const auto& why) {
  step.declined(kRopeCache, why);
  return false;
}

bool replace(
    Step& step,
    Graph& graph,
    Rotation query,
    Rotation key,
    const Write& keys,
    const Write& values) {
  query.add_norm_before(key);
  key.add_norm_before(query);
  const Pool pool = pool_of(keys.before);
  const float eps = query.norm ? query.norm->eps : key.norm ? key.norm->eps : 0;
  const rope::Norms norms = {query.weight(), key.weight(), eps};
  const Unbiased parts[] = {
      {query.source, key.stream}, {key.source, key.stream}, {values.rows, key.stream}};
  const rope::Biases biases = {parts[0].bias, parts[1].bias, parts[2].bias};
  const mx::array& q = parts[0].heads;
  rope::Recent recent;
  if (keys.recent) {
    recent = {
        &keys.recent->before, &values.recent->before, &keys.recent->slots,
        values.recent->has_hadamard};
  }
  Arrays put;
  try {
    put = rope::rope_cache(
        q, {parts[1].heads, parts[2].heads, pool, pool_of(values.before), !keys.slots, recent},
        {key.call.first_position, pointer_to(key.call.offsets)},
        {keys.index, pointer_to(keys.slots)}, key.rotary, norms, biases, key.stream);
  } catch (const std::invalid_argument&) {
    return decline(step, "the fused op does not take the shapes or the dtypes of its arrays");
  }
  const rope::RotarySettings& r = key.rotary.settings;
  const int bits = pool.scales ? 32 * pool.rows->shape(3) / q.shape(3) : 0;
  const int group_size = pool.scales ? q.shape(3) / pool.scales->shape(3) : 0;
  const nb::object why = step.refusal(
      kRopeCache, key.stream, keys.slots.has_value(), bits, group_size, code_of(&q), q.shape(1),
      keys.rows.shape(1), q.shape(3), values.rows.shape(3), r.dims, r.traditional,
      r.args.cos_factor != 1, biases != rope::Biases(), code_of(norms.q), code_of(norms.k));
  if (!why.is_none()) {
    return decline(step, why);
  }
  Arrays found = {query.call.result};
  found.insert(found.end(), keys.after.begin(), keys.after.end());
  found.insert(found.end(), values.after.begin(), values.after.end());
  if (keys.recent) {
    found.insert(found.end(), {keys.recent->after, values.recent->after});
  }
  if (!graph.replace(found, std::move(put))) {
    return decline(step, "its keys, values and queries depend on one another");
  }
  step.applied(kRopeCache);
  return query.call.is_fused = key.call.is_fused = true;
}

// The rotations of a module, in the order of their calls.
struct Calls {
  std::vector<RopeCall*> all;
  std::unordered_map<uintptr_t, int> by_result = {};
};

// Fuses these, if the rows of `keys` are rotated and the layer has queries to go with them.
bool fuse(Step& step, Graph& graph, const Calls& calls, const Write& keys, const Write& values) {
  const std::optional<RmsNorm> norm = match_rms_norm(keys.rows);
  const auto found = calls.by_result.find((norm ? norm->input : keys.rows).id());
  if (found == calls.by_result.end() || calls.all[found->second]->is_fused) {
    return false;
  }
  const int at = found->second, end = std::min(at + kReach + 1, int(calls.all.size()));
  Rotation key(*calls.all[at]);
  if (key.stream != keys.after[0].primitive().stream() || (norm && !key.add_norm_after(*norm))) {
    return false;
  }
  for (int other = std::max(at - kReach, 0); other < end; ++other) {
    if (const Rotation query(*calls.all[other]); other != at && !query.call.is_fused &&
        query.turns_as(key) && replace(step, graph, query, key, keys, values)) {
      return true;
    }
  }
  return decline(step, "it does not rotate its queries as it does its keys");
}

void rewrite(Step& step, Graph& graph) {
  Calls calls = {step.notes<RopeCall>()};
  std::erase_if(calls.all, [](const RopeCall* call) { return !is_pending(call->result); });
  for (const RopeCall* call : calls.all) {
    calls.by_result.emplace(call->result.id(), int(calls.by_result.size()));
  }
  if (calls.all.empty()) {
    return;
  }
  const std::vector<Write> writes = find_writes(step, graph);
  for (size_t i = 0; i < writes.size(); ++i) {
    const Write& first = writes[i];
    if (i + 1 < writes.size() && go_together(first, writes[i + 1])) {
      // MLA caches its rotated part as the values.
      i += fuse(step, graph, calls, first, writes[i + 1]) ||
          fuse(step, graph, calls, writes[i + 1], first);
    } else if (!first.slots) {
      fuse(step, graph, calls, first, no_values(first));
    }
  }
  decline(
      step,
      writes.empty() ? "it does not update a cache in place"
                     : "its keys change between RoPE and the cache");
}

constexpr StandIn kStandIns[] = {{"mlx.core.fast", "rope", note_rope}};

}  // namespace

const Rule kRopeCache = {"rope_cache", kStandIns, rewrite};

}  // namespace mlx_fused
