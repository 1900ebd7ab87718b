#include "engine/program/memory_plan.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace soybean {
namespace {

constexpr int kNever = -1;

/// When a buffer is in use, as positions in the list of instructions.
struct Life {
  int first = kNever;
  bool starts_in_transfer = false;
  int last = kNever;
  int last_transfer = kNever;
  /// From here on, the compute lane knows that the transfer lane has finished with it.
  int released = 0;

  bool ends_before(const Life& later) const {
    return last < later.first && (later.starts_in_transfer || released <= later.first);
  }
};

/// Sets each wait to the latest instruction of the other lane that uses the same memory, where either writes it.
/// Memory is divided into `place_count` segments, of which buffer b covers `places[b]`.
void order_lanes(DeviceProgram& program, const std::vector<Range>& places, size_t place_count) {
  struct Latest {
    int use = kNever;
    int write = kNever;
  };
  std::vector<std::array<Latest, 2>> latest(place_count);
  std::array<int, 2> waited = {kNever, kNever};
  for (int at = 0; at < std::ssize(program.instructions); ++at) {
    Instruction& instruction = program.instructions[at];
    const size_t lane = instruction.lane == Lane::Transfer ? 1 : 0;
    int wait = kNever;
    instruction.for_each_operand([&](Address address, bool written) {
      for (int64_t place = places[address.buffer].begin; place < places[address.buffer].end; ++place) {
        wait = std::max(wait, written ? latest[place][1 - lane].use : latest[place][1 - lane].write);
        latest[place][lane].use = at;
        if (written) latest[place][lane].write = at;
      }
    });
    instruction.wait = wait > waited[lane] ? wait : kNever;
    waited[lane] = std::max(waited[lane], wait);
  }
}

void order_by_addresses(DeviceProgram& program) {
  using Edge = std::pair<Region, int64_t>;
  std::vector<Edge> edges;
  for (const Buffer& buffer : program.buffers) {
    edges.emplace_back(buffer.region, buffer.offset);
    edges.emplace_back(buffer.region, buffer.offset + buffer.bytes());
  }
  std::sort(edges.begin(), edges.end());
  edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
  const auto place = [&](Edge edge) { return std::lower_bound(edges.begin(), edges.end(), edge) - edges.begin(); };
  std::vector<Range> places;
  for (const Buffer& buffer : program.buffers) {
    places.push_back({place({buffer.region, buffer.offset}), place({buffer.region, buffer.offset + buffer.bytes()})});
  }
  order_lanes(program, places, edges.size());
}

std::vector<Life> find_lives(const DeviceProgram& program) {
  const auto end = static_cast<int>(program.instructions.size());
  std::vector<Life> lives(program.buffers.size());
  std::vector<int> joined_at(end, end + 1);
  int joined = 0;
  for (int at = 0; at < end; ++at) {
    const Instruction& instruction = program.instructions[at];
    const bool transfer = instruction.lane == Lane::Transfer;
    while (!transfer && joined <= instruction.wait) joined_at[joined++] = at;
    instruction.for_each_operand([&](Address address, bool /*written*/) {
      Life& life = lives[address.buffer];
      if (life.first == kNever) life = {at, transfer};
      life.last = at;
      if (transfer) life.last_transfer = at;
    });
  }
  for (Life& life : lives) life.released = life.last_transfer == kNever ? 0 : joined_at[life.last_transfer];
  for (const auto* placements : {&program.results, &program.kept}) {
    for (const Placement& placement : *placements) {
      if (placement.data.buffer >= 0) lives[placement.data.buffer].last = end;
    }
  }
  return lives;
}

/// For each buffer, the one whose memory it takes over, or itself. That one's life grows to cover both.
std::vector<int> share_in_place(const DeviceProgram& program, std::vector<Life>& lives) {
  std::vector<int> owners(program.buffers.size());
  std::iota(owners.begin(), owners.end(), 0);
  for (int at = 0; at < std::ssize(program.instructions); ++at) {
    const auto* compute = std::get_if<Compute>(&program.instructions[at].action);
    if (compute == nullptr) continue;
    for (size_t i = 0; i < compute->in_place.size(); ++i) {
      if (compute->in_place[i] < 0) continue;
      const int output = compute->outputs[i].buffer;
      const int input = owners[compute->inputs[compute->in_place[i]].buffer];
      Life& life = lives[input];
      if (program.buffers[input].region != Region::Scratch || life.last != at || life.released > at ||
          program.buffers[input].count != program.buffers[output].count ||
          program.buffers[input].type != program.buffers[output].type) {
        continue;
      }
      owners[output] = input;
      life.last = lives[output].last;
      life.released = lives[output].released;
    }
  }
  return owners;
}

/// The buffers that have their offsets, in order of offset. The list is kept in pieces, so that adding a buffer moves
/// few others, and so that a search passes over a piece whose buffers all live at other times.
class TakenPlaces {
 public:
  /// The offset of the lowest gap that fits, among the buffers that live at the same time.
  int64_t lowest_gap(int64_t bytes, const Life& life) const {
    int64_t offset = 0;
    for (const Piece& piece : pieces_) {
      if (piece.end <= offset || piece.all.ends_before(life) || life.ends_before(piece.all)) continue;
      for (const Taken& other : piece.taken) {
        if (other.bytes.begin >= offset + bytes) return offset;
        if (!other.life.ends_before(life) && !life.ends_before(other.life)) offset = std::max(offset, other.bytes.end);
      }
    }
    return offset;
  }

  void add(Range bytes, const Life& life) {
    constexpr int64_t kMostInPiece = 128;
    const auto begin_of = [](const Taken& taken) { return taken.bytes.begin; };
    auto piece = std::ranges::upper_bound(pieces_.begin() + 1, pieces_.end(), bytes.begin, {},
                                          [&](const Piece& own) { return begin_of(own.taken.front()); }) -
                 1;
    piece->cover(
        *piece->taken.insert(std::ranges::upper_bound(piece->taken, bytes.begin, {}, begin_of), {bytes, life}));
    if (std::ssize(piece->taken) < kMostInPiece) return;
    const std::vector<Taken> all = std::exchange(*piece, {}).taken;
    piece = pieces_.emplace(piece);
    for (int64_t i = 0; i < kMostInPiece; ++i) {
      Piece& half = piece[2 * i / kMostInPiece];
      half.cover(half.taken.emplace_back(all[i]));
    }
  }

 private:
  struct Taken {
    Range bytes;
    Life life;
  };
  struct Piece {
    std::vector<Taken> taken;
    /// A life that spans those of the piece's buffers, and the end of their bytes.
    Life all = {std::numeric_limits<int>::max()};
    int64_t end = 0;

    void cover(const Taken& one) {
      all = {std::min(all.first, one.life.first), false, std::max(all.last, one.life.last), kNever,
             std::max(all.released, one.life.released)};
      end = std::max(end, one.bytes.end);
    }
  };

  std::vector<Piece> pieces_ = std::vector<Piece>(1);
};

/// Gives the scratch buffers their offsets: the largest first, each in the lowest gap.
void place_scratch(std::vector<Buffer>& buffers, const std::vector<Life>& lives, const std::vector<int>& owners) {
  std::vector<int> order;
  for (int id = 0; id < std::ssize(buffers); ++id) {
    if (buffers[id].region == Region::Scratch && owners[id] == id && buffers[id].count > 0) order.push_back(id);
  }
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return buffers[a].count * element_bytes(buffers[a].type) > buffers[b].count * element_bytes(buffers[b].type);
  });
  TakenPlaces taken;
  for (const int id : order) {
    buffers[id].offset = taken.lowest_gap(buffers[id].bytes(), lives[id]);
    taken.add({buffers[id].offset, buffers[id].offset + buffers[id].bytes()}, lives[id]);
  }
  for (size_t id = 0; id < buffers.size(); ++id) buffers[id].offset = buffers[owners[id]].offset;
}

void place_in_order(std::vector<Buffer>& buffers, Region region) {
  int64_t offset = 0;
  for (Buffer& buffer : buffers) {
    if (buffer.region != region) continue;
    buffer.offset = offset;
    offset += buffer.bytes();
  }
}

}  // namespace

void order_by_buffers(DeviceProgram& program) {
  std::vector<Range> places;
  for (int64_t buffer = 0; buffer < std::ssize(program.buffers); ++buffer) places.push_back({buffer, buffer + 1});
  order_lanes(program, places, places.size());
}

void place_buffers(DeviceProgram& program) {
  std::vector<Life> lives = find_lives(program);
  const std::vector<int> owners = share_in_place(program, lives);
  place_scratch(program.buffers, lives, owners);
  for (const Region region : {Region::Persistent, Region::Input, Region::Accumulators})
    place_in_order(program.buffers, region);
}

void plan_memory(DeviceProgram& program) {
  place_buffers(program);
  order_by_addresses(program);
}

}  // namespace soybean
