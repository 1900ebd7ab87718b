#include "data/formats/token_streams.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// llm.c starts a file with 256 int32: a mark, a version and the count of tokens.
constexpr int64_t kLlmcHeaderBytes = 1024;
constexpr int32_t kLlmcNarrowMark = 20240520;
constexpr int32_t kLlmcWideMark = 20240801;

/// Tokens that are wider than they were read as alternate with zeros, and narrower ones join into huge numbers.
void refuse_other_width(const StoredArray& tokens, int64_t vocabulary) {
  constexpr int64_t kFewest = 32;
  const int64_t count = std::min<int64_t>(tokens.shape[0], 4096);
  std::array<long double, 2> most{};
  int64_t outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    most[i % 2] = std::max(most[i % 2], tokens.at(i));
    outside += tokens.at(i) >= vocabulary ? 1 : 0;
  }
  const bool are_wider = count >= kFewest && most[0] >= 8 && most[1] == 0;
  const bool is_wide = tokens.element_bytes() == 4;
  if (!are_wider && !(is_wide && 2 * outside > count)) return;
  throw InputError(
      "{} does not hold tokens of {} bits, as a .bin file with no header must for a vocabulary of {}. They may have {} "
      "bits; save them with numpy.save, which records that.",
      tokens.source, 8 * tokens.element_bytes(), format_count(vocabulary),
      !is_wide    ? "32 or 64"
      : are_wider ? "64"
                  : "16");
}

}  // namespace

StoredArray read_raw_tokens(const std::filesystem::path& path, int64_t vocabulary) {
  const MappedFile file = map_file(path, "a file of tokens");
  const auto bytes = static_cast<int64_t>(file.bytes);
  std::array<int32_t, 3> header{};
  if (bytes >= kLlmcHeaderBytes) std::memcpy(header.data(), file.data.get(), sizeof header);
  if (header[0] == kLlmcNarrowMark || header[0] == kLlmcWideMark) {
    StoredArray tokens{
        path, header[0] == kLlmcWideMark ? "U32" : "U16", {header[2]}, {file.data, file.data.get() + kLlmcHeaderBytes}};
    if (kLlmcHeaderBytes + header[2] * tokens.element_bytes() == bytes) return tokens;
    throw InputError("{} has llm.c's header for {}, but {} follow it. It may be cut short.", path.string(),
                     plural(header[2], "token"), plural(bytes - kLlmcHeaderBytes, "byte"));
  }
  const int64_t width = vocabulary > 1 << 16 ? 4 : 2;
  StoredArray tokens{path, width == 4 ? "U32" : "U16", {bytes / width}, file.data};
  refuse_other_width(tokens, vocabulary);
  if (bytes % width == 0) return tokens;
  throw InputError("{} has {}, so it is not tokens of {} bits. It may be cut short; if it is text, name it .txt.",
                   path.string(), width == 2 ? "an odd number of bytes" : "a number of bytes that 4 does not divide",
                   8 * width);
}

StoredArray read_text_bytes(const std::filesystem::path& path, int64_t vocabulary) {
  const MappedFile file = map_file(path, "a file of tokens or text");
  const std::string_view content = file.text();
  // Text has no control characters but for its spacing.
  if (!has_extension(path, ".txt .md .text .json .jsonl .csv") &&
      std::ranges::any_of(content.substr(0, 4096), [](unsigned char c) { return c < '\t'; })) {
    throw InputError(
        "{} is neither text nor a kind of token file that can be read. Raw tokens must be in a file named .bin; save "
        "any others as .npy, or as JSON Lines of input_ids.",
        path.string());
  }
  if (vocabulary != kByteVocabulary) {
    throw InputError(
        "{} is text, which only a model with a vocabulary of 256 can take, and this has {}. Make tokens of it with the "
        "model's tokenizer; docs/transformers.md says how.",
        path.string(), format_count(vocabulary));
  }
  if (content.starts_with("\xff\xfe") || content.starts_with("\xfe\xff"))
    throw InputError("{} is UTF-16 text; save it as UTF-8", path.string());
  const int64_t mark = content.starts_with("\xef\xbb\xbf") ? 3 : 0;
  return {path, "U8", {std::ssize(content) - mark}, {file.data, file.data.get() + mark}};
}

}  // namespace soybean
