// Within a chunk, with S the state at its start, G = exp(the sum of the decays so far) and D[i, j] = G[i] / G[j]:
//
//     A = the part of K Kᵀ * D below the diagonal          P = the part of Q Kᵀ * D up to the diagonal
//     U = (1 + beta A)⁻¹ beta (V - G K S)                  O = G Q S + P U
//     the next S = G[last] S + (D[last] K)ᵀ U
//
// This is the chunked form of Yang, Kautz and Hatamizadeh (2024).

#include "ops/scan/scan_kernel.h"

#include "engine/core/stream.h"
#include "ops/scan/scan_body.h"

namespace soybean {
namespace {

struct ScanShape : ScanKind {
  int64_t length;
  int64_t heads;
  int64_t lanes;
  int64_t keys;
  int64_t values;

  ScanShape(const ScanKind& kind, const Tile& tile)
      : ScanKind(kind),
        length(tile.inputs[3].size(1)),
        heads(tile.inputs[3].size(2)),
        lanes(tile.inputs[3].size(0) * heads),
        keys(tile.input_shapes[0][2] / tile.input_shapes[3][2]),
        values(tile.input_shapes[2][2] / tile.input_shapes[3][2]) {}

  int64_t chunks() const { return divide_up(length, chunk); }
};

/// A dense matrix for each lane.
struct LaneMatrices {
  WorkspaceLayout::Region region;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;

  LaneMatrices t() const { return {region, columns, rows, true}; }
};

struct ScanBuffers {
  WorkspaceLayout layout;
  WorkspaceLayout::Region tables, state_dots;
  LaneMatrices q, k, like_k, v, like_v, u, p, a, inverse, state;
  /// Only for the gradient. `reading` and `writing` are the gradients that k has from those two uses of the state.
  LaneMatrices dy, du, db, dq, reading, writing, pairs, dstate;

  ScanBuffers(const ScanShape& shape, int64_t lanes) {
    const auto add = [&](int64_t rows, int64_t columns, auto&... all) {
      ((all = LaneMatrices{layout.add(lanes * rows * columns), rows, columns}), ...);
    };
    tables = layout.add(ScanChunk::kTables * lanes * shape.chunk);
    state_dots = layout.add(lanes);
    add(shape.chunk, shape.keys, q, k, like_k);
    add(shape.chunk, shape.values, v, like_v, u);
    add(shape.chunk, shape.chunk, p, a, inverse);
    add(shape.keys, shape.values, state);
    if (!shape.has_beta) u = v;
    if (!shape.is_gradient) return;
    add(shape.chunk, shape.values, dy, du, db);
    add(shape.chunk, shape.keys, dq, reading, writing);
    add(shape.chunk, shape.chunk, pairs);
    add(shape.keys, shape.values, dstate);
  }
};

/// Takes some lanes through all their chunks.
class ScanPass {
 public:
  ScanPass(const ScanShape& shape, const ScanBuffers& buffers, Range lanes, Loops loops, const KernelArgs& args)
      : shape_(shape),
        b_(buffers),
        lanes_(lanes.size()),
        area_(shape.keys * shape.values),
        loops_(loops),
        args_(args),
        chunk_{buffers.tables.in(args), lanes_ * shape.chunk, shape.chunk, 0, shape.length, shape.heads, lanes.begin} {}

  void forward() {
    clear(b_.state);
    for (int64_t number = 0; number < shape_.chunks(); ++number) {
      prepare(number);
      scale(b_.like_k, FromStart, b_.q);
      multiply(b_.like_v, b_.like_k, b_.state);
      multiply(b_.like_v, b_.p, b_.u, kAdds);
      copy_out(0, b_.like_v);
      scale(b_.like_k, ToEnd, b_.k);
      copy_state(at(b_.state), area_, FromStart, at(b_.state), area_);
      multiply(b_.state, b_.like_k.t(), b_.u, kAdds);
      copy_state(args_.outputs[1] + state_offset(number), state_step(), Ones, at(b_.state), area_);
    }
  }

  void backward() {
    const float* states = args_.inputs[shape_.forward_inputs()];
    clear(b_.dstate);
    for (int64_t number = shape_.chunks() - 1; number >= 0; --number) {
      prepare(number, states);
      copy_in(b_.dy, shape_.forward_inputs() + 1);
      loops_.run_row_reduction(RowDots{state_step()}, {lanes_, area_}, kType,
                               {{at(b_.dstate), states + state_offset(number)}, {b_.state_dots.in(args_)}}, args_);
      through_outputs();
      if (shape_.has_beta) through_corrections();
      copy_out(2, b_.du);

      // A position's sum of decays scales what it reads by its exponential, and what it writes by the inverse.
      dots(SumGradient, b_.q, b_.dq, 1, !kAdds);
      dots(SumGradient, b_.k, b_.writing, -1, kAdds);
      if (shape_.has_beta) {
        dots(SumGradient, b_.k, b_.reading, 1, kAdds);
        mix(b_.writing, Ones, b_.writing, 1, Ones, b_.reading);
      }
      copy_out(0, b_.dq);
      copy_out(1, b_.writing);
      run(ChunkGradients{chunk_}, {lanes_, 1},
          {{b_.state_dots.in(args_)}, {args_.outputs[3], shape_.has_beta ? args_.outputs[4] : nullptr}});
    }
  }

 private:
  using enum ScanChunk::Table;
  using Matrices = LaneMatrices;
  static constexpr ElementType kType = ElementType::Float32;
  static constexpr bool kAdds = true;

  /// Leaves P, A, the inverse and U, and V - G K S in `like_v`. With `states`, S is taken from those.
  void prepare(int64_t number, const float* states = nullptr) {
    chunk_.start = number * shape_.chunk;
    copy_in(b_.q, 0);
    copy_in(b_.k, 1);
    copy_in(b_.v, 2);
    run(ChunkTables{chunk_}, {lanes_, 1},
        {{args_.inputs[3], shape_.has_beta ? args_.inputs[4] : nullptr,
          shape_.has_segments ? args_.inputs[shape_.forward_inputs() - 1] : nullptr}});
    if (states != nullptr) {
      number == 0 ? clear(b_.state)
                  : copy_state(at(b_.state), area_, Ones, states + state_offset(number - 1), state_step());
    }
    multiply(b_.p, b_.q, b_.k.t());
    decay(b_.p, 0);
    if (!shape_.has_beta) return;
    multiply(b_.a, b_.k, b_.k.t());
    decay(b_.a, 1);
    invert();
    multiply(b_.like_v, b_.k, b_.state);
    mix(b_.like_v, Ones, b_.v, -1, FromStart, b_.like_v);
    scale(b_.v, Beta, b_.like_v);
    multiply(b_.u, b_.inverse, b_.v);
  }

  /// The gradients of O and of the next state.
  void through_outputs() {
    scale(b_.like_k, ToEnd, b_.k);
    multiply(b_.du, b_.p.t(), b_.dy);
    multiply(b_.du, b_.like_k, b_.dstate, kAdds);
    multiply(b_.writing, b_.u, b_.dstate.t());
    scale(b_.writing, ToEnd, b_.writing);
    multiply(b_.pairs, b_.dy, b_.u.t());
    decay(b_.pairs, 0);
    multiply(b_.writing, b_.pairs.t(), b_.q, kAdds);
    scale(b_.dy, FromStart, b_.dy);
    multiply(b_.dq, b_.dy, b_.state.t());
    multiply(b_.dq, b_.pairs, b_.k, kAdds);
    copy_state(at(b_.dstate), area_, FromStart, at(b_.dstate), area_);
    multiply(b_.dstate, b_.q.t(), b_.dy, kAdds);
  }

  /// The gradient of U, which it replaces with that of V.
  void through_corrections() {
    multiply(b_.db, b_.inverse.t(), b_.du);
    dots(BetaGradient, b_.db, b_.like_v, 1, !kAdds);
    multiply(b_.like_v, b_.a, b_.u);
    dots(BetaGradient, b_.db, b_.like_v, -1, kAdds);
    multiply(b_.pairs, b_.db, b_.u.t());
    decay(b_.pairs, 1, Beta, -1);
    multiply(b_.writing, b_.pairs.t(), b_.k, kAdds);
    multiply(b_.reading, b_.pairs, b_.k);
    scale(b_.du, Beta, b_.db);
    mix(b_.db, Ones, b_.db, -1, BetaFromStart, b_.db, 0);
    multiply(b_.reading, b_.db, b_.state.t(), kAdds);
    multiply(b_.dstate, b_.k.t(), b_.db, kAdds);
  }

  void invert() {
    if (loops_.gpu() != nullptr)
      return run(ChunkInverse{chunk_}, {lanes_, shape_.chunk}, {{at(b_.a)}, {at(b_.inverse)}});
    // Row by row, so that a CPU uses vectors. It has one lane.
    clear(b_.inverse);
    with_best_instructions([size = shape_.chunk, a = at(b_.a), rows = at(b_.inverse), beta = chunk_.table(Beta)] {
      for (int64_t i = 0; i < size; ++i) {
        float* row = rows + i * size;
        row[i] = 1;
        for (int64_t j = 0; j < i; ++j) {
          const float factor = beta[i] * a[i * size + j];
          vectorised({0, std::min(round_up(j + 1, 16), size)},
                     [=](int64_t m) { row[m] -= factor * rows[j * size + m]; });
        }
      }
    });
  }

  float* at(const Matrices& matrices) const { return matrices.region.in(args_); }
  Grid grid(const Matrices& matrices) const { return {lanes_ * matrices.rows, matrices.columns}; }
  int64_t state_step() const { return shape_.chunks() * area_; }
  int64_t state_offset(int64_t number) const { return chunk_.first_lane * state_step() + number * area_; }

  template <typename Body>
  void run(const Body& body, Grid grid, const Operands& operands) const {
    loops_.run_elementwise(body, grid, kType, operands, args_);
  }

  void clear(const Matrices& to) const { args_.stream->apply(BoxOp::run(at(to), grid(to).elements())); }
  void copy_in(const Matrices& to, int input) const {
    run(ChunkCopy<false>{chunk_, to.columns}, grid(to), {{args_.inputs[input]}, {at(to)}});
  }
  void copy_out(int output, const Matrices& from) const {
    run(ChunkCopy<true>{chunk_, from.columns}, grid(from), {{at(from)}, {args_.outputs[output]}});
  }
  void copy_state(float* to, int64_t to_step, ScanChunk::Table table, const float* from, int64_t from_step) const {
    run(StateCopy{chunk_.table(table), shape_.chunk, {from_step, to_step}}, {lanes_, area_}, {{from}, {to}});
  }

  void decay(const Matrices& pairs, int32_t least, ScanChunk::Table table = Ones, float weight = 1) const {
    run(ChunkDecayed{chunk_, least, table, weight}, grid(pairs), {{at(pairs)}, {at(pairs)}});
  }

  /// to = first_weight * first * a + weight * second * b
  void mix(const Matrices& to, ScanChunk::Table first, const Matrices& a, float weight, ScanChunk::Table second,
           const Matrices& b, float first_weight = 1) const {
    run(RowMix{{chunk_.table(first), chunk_.table(second)}, {first_weight, weight}}, grid(to),
        {{at(a), at(b)}, {at(to)}});
  }
  void scale(const Matrices& to, ScanChunk::Table table, const Matrices& from) const {
    mix(to, table, from, 0, Ones, from);
  }

  void dots(ScanChunk::Table to, const Matrices& a, const Matrices& b, float weight, bool adds) const {
    loops_.run_row_reduction(RowDots{b.columns, weight, adds}, grid(a), kType, {{at(a), at(b)}, {chunk_.table(to)}},
                             args_);
  }

  void multiply(const Matrices& c, const Matrices& a, const Matrices& b, bool adds = false) const {
    Gemm gemm = Gemm::dense(c.rows, c.columns, a.columns, a.transposed, b.transposed);
    gemm.accumulate = adds;
    gemm.count = lanes_;
    gemm.steps = {gemm.m * gemm.k, gemm.k * gemm.n, gemm.m * gemm.n};
    loops_.run_product(gemm, at(a), at(b), at(c));
  }

  const ScanShape& shape_;
  const ScanBuffers& b_;
  int64_t lanes_;
  int64_t area_;
  Loops loops_;
  const KernelArgs& args_;
  ScanChunk chunk_;
};

}  // namespace

// A GPU takes all lanes in each launch. A CPU's thread takes one at a time, which stays in its cache.
std::unique_ptr<Kernel> scan_kernel(const ScanKind& kind, const Tile& tile, Loops loops) {
  const ScanShape shape(kind, tile);
  const bool on_gpu = loops.gpu() != nullptr;
  const ScanBuffers buffers(shape, on_gpu ? shape.lanes : 1);
  const int threads = on_gpu ? 1 : static_cast<int>(std::min<int64_t>(shape.lanes, thread_count()));
  const auto run = [=](const KernelArgs& args) {
    const auto pass = [&](int thread, Range lanes) {
      KernelArgs own = args;
      own.workspace += thread * buffers.layout.bytes();
      ScanPass scan(shape, buffers, lanes, loops, own);
      shape.is_gradient ? scan.backward() : scan.forward();
    };
    if (on_gpu) return pass(0, {0, shape.lanes});
    parallel_run_balanced(threads, shape.lanes, shape.length * shape.keys * shape.values, [&](int thread, Range lanes) {
      for (int64_t lane = lanes.begin; lane < lanes.end; ++lane) pass(thread, {lane, lane + 1});
    });
  };
  return make_kernel(run, threads * buffers.layout.bytes());
}

int64_t scan_workspace_on_gpu(const ScanKind& kind, const Tile& tile) {
  const ScanShape shape(kind, tile);
  return ScanBuffers(shape, shape.lanes).layout.bytes();
}

}  // namespace soybean
