// libFuzzer's entry points for the reader that $SOYBEAN_READER names. scripts/fuzz builds and runs it.

#include <cstdlib>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "tests/fuzz/readers.h"

namespace {

const soybean::FileReader* chosen = nullptr;

}  // namespace

// The last argument is the corpus, which gets the reader's seeds.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {  // NOLINT(readability-identifier-naming)
  const char* name = std::getenv("SOYBEAN_READER");
  for (const soybean::FileReader& reader : soybean::file_readers()) {
    if (name == nullptr) fmt::print("{}\n", reader.name);
    if (name != nullptr && reader.name == name) chosen = &reader;
  }
  if (chosen == nullptr) std::exit(name == nullptr ? 0 : 2);
  const std::filesystem::path corpus = (*argv)[*argc - 1];
  const std::vector<std::string> seeds = is_directory(corpus) ? chosen->seeds() : std::vector<std::string>();
  for (size_t i = 0; i < seeds.size(); ++i) soybean::write_text_file(corpus / fmt::format("seed-{}", i), seeds[i]);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {  // NOLINT(readability-identifier-naming)
  chosen->accepts({data, size});
  return 0;
}
