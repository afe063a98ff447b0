// Metal entry points. They only collect buffers and function constants for the shared bodies.
#include "kernels/gpu/moe.h"
#include "kernels/gpu/rope.h"

using namespace mlx_fused;

constant uint option_access [[function_constant(0)]];
constant uint option_norm [[function_constant(1)]];
constant uint option_quantize [[function_constant(2)]];
constant uint option_traditional [[function_constant(3)]];
constant uint option_locator [[function_constant(4)]];
constant uint option_angles [[function_constant(5)]];
constant uint option_heads_per_thread [[function_constant(6)]];

MF_FUNC Options specialized() {
  const Options options = {option_access,          option_norm,    option_quantize,
                           option_traditional,     option_locator, option_angles,
                           option_heads_per_thread};
  return options;
}

// `kPart` is the one part of the split path, or kParts for all three.
template <typename T, typename Bits, uint kPart>
[[kernel]] void rope(
    const device uint8_t* positions [[buffer(kPositions)]],
    const device uint8_t* slots [[buffer(kSlots)]],
    const device uint8_t* block_table [[buffer(kBlockTable)]],
    const device uint8_t* angles [[buffer(kAngles)]],
    const device Bits* q [[buffer(kQ)]],
    const device Bits* k [[buffer(kK)]],
    const device Bits* v [[buffer(kV)]],
    const device Bits* q_norm [[buffer(kQNorm)]],
    const device Bits* k_norm [[buffer(kKNorm)]],
    device Bits* k_pool [[buffer(kKPool)]],
    device Bits* k_scales [[buffer(kKScales)]],
    device Bits* k_biases [[buffer(kKBiases)]],
    device Bits* v_pool [[buffer(kVPool)]],
    device Bits* v_scales [[buffer(kVScales)]],
    device Bits* v_biases [[buffer(kVBiases)]],
    device Bits* q_out [[buffer(kQOut)]],
    device Bits* k_out [[buffer(kKOut)]],
    const constant RopeArgs& args [[buffer(kRopeBuffers)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]]) {
  threadgroup float notes[2 * kCellsOnMetal];
  threadgroup uint4 rows[2 * kCellsOnMetal];
  const RopeBuffers<T> buffers = {{positions, slots, block_table},
                                  angles,
                                  q,
                                  k,
                                  v,
                                  q_norm,
                                  k_norm,
                                  {k_pool, k_scales, k_biases},
                                  {v_pool, v_scales, v_biases},
                                  q_out,
                                  k_out};
  const uint which = kPart == kParts ? part_of(args, group) : kPart;
  const uint first = kPart == kParts ? 0 : args.parts[which].first_threadgroup;
  rope_thread<T>(buffers, args, specialized(), which, first + group, tid, notes, rows);
}

[[kernel]] void locate_tokens(
    const device uint8_t* seqlens [[buffer(kPositions)]],
    const device uint8_t* cu_seqlens [[buffer(kSlots)]],
    const device uint8_t* block_table [[buffer(kBlockTable)]],
    device int32_t* positions [[buffer(kPositionsOut)]],
    device int32_t* slots [[buffer(kSlotsOut)]],
    const constant LocateArgs& args [[buffer(kLocateBuffers)]],
    uint token [[thread_position_in_grid]]) {
  const LocateBuffers buffers = {{seqlens, cu_seqlens, block_table}, positions, slots};
  locate_token(buffers, args, token);
}

template <typename T, typename Bits>
[[kernel]] void silu_mul(
    const device Bits* gate [[buffer(kGate)]],
    const device Bits* up [[buffer(kUp)]],
    device Bits* product [[buffer(kProduct)]],
    const constant SiluArgs& args [[buffer(kSiluBuffers)]],
    uint item [[thread_position_in_grid]]) {
  const SiluBuffers<T> buffers = {gate, up, product};
  silu_mul_thread<T>(buffers, args, specialized(), item);
}

template <typename T, typename Bits>
[[kernel]] void weighted_sum(
    const device Bits* experts [[buffer(kExperts)]],
    const device Bits* routing [[buffer(kRouting)]],
    const device Bits* residual [[buffer(kResidual)]],
    const device Bits* norm_weight [[buffer(kNormWeight)]],
    device Bits* sum [[buffer(kSum)]],
    device Bits* normed [[buffer(kNormed)]],
    const constant SumArgs& args [[buffer(kSumBuffers)]],
    uint group [[threadgroup_position_in_grid]],
    uint tid [[thread_position_in_threadgroup]]) {
  threadgroup float partial[kMaxSimdgroups];
  const SumBuffers<T> buffers = {experts, routing, residual, norm_weight, sum, normed};
  weighted_sum_thread<T>(buffers, args, specialized(), group, tid, partial);
}

// clang-format off
#define MF_ENTRY(name, ...) \
  template [[host_name(name)]] [[kernel]] decltype(__VA_ARGS__) __VA_ARGS__;

#define MF_ENTRIES(format, T, Bits)                     \
  MF_ENTRY("rope_fused_" format, rope<T, Bits, kParts>) \
  MF_ENTRY("rope_q_" format, rope<T, Bits, kPartQ>)     \
  MF_ENTRY("rope_k_" format, rope<T, Bits, kPartK>)     \
  MF_ENTRY("rope_v_" format, rope<T, Bits, kPartV>)     \
  MF_ENTRY("silu_mul_" format, silu_mul<T, Bits>)       \
  MF_ENTRY("weighted_sum_" format, weighted_sum<T, Bits>)

MF_ENTRIES("float32", Float32, uint32_t)
MF_ENTRIES("float16", Float16, uint16_t)
MF_ENTRIES("bfloat16", BFloat16, uint16_t)
// clang-format on
