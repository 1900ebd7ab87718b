#pragma once

// The ops' GPU kernels. Include this once in a program, after a definition of `launch`.

#include "engine/device/cuda/launch.h"
#include "ops/activation/activation_body.h"
#include "ops/arithmetic/arithmetic_body.h"
#include "ops/batch_norm/batch_norm_body.h"
#include "ops/dropout/dropout_body.h"
#include "ops/flatten/flatten_body.h"
#include "ops/kernels/column_sums.h"
#include "ops/kernels/epilogue_body.h"
#include "ops/loss/cross_entropy_body.h"
#include "ops/lrn/lrn_body.h"
#include "ops/optimizer/optimizer_body.h"
#include "ops/pool/adaptive_pool_body.h"
#include "ops/pool/pool_body.h"
#include "ops/transpose/transpose_body.h"

namespace soybean {

SOYBEAN_LAUNCHABLE(AdamWBody);
SOYBEAN_LAUNCHABLE(AddBody);
SOYBEAN_LAUNCHABLE(ChannelSumBody<BatchNormWeightTerm>);
SOYBEAN_LAUNCHABLE(ChannelSumBody<PlainTerm>);
SOYBEAN_LAUNCHABLE(ChannelSumBody<ProductTerm>);
SOYBEAN_LAUNCHABLE(ChannelSumBody<SquaredDeviationTerm>);
SOYBEAN_LAUNCHABLE(ColumnSumBody);
SOYBEAN_LAUNCHABLE(CrossEntropyGradientBody);
SOYBEAN_LAUNCHABLE(UnaryBody<Clip>);
SOYBEAN_LAUNCHABLE(UnaryBody<LeakyRelu>);
SOYBEAN_LAUNCHABLE(UnaryBody<Sigmoid>);
SOYBEAN_LAUNCHABLE(UnaryBody<Tanh>);
SOYBEAN_LAUNCHABLE(UnaryGradientBody<Clip>);
SOYBEAN_LAUNCHABLE(UnaryGradientBody<LeakyRelu>);
SOYBEAN_LAUNCHABLE(UnaryGradientBody<Sigmoid>);
SOYBEAN_LAUNCHABLE(UnaryGradientBody<Tanh>);
SOYBEAN_LAUNCHABLE(DropoutBody);
SOYBEAN_LAUNCHABLE(EpilogueBody);
SOYBEAN_LAUNCHABLE(LabelRankBody);
SOYBEAN_LAUNCHABLE(LabelScoreBody);
SOYBEAN_LAUNCHABLE(LogSumExpBody);
SOYBEAN_LAUNCHABLE(LrnBody);
SOYBEAN_LAUNCHABLE(LrnGradientBody);
SOYBEAN_LAUNCHABLE(MomentumBody);
SOYBEAN_LAUNCHABLE(PerChannelBody<AffineTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<BatchNormGradientTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<BatchNormTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<FrozenBatchNormGradientTerm>);
SOYBEAN_LAUNCHABLE(PerChannelBody<ProductTerm>);
SOYBEAN_LAUNCHABLE(PermuteBody);
SOYBEAN_LAUNCHABLE(PlainSgdBody);
SOYBEAN_LAUNCHABLE(PoolBody);
SOYBEAN_LAUNCHABLE(PoolGradientBody);
SOYBEAN_LAUNCHABLE(RunningValueBody);
SOYBEAN_LAUNCHABLE(SampleLossBody);
SOYBEAN_LAUNCHABLE(TransposeBody);
SOYBEAN_LAUNCHABLE(WeightedRowsBody<AdaptivePoolGradientTaps>);
SOYBEAN_LAUNCHABLE(WeightedRowsBody<AdaptivePoolTaps>);

}  // namespace soybean
