#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/preprocessing.h"
#include "engine/comm/job.h"

namespace soybean {

/// What data is opened for.
struct DataRequest {
  /// The shape of the model's samples.
  Shape input;
  Preprocessing preprocessing = {};
  /// Whether the model came from a file whose own samples are [h, w, c], so that tensors may be too.
  bool channels_last = false;
  /// Whether a model that is only scored makes the training part needless, where there is a held-out one.
  bool held_out_only = false;
  bool skip_bad_images = false;
  /// Image files are checked by this many threads on each rank of the job, which all make the same calls.
  int threads = 1;
  std::shared_ptr<Job> job = std::make_shared<Job>();
};

struct DataParts {
  /// Either is null where the data has no such part.
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> held_out;
  /// The name of each label, if the data has names.
  std::vector<std::string> classes = {};
  /// Those of the held-out part, where it has names and the training part has none.
  std::vector<std::string> held_out_classes = {};
  /// For each image that was skipped, its file.
  std::vector<std::string> skipped = {};
  std::vector<std::string> warnings = {};

  void add_notes_of(const DataParts& other) {
    skipped.insert(skipped.end(), other.skipped.begin(), other.skipped.end());
    warnings.insert(warnings.end(), other.warnings.begin(), other.warnings.end());
  }
};

/// Opens any of the kinds below, by its content. It is checked now, with InputError for any fault.
DataParts open_data(const std::filesystem::path& path, const DataRequest& request);

/// Relabels `data`, whose labels are places in `own`, to the places of the same names in `known`. Throws InputError
/// if a sample's class is not among those, which belong to `owner`.
std::unique_ptr<Dataset> match_classes(std::unique_ptr<Dataset> data, const std::vector<std::string>& own,
                                       const std::vector<std::string>& known, std::string_view owner);

/// Makes `fraction` of each class of the training part the held-out part: the same samples every time.
void hold_out(DataParts& parts, double fraction);

/// IDX files as MNIST ships them, gzipped or not, or nothing if the folder has none. Files named with "t10k", "test"
/// or "val" are held out.
std::optional<DataParts> open_idx_folder(const std::filesystem::path& folder, const DataRequest& request);

/// CIFAR-10's binary batches, in the folder or in the one that its archive makes there; or nothing.
std::optional<DataParts> open_cifar_folder(const std::filesystem::path& folder, const DataRequest& request);

/// A folder of images for each class, or `train/` and `val/` of that form; or nothing if no such folder has images.
std::optional<DataParts> open_image_folder(const std::filesystem::path& folder, const DataRequest& request);

/// A safetensors file with `x` (F32, [N, ...input]), which is used as it is, and `y` (I64, [N]).
std::unique_ptr<Dataset> open_tensor_data(const std::filesystem::path& path, const Shape& input,
                                          bool channels_last = false);

}  // namespace soybean
