#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "data/safetensors.h"

namespace soybean {

/// What a file says of an entry that is only a box of a tensor.
struct PieceNote {
  std::string tensor;
  /// The whole tensor's shape, and the index in it of the box's first element.
  Shape shape;
  Shape start;
};

/// The key in a file's metadata for those notes, and its value for notes by the entries' names.
inline constexpr const char* kPiecesKey = "pieces";
std::string format_pieces(const std::map<std::string, PieceNote>& notes);

/// The tensors in a checkpoint's files, whether they lie there whole or in pieces.
class CheckpointTensors {
 public:
  struct Entry {
    std::string dtype;
    Shape shape;
  };

  CheckpointTensors() = default;
  /// Throws InputError unless the files have each element of each tensor once.
  explicit CheckpointTensors(std::vector<SafetensorsFile> files);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  /// Copies a whole tensor in its stored type.
  void read_bytes(const std::string& name, std::span<std::byte> bytes) const;
  /// A whole F32 tensor.
  HostTensor read(const std::string& name) const;
  /// A box of an F32 tensor, for which only the pieces that meet it are read. A scalar counts as a vector of one.
  HostTensor read(const std::string& name, const Box& box) const;

 private:
  struct Piece {
    Shape start;
    SafetensorsFile::Entry stored;

    Box box() const;
  };

  void add(const std::string& name, const Shape& shape, Piece piece);

  std::vector<SafetensorsFile> files_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::vector<Piece>> pieces_;
};

}  // namespace soybean
