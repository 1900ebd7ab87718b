#include "train/classifier/choose_classes.h"

#include <algorithm>
#include <set>

#include "ops/loss/cross_entropy.h"

namespace soybean {

int64_t classes_of(const DataParts& data) {
  if (!data.classes.empty()) return std::ssize(data.classes);
  return std::max(count_classes(*data.train, kMaxClasses),
                  data.held_out ? count_classes(*data.held_out, kMaxClasses) : 0);
}

void adopt_classes(DataParts& data, const std::vector<std::string>& stored, bool strict) {
  const std::set<std::string> known(stored.begin(), stored.end());
  const auto other = std::find_if(data.classes.begin(), data.classes.end(),
                                  [&](const std::string& name) { return !known.contains(name); });
  if (stored.empty() || (other != data.classes.end() && !strict)) return;
  if (other != data.classes.end()) {
    throw InputError(
        "{} has the class '{}', which the weights lack. Pass --classes auto to train them on the data's own classes.",
        data.train->source(), *other);
  }
  for (std::unique_ptr<Dataset>* part : {&data.train, &data.held_out}) {
    if (*part) *part = match_classes(std::move(*part), data.classes, stored, "the weights");
  }
  data.classes = stored;
}

void check_classes(const DataChoice& choice, DataParts& data, int64_t outputs) {
  const int64_t named = std::ssize(data.classes);
  const std::string counts = fmt::format("{} has {} classes, and the model {}. Pass --classes auto to make them equal.",
                                         choice.data, named, outputs);
  if (named > outputs) throw InputError("{}", counts);
  if (named > 0 && named < outputs) data.warnings.push_back(counts);
  if (named == 1)
    data.warnings.push_back(
        fmt::format("{} has only the class '{}', so there is nothing to learn", choice.data, data.classes[0]));
  const int64_t held_out_named = std::ssize(data.held_out_classes);
  if (named == 0 && held_out_named > 0 && held_out_named != outputs) {
    throw InputError(
        "{} has {} classes, and the model {}, and nothing says which is which. Give --val a folder for every class.",
        *choice.val, held_out_named, outputs);
  }
  if (data.held_out)
    data.held_out = match_classes(std::move(data.held_out), data.held_out_classes, data.classes, "the weights");
  check_labels(*data.train, outputs);
  if (data.held_out) check_labels(*data.held_out, outputs);
}

}  // namespace soybean
