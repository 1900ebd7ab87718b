#include "train/classifier/choose_data.h"

#include "engine/core/log.h"
#include "engine/core/text.h"
#include "train/classifier/agreement.h"

namespace soybean {

DataRequest choose_data_request(const DataChoice& choice, const Devices& devices, const Model& model) {
  return {model.input,
          model.preprocessing,
          model.imported && model.imported->channels_last,
          false,
          choice.skip_bad_images,
          choice.loader_threads > 0 ? choice.loader_threads : devices.cores(),
          devices.shared_job()};
}

DataParts choose_data(const DataChoice& choice, const DataRequest& request) {
  if (choice.val == kSynthetic)
    throw InputError("--val synthetic: held-out data must have an end; give a file or folder");
  DataParts parts;
  if (choice.data != kSynthetic) parts = open_data(choice.data, request);
  if (choice.data != kSynthetic && !parts.train && !request.held_out_only) {
    throw InputError("{} holds only test files; give it as --val, and training data as --data", choice.data);
  }
  if (choice.val_fraction) {
    if (!parts.train)
      throw InputError("--val-fraction needs real data to hold a part of; give a file or folder as --data");
    hold_out(parts, *choice.val_fraction);
  }
  if (choice.val) {
    DataRequest scored = request;
    scored.held_out_only = true;
    DataParts val = open_data(*choice.val, scored);
    parts.held_out =
        match_classes(std::move(val.held_out ? val.held_out : val.train), val.classes, parts.classes, choice.data);
    if (parts.classes.empty()) parts.held_out_classes = val.classes;
    parts.add_notes_of(val);
  }
  agree_on_data(*request.job, parts.train.get());
  agree_on_data(*request.job, parts.held_out.get());
  return parts;
}

void report_data(const DataParts& data) {
  for (const std::string& warning : data.warnings) log_warning(warning);
  if (!data.skipped.empty())
    log_warning(fmt::format("skipped {}: {}", plural(std::ssize(data.skipped), "bad image"), join_some(data.skipped)));
}

}  // namespace soybean
