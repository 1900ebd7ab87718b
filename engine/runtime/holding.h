#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/program/program.h"

namespace soybean {

/// A parameter or an optimizer's state in the devices' memory, tiled in one way.
struct Holding {
  /// One worker's part, as a Placement describes it.
  struct Part {
    Box box;
    std::optional<Range> part;

    int64_t count() const { return part ? part->size() : box.volume(); }
    bool operator==(const Part&) const = default;
  };

  /// A parameter's master (engine/program/program.h) has the parameter's name here.
  std::string name;
  Shape shape;
  ElementType type = ElementType::Float32;
  /// Two holdings of one program never share memory, though a master may lie as its parameter does elsewhere.
  bool is_master = false;
  /// Each worker's part, and its memory. Only this rank's workers have memory.
  std::vector<Part> parts = {};
  std::vector<std::shared_ptr<std::byte>> memory = {};
  /// Whether it has the tensor's latest values.
  bool is_current = false;
  /// How many programs use it.
  int users = 0;
  /// Whether no program writes it.
  bool is_frozen = false;
  /// By worker, the one whose memory it uses; empty if each has its own.
  std::vector<int> lenders = {};
  /// By worker, its part in the memory of whoever gave the values, which then stands in for `memory`; or empty.
  std::vector<std::byte*> in_place = {};

  bool lies_like(const Holding& other) const {
    return shape == other.shape && type == other.type && is_master == other.is_master && is_frozen == other.is_frozen &&
           parts == other.parts;
  }
  bool is_exact() const { return type == ElementType::Float32; }
  ElementPointer tile(int worker) const { return {in_place.empty() ? memory[worker].get() : in_place[worker], type}; }
  int64_t bytes(int worker) const {
    return borrows(worker) ? 0 : round_up(parts[worker].count() * element_bytes(type), kAlignment);
  }
  bool borrows(int worker) const { return !lenders.empty() && lenders[worker] != worker; }
  /// If it is frozen, has the workers of a rank, which has so many, keep just one copy of each tile between them.
  void share_copies(int workers_in_rank);

  /// Copies a worker's part out of the whole tensor, which is row-major.
  void take_part(int worker, const float* whole, float* values) const;
  void put_part(int worker, const float* values, float* whole) const;
  /// Where a worker's part starts in the whole tensor, if it is one run of that and of its type.
  std::optional<int64_t> run_of(int worker) const;
  /// Each worker's part within the `whole` tensor, or nothing unless it is frozen and all of `workers` can read it
  /// there.
  std::vector<std::byte*> places_in(ConstElementPointer whole, Range workers) const;
  /// Those of `workers` that have any elements, less any that has only a copy of an earlier one's.
  std::vector<int> distinct(Range workers) const;
  bool is_whole_on(Range workers) const;
};

/// What a program keeps from step to step.
struct KeptTensor {
  /// The holding that the program needs, without memory.
  Holding wanted;
  /// By worker, the program's buffer for the tensor, or -1.
  std::vector<int> buffers;
  bool is_written = false;
};

std::vector<KeptTensor> kept_tensors(const Program& program);

}  // namespace soybean
