#include "train/state_writer.h"

#include <array>
#include <optional>
#include <utility>

#include "engine/device/host.h"
#include "train/checkpoint_parts.h"
#include "train/checkpoint_tensors.h"

namespace soybean {
namespace {

/// Touching new pages takes several times as long as the copy itself. So much is enough for adapters.
constexpr int64_t kMostSpareBytes = int64_t{256} << 20U;

}  // namespace

StateWriter::StateWriter(std::filesystem::path path, Layout layout, SavedTensors tensors, StateStore* store, Job& job)
    : path_(std::move(path)), layout_(layout), tensors_(std::move(tensors)), store_(store), job_(job) {
  if (layout_ == Layout::Parts) id_ = begin_parts(path_, job_);
  for (const auto& [name, shape] : tensors_.contents.shapes) {
    if (layout_ == Layout::Parts) {
      boxes_[name] = store_->own_pieces(source_of(name));
    } else {
      ungathered_.insert(name);
    }
  }
}

std::string StateWriter::source_of(const std::string& name) const {
  return tensors_.sources.contains(name) ? tensors_.sources.at(name) : name;
}

bool StateWriter::copy_values(StateWriter* earlier) {
  SOYBEAN_ASSERT(layout_ == Layout::Parts);
  int64_t bytes = 0;
  for (const auto& [name, boxes] : boxes_) {
    for (const Box& box : boxes) bytes += box.volume() * kElementBytes;
  }
  // The ranks of a machine leave half of its free memory to the steps that go on meanwhile.
  const bool fits = 2 * bytes * job_.neighbours().size() <= available_memory();
  if (std::ranges::count(job_.all_gather(fits ? "yes" : "no", "beginning a checkpoint"), "no") > 0) return false;
  for (const auto& [name, boxes] : boxes_) {
    std::vector<HostTensor> spare = earlier != nullptr ? std::move(earlier->values_[name]) : std::vector<HostTensor>();
    values_[name] = store_->read_own_pieces(source_of(name), std::move(spare));
  }
  keeps_values_ = bytes <= kMostSpareBytes;
  store_ = nullptr;
  return true;
}

SafetensorsContents StateWriter::own_contents() {
  SafetensorsContents own = job_.leads() ? std::move(tensors_.contents) : SafetensorsContents{tensors_.contents.shapes};
  if (layout_ == Layout::OneFile) {
    for (const auto& [name, shape] : own.shapes) items_[name] = {name};
    return own;
  }
  std::map<std::string, PieceNote> notes;
  for (const auto& [name, shape] : std::exchange(own.shapes, {})) {
    const std::vector<Box>& boxes = boxes_.at(name);
    for (size_t piece = 0; piece < boxes.size(); ++piece) {
      const Box& box = boxes[piece];
      const bool is_whole = box.volume() == volume(shape);
      const std::string key = is_whole ? name : name + to_string(box);
      items_[key] = {name, piece};
      own.shapes[key] = is_whole ? shape : box.shape();
      if (is_whole) continue;
      PieceNote& note = notes[key] = {name, shape, {}};
      for (int dim = 0; dim < box.rank(); ++dim) note.start.push_back(box[dim].begin);
    }
  }
  own.checksum = true;
  own.metadata["format_version"] = std::to_string(kPartsVersion);
  own.metadata[kPiecesKey] = format_pieces(notes);
  std::vector<std::string> parts;
  for (int rank = 1; rank < job_.size(); ++rank) parts.push_back(part_path(path_, id_, rank).filename());
  if (job_.leads()) own.metadata[kPartsKey] = format_names(parts);
  return own;
}

HostTensor StateWriter::take(const Item& item) {
  const std::string& name = item.name;
  if (!values_.contains(name)) {
    is_reading_ = true;
    if (ungathered_.erase(name) > 0) {
      values_[name].push_back(store_->read(source_of(name)));
    } else {
      values_[name] = store_->read_own_pieces(source_of(name));
    }
    is_reading_ = false;
  }
  HostTensor& copied = values_.at(name).at(item.piece);
  HostTensor value = keeps_values_ ? HostTensor(copied) : std::move(copied);
  if (tensors_.constants.contains(name) || value.is_finite()) return value;
  throw Diverged("'{}' holds NaN or infinity after the last step, so {}", name, tensors_.if_diverged);
}

std::string StateWriter::pass_fault(MessageRequest::Way way, int rank, const std::string& fault) {
  std::array<char, 2048> text{};
  fault.copy(text.data(), text.size() - 1);
  job_.pass({way, rank, kCheckpointTag, text.data(), std::ssize(text)}, "writing " + path_.filename().string());
  return text.data();
}

std::string StateWriter::hear_others() {
  std::string first;
  for (int rank = 1; rank < job_.size(); ++rank) {
    std::string fault = pass_fault(MessageRequest::Way::In, rank);
    if (std::error_code ignored; fault.empty() && !id_.empty() && !exists(part_path(path_, id_, rank), ignored))
      fault = fmt::format("its part {} is gone; is another run saving there?", part_path(path_, id_, rank).string());
    if (first.empty() && !fault.empty()) first = fmt::format("{}: {}", job_.name(rank), fault);
  }
  return first;
}

void StateWriter::write() {
  const bool tidies = layout_ == Layout::Parts && job_.leads();
  if (tidies) remove_unused_parts(path_, id_);
  const SafetensorsContents contents = own_contents();
  const auto read = [&](const std::string& key) {
    HostTensor value = take(items_.at(key));
    SOYBEAN_ASSERT(std::ssize(value.values) == volume(contents.shapes.at(key)));
    value.shape = contents.shapes.at(key);
    return value;
  };
  bool has_heard = false;
  const auto await_others = [&] {
    has_heard = true;
    if (const std::string fault = hear_others(); !fault.empty()) throw RunError("{}", fault);
  };

  std::string fault;
  try {
    if (job_.leads()) {
      write_safetensors(path_, contents, read, await_others);
    } else if (layout_ == Layout::Parts) {
      write_safetensors(part_path(path_, id_, job_.rank()), contents, read);
    }
  } catch (const RunError& error) {
    if (is_reading_ || job_.size() == 1 || job_.has_stalled()) throw;
    fault = error.what();
  }
  // The other ranks send every tensor, even if the leader has failed, and then wait to hear how it went. One that went
  // ahead might end the job, or read the file, while the leader is still writing.
  for (const std::string& name : ungathered_) store_->read(source_of(name));
  if (job_.leads()) {
    if (!has_heard) hear_others();
    if (tidies) remove_unused_parts(path_);
    for (int rank = 1; rank < job_.size(); ++rank) pass_fault(MessageRequest::Way::Out, rank, fault);
  } else {
    pass_fault(MessageRequest::Way::Out, 0, fault);
    fault = pass_fault(MessageRequest::Way::In, 0);
  }
  if (!fault.empty()) throw RunError("{}", fault);
}

}  // namespace soybean
