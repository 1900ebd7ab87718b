#include "train/checkpoint_tensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/core/error.h"

namespace soybean {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PieceNote, tensor, shape, start)

namespace {

std::map<std::string, PieceNote> piece_notes_of(const SafetensorsFile& file) {
  if (!file.metadata().contains(kPiecesKey)) return {};
  try {
    return nlohmann::json::parse(file.metadata().at(kPiecesKey));
  } catch (const nlohmann::json::exception& error) {
    throw InputError("the '{}' of {} cannot be read ({})", kPiecesKey, file.path(), error.what());
  }
}

bool is_within(const PieceNote& note, const Shape& extents) {
  const size_t rank = extents.size();
  if (rank == 0 || rank > kMaxDims || note.shape.size() != rank || note.start.size() != rank) return false;
  for (size_t dim = 0; dim < rank; ++dim) {
    if (note.start[dim] < 0 || note.shape[dim] < extents[dim] || note.start[dim] > note.shape[dim] - extents[dim])
      return false;
  }
  return true;
}

/// `part` in the indices of a tensor that is just the box `outer`.
Box within(const Box& outer, const Box& part) {
  Box moved = Box::of_rank(part.rank(), StorageOrder::RowMajor);
  for (int dim = 0; dim < part.rank(); ++dim)
    moved[dim] = {part[dim].begin - outer[dim].begin, part[dim].end - outer[dim].begin};
  return moved;
}

}  // namespace

std::string format_pieces(const std::map<std::string, PieceNote>& notes) { return nlohmann::json(notes).dump(); }

Box CheckpointTensors::Piece::box() const {
  Box box(stored.shape.empty() ? Shape{1} : stored.shape, StorageOrder::RowMajor);
  for (int dim = 0; dim < std::ssize(start); ++dim) box[dim] = {start[dim], start[dim] + stored.shape[dim]};
  return box;
}

CheckpointTensors::CheckpointTensors(std::vector<SafetensorsFile> files) : files_(std::move(files)) {
  for (const SafetensorsFile& file : files_) {
    const std::map<std::string, PieceNote> notes = piece_notes_of(file);
    for (const auto& [name, stored] : file.entries()) {
      const auto note = notes.find(name);
      if (note == notes.end()) {
        add(name, stored.shape, {{}, stored});
      } else if (stored.dtype == "F32" && is_within(note->second, stored.shape)) {
        add(note->second.tensor, note->second.shape, {note->second.start, stored});
      } else {
        throw InputError("'{}' in {} is no piece of its tensor", name, file.path());
      }
    }
  }
  for (const auto& [name, entry] : entries_) {
    int64_t count = 0;
    for (const Piece& piece : pieces_.at(name)) count += volume(piece.stored.shape);
    if (count != volume(entry.shape)) throw InputError("it has only a part of '{}'", name);
  }
}

void CheckpointTensors::add(const std::string& name, const Shape& shape, Piece piece) {
  const Entry& entry = entries_.try_emplace(name, Entry{piece.stored.dtype, shape}).first->second;
  std::vector<Piece>& pieces = pieces_[name];
  const auto meets = [&](const Piece& other) {
    return piece.start.empty() || other.start.empty() || !intersect(piece.box(), other.box()).empty();
  };
  if (entry.shape != shape || std::ranges::any_of(pieces, meets))
    throw InputError("the pieces of '{}' do not fit together", name);
  pieces.push_back(std::move(piece));
}

void CheckpointTensors::read_bytes(const std::string& name, std::span<std::byte> bytes) const {
  const std::vector<Piece>& pieces = pieces_.at(name);
  if (pieces.size() == 1) return void(std::copy_n(pieces.front().stored.data, bytes.size(), bytes.data()));
  const HostTensor whole = read(name, Box(entries_.at(name).shape, StorageOrder::RowMajor));
  SOYBEAN_ASSERT(bytes.size() == whole.values.size() * sizeof(float));
  std::ranges::copy(std::as_bytes(std::span(whole.values)), bytes.data());
}

HostTensor CheckpointTensors::read(const std::string& name) const {
  SOYBEAN_ASSERT(entries_.at(name).dtype == "F32");
  HostTensor whole(entries_.at(name).shape);
  read_bytes(name, std::as_writable_bytes(std::span(whole.values)));
  return whole;
}

HostTensor CheckpointTensors::read(const std::string& name, const Box& box) const {
  SOYBEAN_ASSERT(entries_.at(name).dtype == "F32");
  HostTensor values(box.shape());
  for (const Piece& piece : pieces_.at(name)) {
    const Box stored = piece.box();
    const Box common = intersect(stored, box);
    if (common.empty()) continue;
    std::vector<float> tile(common.volume());
    TensorView(stored.shape(), ConstElementPointer(piece.stored.data, ElementType::Float32))
        .read_tile(within(stored, common), ElementPointer(tile.data()));
    values.write_tile(within(box, common), tile.data());
  }
  return values;
}

}  // namespace soybean
