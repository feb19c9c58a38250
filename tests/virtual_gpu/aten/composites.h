#pragma once

// Operators for which no CPU kernel will do, written in terms of others.

#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>

#include <array>
#include <optional>
#include <tuple>

namespace virtual_gpu {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using TwoTensors = std::tuple<Tensor, Tensor>;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// The CPU's kernel would draw from the CPU's generator.
inline TwoTensors dropout(const Tensor& input, double probability, std::optional<bool> training) {
  if (training == false) return {input.clone(), at::ones_like(input, at::kBool)};
  const Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - probability);
  return {input.mul(mask).mul_(probability == 1 ? 0 : 1 / (1 - probability)), mask};
}

// Wherever the CPU would choose its fused attention, that stands in for CUDA's efficient attention.
inline int64_t chooseAttention(const Tensor& query, const Tensor& key, const Tensor& value,
                               const OptionalTensor& mask, double dropout, bool causal,
                               std::optional<double> scale, bool grouped) {
  const auto choice = static_cast<at::SDPBackend>(
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped));
  const bool fused = choice == at::SDPBackend::flash_attention;
  return static_cast<int64_t>(fused ? at::SDPBackend::efficient_attention : choice);
}

inline FourTensors attention(const Tensor& query, const Tensor& key, const Tensor& value,
                             const OptionalTensor& mask, bool /*keepsLogSumExp*/, double dropout,
                             bool causal, std::optional<double> scale) {
  const auto [output, logSumExp] = at::_scaled_dot_product_flash_attention_for_cpu(
      query, key, value, dropout, causal, mask, scale);
  return {output, logSumExp, at::empty({}, at::kLong), at::empty({}, at::kLong)};
}

inline FourTensors attentionBackward(const Tensor& gradient, const Tensor& query, const Tensor& key,
                                     const Tensor& value, const Tensor& mask, const Tensor& output,
                                     const Tensor& logSumExp, const Tensor& /*seed*/,
                                     const Tensor& /*offset*/, double dropout, std::array<bool, 4>,
                                     bool causal, std::optional<double> scale) {
  return std::tuple_cat(at::_scaled_dot_product_flash_attention_for_cpu_backward(
                            gradient, query, key, value, output, logSumExp, dropout, causal,
                            mask.defined() ? OptionalTensor(mask) : std::nullopt, scale),
                        std::tuple(Tensor()));
}

// The rest are the steps of SyncBatchNorm. Statistics have one value for each channel.

inline bool isGiven(const OptionalTensor& tensor) {
  return tensor.has_value() && tensor->defined();
}

inline Tensor byChannel(const Tensor& input) {
  return input.transpose(0, 1)
      .reshape({input.size(1), -1})
      .to(c10::promoteTypes(input.scalar_type(), at::kFloat));
}

inline Tensor spread(const Tensor& statistic, const Tensor& input) {
  at::DimVector sizes(input.dim() - 1, 1);
  sizes[0] = -1;
  return statistic.reshape(sizes);
}

inline TwoTensors batchNormStats(const Tensor& input, double epsilon) {
  const Tensor rows = byChannel(input);
  return {rows.mean(1), rows.var(1, /*unbiased=*/false).add_(epsilon).rsqrt_()};
}

inline TwoTensors batchNormGatherStats(const Tensor& /*input*/, const Tensor& means,
                                       const Tensor& inverseDeviations,
                                       const OptionalTensor& runningMean,
                                       const OptionalTensor& runningVariance, double momentum,
                                       double epsilon, const Tensor& counts) {
  const Tensor total = counts.sum().to(means.scalar_type());
  const Tensor shares = counts.reshape({-1, 1}).div(total);
  const Tensor mean = means.mul(shares).sum(0);
  const Tensor variances = inverseDeviations.pow(-2).sub_(epsilon);
  const Tensor variance = variances.add(means.sub(mean).square()).mul(shares).sum(0);
  if (isGiven(runningMean)) runningMean->mul_(1 - momentum).add_(mean, momentum);
  if (isGiven(runningVariance)) {
    runningVariance->mul_(1 - momentum).add_(variance.mul(total).div(total.sub(1)), momentum);
  }
  return {mean, variance.add(epsilon).rsqrt_()};
}

inline Tensor batchNormElements(const Tensor& input, const OptionalTensor& weight,
                                const OptionalTensor& bias, const Tensor& mean,
                                const Tensor& inverseDeviation, double /*epsilon*/) {
  const Tensor output = input.sub(spread(mean, input)).mul_(spread(inverseDeviation, input));
  if (isGiven(weight)) output.mul_(spread(*weight, input));
  if (isGiven(bias)) output.add_(spread(*bias, input));
  return output.to(input.scalar_type());
}

inline FourTensors batchNormBackwardSums(const Tensor& gradient, const Tensor& input,
                                         const Tensor& mean, const Tensor& inverseDeviation,
                                         const OptionalTensor& weight, bool /*forInput*/,
                                         bool forWeight, bool forBias) {
  const Tensor rows = byChannel(gradient);
  const Tensor sum = rows.sum(1);
  const Tensor centredSum = byChannel(input).sub(mean.unsqueeze(1)).mul_(rows).sum(1);
  const at::ScalarType type = isGiven(weight) ? weight->scalar_type() : sum.scalar_type();
  return {sum, centredSum, forWeight ? centredSum.mul(inverseDeviation).to(type) : Tensor(),
          forBias ? sum.clone().to(type) : Tensor()};
}

inline Tensor batchNormBackwardElements(const Tensor& gradient, const Tensor& input,
                                        const Tensor& mean, const Tensor& inverseDeviation,
                                        const OptionalTensor& weight, const Tensor& sum,
                                        const Tensor& centredSum, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = centredSum.div(total).mul_(inverseDeviation.square());
  const Tensor scale = isGiven(weight) ? inverseDeviation.mul(*weight) : inverseDeviation;
  return gradient.sub(spread(sum.div(total), input))
      .sub_(input.sub(spread(mean, input)).mul_(spread(slope, input)))
      .mul_(spread(scale, input))
      .to(input.scalar_type());
}

}  // namespace virtual_gpu
