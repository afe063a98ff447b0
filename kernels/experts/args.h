// The arguments of the experts' two kernels, and of `linear`. Strides count elements.
//
// `experts_up` writes each token's hidden features, already weighted, to scratch memory in float32,
// and `experts_down` multiplies them all by the down projections as one long row. Both take rows in
// *pieces* of 32 features, which are a whole number of words at any width. A token's hidden pieces
// are those of its first expert, of its second and so on, and then those of the shared one.
//
// `linear` multiplies x by a matrix in each role, and has an output for each. It may first take the
// RMSNorm of x, and may add a residual to its first output.
#pragma once

#include "kernels/common/args.h"
#include "kernels/common/floats.h"
#include "kernels/common/indices.h"

namespace mlx_fused {
namespace experts {

enum : uint32_t {
  kPiece = 32,
  kRows = 4,  // That a GPU thread multiplies by one piece of its input.
  // Of `experts_up`. Half of the SIMD groups take rows of the gate, and half the same rows of up.
  kUpThreads = 128,
  kUpRows = kUpThreads / kSimdWidth / 2 * kRows,
};

// The number of an affine format is its bits.
enum Format : uint32_t {
  kPlain,
  kMxfp4,
  kAffine2,
  kAffine3,
  kAffine4,
  kAffine5,
  kAffine6,
  kNvfp4,
  kAffine8,
  kMxfp8,
  kAbsent,
};

// What a kernel is specialised for.
struct Options {
  uint32_t access;   // kWhole or kByElement, for the weights and for x.
  uint32_t formats;  // Bit f says whether some matrix has Format f.
};

// A launch's matrices. `experts_down` has only the first two.
enum Role : uint32_t { kRouted, kShared, kRoutedGate, kSharedGate, kRoles };

// Binding indices, in the order of Buffers' pointers. The first four are operands of `tokens`.
// kRow is x for the first kernel, and the residual for the second.
enum Buffer : uint32_t {
  kRow,
  kIndices,
  kWeights,
  kSharedLogit,
  kHidden,
  kNormWeight,
  kLinearResidual,
  kNormed,
  kOut,
  kMatrices = kOut + uint32_t(kRoles)
};
enum : uint32_t { kLinearResidualOperand = kIndices };  // `linear` has no indices.
enum Part : uint32_t { kWeight, kScales, kBiases, kBias, kParts };
enum : uint32_t { kBuffers = kMatrices + uint32_t(kRoles) * kParts };

// `weight` and `scales` have the types of the matrix's format.
template <typename T>
struct MatrixBuffers {
  const MF_DEVICE uint8_t* weight;
  const MF_DEVICE uint8_t* scales;
  const MF_DEVICE typename T::Bits* biases;
  const MF_DEVICE typename T::Bits* bias;
};

template <typename T>
struct Buffers {
  const MF_DEVICE typename T::Bits* row;
  const MF_DEVICE uint8_t* indices;
  const MF_DEVICE uint8_t* weights;
  const MF_DEVICE uint8_t* shared_logit;
  MF_DEVICE float* hidden;
  const MF_DEVICE typename T::Bits* norm_weight;
  const MF_DEVICE typename T::Bits* linear_residual;
  MF_DEVICE typename T::Bits* normed;
  MF_DEVICE typename T::Bits* out[kRoles];
  MatrixBuffers<T> matrices[kRoles];
};

struct Strides {
  int64_t expert;
  int64_t row;
  int64_t column;
};

struct Matrix {
  Strides strides[kParts];
  uint32_t format;       // A Format.
  uint32_t group_shift;  // An affine group has 2^this pieces.
  uint32_t has_bias;
  uint32_t unused;
};

// g * sigmoid(g * (slope + cubic * g^2)) of the gate, or else the square of its ReLU, times up plus
// `offset`. Without a gate, that function is applied to up.
struct Activation {
  uint32_t is_relu2;
  float slope;
  float cubic;
  float gate_limit;  // From above.
  float up_limit;    // From both sides.
  float offset;
};

// What `linear` does before and after its products.
struct Extras {
  int64_t norm_stride;
  int64_t residual_stride;
  float eps;
  uint32_t has_norm;
  uint32_t keeps_normed;  // As an output.
  uint32_t has_residual;
};

struct Args {
  uint32_t experts;
  uint32_t top_k;
  uint32_t width;
  uint32_t has_row;
  uint32_t
      hidden_size[kRoles];  // For kRouted and kShared, or the rows of each of `linear`'s matrices.
  uint32_t pieces;          // All of a token's hidden ones.
  Divisor expert_pieces;
  Divisor tiles;  // Threadgroups for each token.
  Divisor token_count;
  Activation activation;
  int64_t row_stride;
  IndexArray indices;
  FloatArray weights;
  FloatArray shared_logit;
  Extras extras;
  Matrix matrices[kRoles];
  Axes tokens;
};
static_assert(sizeof(Args) == 936, "host and device must agree");

}  // namespace experts
}  // namespace mlx_fused
