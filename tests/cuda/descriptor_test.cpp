// Linked with the real cuDNN, whose descriptors work without a GPU.

#include "models/classifier.h"
#include "ops/conv/conv_cudnn.h"
#include "tests/support/catch.h"
#include "tests/support/samples.h"
#include "tiling/search/planner.h"

namespace soybean {
namespace {

void check_descriptors(const ConvPieces& pieces, const Box& y) {
  for (const int64_t images : pieces.batches()) {
    CHECK(cudnn_output_shape(pieces, images) == Shape{images, y.size(1), y.size(2), y.size(3)});
  }
}

/// Returns how many tiles it checked. The three passes of a tile share their descriptors.
int check_convolutions(const Graph& graph, const Plan& plan) {
  int checked = 0;
  for (size_t group = 0; group < graph.groups().size(); ++group) {
    const Node& node = graph.nodes()[graph.groups()[group].nodes.front()];
    if (node.signature.windows().size() != 2 || node.inputs.size() != 2) continue;
    const Windows windows = {node.signature.windows()[0].window, node.signature.windows()[1].window};
    for (int device = 0; device < plan.devices(); ++device) {
      const std::vector<Range> ranges =
          index_ranges(graph.groups()[group].indices, plan.splits[group], plan.cuts, device);
      const Tile tile{{node.binding.inputs[0].box(ranges), node.binding.inputs[1].box(ranges)},
                      {node.binding.outputs[0].box(ranges)},
                      {}};
      if (tile.outputs[0].empty() || tile.inputs[1].empty()) continue;
      check_descriptors({{ConvPass::Forward, windows, tile}, kCudnnElementLimit}, tile.outputs[0]);
      ++checked;
    }
  }
  return checked;
}

TEST_CASE("cuDNN accepts every tile of AlexNet and VGG on 8 devices, and agrees on its output", "[cudnn]") {
  for (const char* name : {"alexnet", "alexnet-original", "vgg11", "vgg13", "vgg16", "vgg19"}) {
    for (const int64_t batch : {1, 8, 256}) {
      const Network network = build_network(built_in_model(name), batch);
      for (const char* strategy : {"auto", "data", "model", "owt", "random:1", "random:2", "random:3"}) {
        CAPTURE(name, batch, strategy);
        CHECK(check_convolutions(*network.graph,
                                 make_plan(*network.graph, {{2, 2, 2}, Strategy::parse(strategy)}).plan) >= 5);
      }
    }
  }
}

TEST_CASE("a tile past 2^31 elements, which cuDNN refuses whole, is accepted in pieces", "[cudnn]") {
  const Box x(Shape{700, 64, 224, 224});
  const ConvTile tile(ConvPass::Forward, {{{3, 1, 1}, {3, 1, 1}}}, {{x, Box(Shape{64, 64, 3, 3})}, {x}, {}});
  const ConvPieces pieces(tile, kCudnnElementLimit);
  CHECK(pieces.batches() == std::vector<int64_t>{668, 32});
  check_descriptors(pieces, x);
  CHECK_FAILS(std::runtime_error, "NOT_SUPPORTED", cudnn_output_shape(pieces, 700));
}

}  // namespace
}  // namespace soybean
