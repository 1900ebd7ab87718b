#pragma once

#include "models/hugging_face/config.h"

namespace soybean {

// The models of transformers' classes of these names. Each throws InputError for a config that it cannot honour.

/// GPT2LMHeadModel
Architecture gpt2_architecture(TransformerConfig& config);

/// LlamaForCausalLM
Architecture llama_architecture(TransformerConfig& config);

/// ViTForImageClassification, or with `as_torchvision` its VisionTransformer, which is the same but for its names and
/// its fused projections. It sets the shape of a sample, `input`.
Architecture vit_architecture(TransformerConfig& config, std::optional<int64_t> classes, bool as_torchvision,
                              Shape& input);

/// The most blocks that one may have.
inline constexpr double kMostBlocks = 1024;

}  // namespace soybean
