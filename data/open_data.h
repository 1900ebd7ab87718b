#pragma once

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/fields.h"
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
  enum class Parts {
    Both,
    Training,  ///< Any held-out part will be replaced.
    Scored,    ///< The held-out part; the training part only if there is none.
  };
  /// The parts that are needed. Others may be opened too.
  Parts parts = Parts::Both;
  enum class Answers {
    Labels,
    Numbers,
    Chances,  ///< Numbers from 0 to 1, or else labels.
    None,
  };
  /// The kind of answer that the samples must have, and for numbers their shape. Only a vector's shape may differ.
  Answers answers = Answers::Labels;
  Shape output = {};
  /// The classes' names, where they are known. They tell a class's folder from one that an archive has added.
  std::vector<std::string> known_classes = {};
  bool skip_bad_images = false;
  /// Image files are checked by this many threads on each rank of the job, which all make the same calls.
  int threads = 1;
  std::shared_ptr<Job> job = std::make_shared<Job>();

  struct Tokens {
    int64_t vocabulary = 0;
    int64_t positions = 0;
    /// The length of the rows that a stream is cut into. If the user gave it, no stored row may be longer.
    int64_t context = 0;
    bool context_is_given = false;
  };
  /// Set for a language model.
  std::optional<Tokens> tokens = {};
  /// The inputs of any other model that takes fields in place of samples.
  std::vector<Field> fields = {};
};

struct DataParts {
  /// Either is null where the data has no such part.
  std::unique_ptr<Dataset> train;
  std::unique_ptr<Dataset> held_out;
  /// The name of each label, if the data has names.
  std::vector<std::string> classes = {};
  /// The held-out part's class names, where it has names and the training part has none.
  std::vector<std::string> held_out_classes = {};
  /// For each image that was skipped, its file.
  std::vector<std::string> skipped = {};
  std::vector<std::string> warnings = {};

  /// Whether the held-out part is the data's test split.
  bool is_test = false;
  /// For tokens: the longest of the rows, and whether a mask hides any of them.
  int64_t row_length = 0;
  bool is_padded = false;

  const char* held_out_name() const { return is_test ? "test" : "validation"; }
  void add_notes_of(const DataParts& other) {
    row_length = std::max(row_length, other.row_length);
    is_padded = is_padded || other.is_padded;
    skipped.insert(skipped.end(), other.skipped.begin(), other.skipped.end());
    warnings.insert(warnings.end(), other.warnings.begin(), other.warnings.end());
  }
};

/// Opens any of the kinds in data/formats, by its content. It is checked now, with InputError for any fault.
DataParts open_data(const std::filesystem::path& path, const DataRequest& request);

/// The whole number that each name is, or nothing unless all are different ones.
std::vector<int64_t> numbers_in(const std::vector<std::string>& names);

/// Relabels `data`, whose labels are indices into `own`, with the indices of the same names in `known`. Throws
/// InputError if a sample's class is not in `known`, which belongs to `owner`. A label with no name goes by its number,
/// if `known` has all those numbers as names. Named targets are put in the order of `known`.
std::unique_ptr<Dataset> match_classes(std::unique_ptr<Dataset> data, const std::vector<std::string>& own,
                                       const std::vector<std::string>& known, std::string_view owner);

/// Makes `fraction` of each class of the training part the held-out part: the same samples every time.
void hold_out(DataParts& parts, double fraction);

}  // namespace soybean
