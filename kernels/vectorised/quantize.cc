// Rounds a packed matrix to the int4 format of nxgraph/quant/int4.py.
//
// A weight is `mean + deviation * scale * (value - 8)`. Each input has a mean and a deviation, and each
// group of an output has a scale. A column of small weights tends to meet large activations, so dividing it
// by its deviation spends the precision where it counts.
#include <initializer_list>

#include "formats.h"
#include "functions.h"
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr Index kSampledStrips = 16;
constexpr int kBalancingRounds = 4;
constexpr float kLeastDeviation = 1 / 256.f;  // A column may vary more in the rows that were not sampled.

// The mean of each column, and its spread relative to the others once every row has the same spread.
void column_statistics(const Matrix& from, Index expert, float* means, float* deviations, Threads& threads) {
  const Index depth = from.depth, whole = from.outputs / kStrip, strips = min(kSampledStrips, whole);
  if (!strips) {  // These rows are too few to say anything of the columns.
    for (Index k = 0; k < depth; ++k) means[k] = 0, deviations[k] = 1;
    return;
  }
  const Index size = round_up(depth, kGroup) * kStrip;
  const Scratch<float> sample(strips * size), sums(strips * depth), weights(depth);
  // Calls strip_sums(n, strip, out) for each sampled strip, then done(k, the mean over all their rows).
  const auto over_rows = [&](const auto& strip_sums, const auto& done) {
    threads.for_each(strips, [&](Index n) { strip_sums(n, sample + n * size, sums + n * depth); });
    for (Index k = 0; k < depth; ++k) {
      float total = 0;
      for (Index n = 0; n < strips; ++n) total += sums[n * depth + k];
      done(k, total / (strips * kStrip));
    }
  };
  const auto sum_columns = [&](Index n, float* strip, float* out) {
    widen(from, expert, n * whole / strips, strip);
    for (Index k = 0; k < depth; ++k, strip += kStrip) {
      Vec total{};
      for (int v = 0; v < kStripVecs; ++v) {
        const Vec weight = load(strip + v * kLanes), finite = abs(weight) < 1e15f ? weight : Vec{};
        store(strip + v * kLanes, finite);  // A broken row must not break the others.
        total += finite;
      }
      out[k] = sum_lanes(total);
    }
  };
  over_rows(sum_columns, [&](Index k, float mean) { means[k] = mean, weights[k] = 1; });

  const auto balance_rows = [&](Index, const float* strip, float* out) {
    const auto square = [&](Index k, int v) {
      const Vec centred = load(strip + k * kStrip + v * kLanes) - means[k];
      return centred * centred;
    };
    Vec rows[kStripVecs] = {};
    for (Index k = 0; k < depth; ++k) {
      NX_UNROLL for (int v = 0; v < kStripVecs; ++v) rows[v] = fma(square(k, v), splat(weights[k]), rows[v]);
    }
    for (Vec& row : rows) row = row > 1e-30f ? 1 / row : Vec{};
    for (Index k = 0; k < depth; ++k) {
      Vec total{};
      NX_UNROLL for (int v = 0; v < kStripVecs; ++v) total = fma(square(k, v), rows[v], total);
      out[k] = sum_lanes(total);
    }
  };
  for (int round = 0; round < kBalancingRounds; ++round) {
    float total = 0;
    over_rows(balance_rows,
              [&](Index k, float variance) { total += deviations[k] = __builtin_sqrtf(variance); });
    for (Index k = 0; k < depth; ++k) {
      deviations[k] = total > 0 ? max(deviations[k] * depth / total, kLeastDeviation) : 1;
      weights[k] = 1 / (deviations[k] * deviations[k]);
    }
  }
}

NX_INLINE Vec nearest(Vec weight, Vec inverse_scale) {
  return min(max(fma(weight, inverse_scale, splat(kRounder)) - kRounder, splat(-8)), splat(7));
}

// One group of kLanes outputs. Returns its scales, and writes its values plus 8 as four words.
Vec quantize_group(const Vec* weights, Words* words) {
  Vec low{}, high{}, faults{};
  for (Index k = 0; k < kGroup; ++k) {
    low = min(weights[k], low), high = max(weights[k], high), faults += weights[k] * 0;
  }
  // The weight of greatest size goes to about -8, the end of the range that reaches further.
  const Vec extreme = high > -low ? high : low;
  Vec best_gain{}, best_inverse{}, best_scale{};
  for (const float target : {-8.f, -7.f, -7.5f, -8.5f, -9.f}) {
    const Vec inverse = abs(extreme) > 1e-30f ? target / extreme : Vec{};
    Vec products[2] = {}, squares[2] = {};
    NX_UNROLL for (Index k = 0; k < kGroup; ++k) {
      const Vec value = nearest(weights[k], inverse);
      products[k % 2] = fma(value, weights[k], products[k % 2]);
      squares[k % 2] = fma(value, value, squares[k % 2]);
    }
    // For these values, this scale has the least squared error, and removes `gain` of it.
    const Vec product = products[0] + products[1], scale = product / max(squares[0] + squares[1], splat(1));
    const Vec gain = product * inverse * (scale * inverse) / (target * target);  // relative to extreme^2
    const Ints better = gain > best_gain;
    best_gain = better ? gain : best_gain;
    best_inverse = better ? inverse : best_inverse;
    best_scale = better ? scale : best_scale;
  }
  for (Index word = 0; word < 4; ++word) {
    words[word] = Words{};
    NX_UNROLL for (int n = 0; n < 8; ++n) {
      const Vec value = nearest(weights[4 * word + n / 2 + n % 2 * 16], best_inverse);
      words[word] |= (Words(value + (kRounder + 8)) & 15) << 4 * n;
    }
  }
  return round_to(Type::kBFloat16, best_scale + faults);  // NaN or an infinity reaches the scale.
}

uint8_t* row_of(const Strided& tensor, Index expert, Index output) {
  return static_cast<uint8_t*>(tensor.data) + expert * tensor.expert_stride + output * tensor.output_stride;
}

void quantize_strip(const Matrix& from, Index expert, Index strip, const Unpacked& to) {
  const Index depth = from.depth;
  const float *means = to.means + expert * depth, *deviations = to.deviations + expert * depth;
  const Scratch<float> floats(round_up(depth, kGroup) * kStrip);
  widen(from, expert, strip, floats);
  for (Index group = 0; group < ceil_div(depth, kGroup); ++group) {
    Vec weights[kStripVecs][kGroup];
    for (Index i = 0, k = group * kGroup; i < kGroup; ++i, ++k) {
      const float mean = k < depth ? means[k] : 0, inverse = k < depth ? 1 / deviations[k] : 0;
      for (int v = 0; v < kStripVecs; ++v)
        weights[v][i] = (load(floats + k * kStrip + v * kLanes) - mean) * inverse;
    }
    for (Index v = 0, first = strip * kStrip; v < kStripVecs; ++v, first += kLanes) {
      Words words[4];
      const Words scales = Words(quantize_group(weights[v], words)) >> 16;
      for (Index lane = 0; lane < min<Index>(kLanes, from.outputs - first); ++lane) {
        const uint32_t values[] = {words[0][lane], words[1][lane], words[2][lane], words[3][lane]};
        const uint16_t scale = scales[lane];
        std::memcpy(row_of(to.weight, expert, first + lane) + group * sizeof values, values, sizeof values);
        std::memcpy(row_of(to.scales, expert, first + lane) + group * sizeof scale, &scale, sizeof scale);
      }
    }
  }
}

}  // namespace

void quantize(const Matrix& from, const Unpacked& to, Threads& threads) {
  for (Index expert = 0; expert < from.experts; ++expert) {
    column_statistics(from, expert, to.means + expert * from.depth, to.deviations + expert * from.depth,
                      threads);
    threads.for_each(from.strips(), [&](Index strip) { quantize_strip(from, expert, strip, to); });
  }
}

}  // namespace nxgraph::NX_ISA
