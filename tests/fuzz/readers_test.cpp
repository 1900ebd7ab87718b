#include "tests/fuzz/readers.h"

#include "engine/core/random.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

/// One to three of the things that happen to files, half of them near the start, where headers are.
std::string damaged(std::string content, const Random& random) {
  const std::vector<std::string> insertions = {
      "\xff\xff\xff\x7f", std::string(4, '\0'), "-", "99999999999", ",", "[", "{", "\"", "\n", ": ", "*a"};
  for (uint64_t draw = 0, end = 4 * (1 + random.below(99, 3)); draw < end && !content.empty(); draw += 4) {
    const int64_t reach =
        random.below(draw, 2) == 0 ? std::min<int64_t>(std::ssize(content), 100) : std::ssize(content);
    const int64_t at = random.below(draw + 1, reach);
    const std::string& insertion = insertions[random.below(draw + 2, std::ssize(insertions))];
    switch (random.below(draw + 3, 6)) {
      case 0:
        content.resize(at);
        break;
      case 1:
        content.insert(at, insertion);
        break;
      case 2:
        content.replace(at, insertion.size(), insertion);
        break;
      case 3:
        content.erase(at, insertion.size());
        break;
      default:
        content[at] = static_cast<char>(content[at] ^ (1 << random.below(draw + 2, 8)));
    }
  }
  return content;
}

TEST_CASE("every reader takes its seeds, and either takes a damaged one or refuses it as bad input", "[readers]") {
  for (const FileReader& reader : file_readers()) {
    CAPTURE(reader.name);
    const std::vector<std::string> seeds = reader.seeds();
    REQUIRE_FALSE(seeds.empty());
    for (const std::string& seed : seeds) CHECK(reader.accepts(seed));
    for (uint64_t trial = 0; trial < 600; ++trial) {
      CAPTURE(trial);
      CHECK_NOTHROW(reader.accepts(damaged(seeds[trial % seeds.size()], Random(trial))));
    }
  }
}

TEST_CASE("a checkpoint with any bit flipped is refused", "[readers]") {
  const FileReader& reader = *std::find_if(file_readers().begin(), file_readers().end(),
                                           [](const FileReader& each) { return each.name == "safetensors"; });
  const std::string whole = reader.seeds().back();
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string flipped = whole;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << at % 8));
    CAPTURE(at);
    CHECK_FALSE(reader.accepts(flipped));
  }
}

}  // namespace
}  // namespace soybean
