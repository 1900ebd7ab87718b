#pragma once

#include <string>

#include "data/dataset.h"
#include "engine/core/host_tensor.h"
#include "engine/core/stored_form.h"
#include "models/classifier.h"

namespace soybean {

HostTensor gaussian(const Shape& shape, uint64_t seed);

/// A Gaussian matrix in 16 bits, or for int32 as NF4.
struct StoredSample {
  StoredForm form;
  /// The memory, which for NF4 has the shape of its words; and the matrix that it stands for.
  HostTensor stored;
  HostTensor values;

  StoredSample(const Shape& shape, ElementType type, uint64_t seed);
};

/// ‖found − expected‖ / ‖expected‖, or infinity where a value is NaN.
double relative_error(const std::vector<float>& found, const std::vector<double>& expected);

Model model_from(const std::string& yaml);
Model built_in_model(const std::string& name);

/// A chain of `depth` random small layers, with images first unless it is an MLP.
Model random_model(uint64_t seed, int depth);
/// `depth` random small layers on images, each reading any earlier ones, so that not all are series-parallel.
Model random_branched_model(uint64_t seed, int depth);

/// `size` Gaussian samples with random labels. Each read adds up to `noise` to each value.
std::unique_ptr<Dataset> gaussian_data(const Shape& sample, int64_t classes, int64_t size, float noise = 0);

}  // namespace soybean
