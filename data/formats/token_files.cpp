#include <algorithm>
#include <cstring>
#include <string_view>

#include "data/fields.h"
#include "data/formats/folder_layout.h"
#include "data/formats/formats.h"
#include "data/formats/names.h"
#include "data/formats/token_rows.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {

namespace {

constexpr int64_t kByteVocabulary = 256;

/// llm.c starts a file with 256 int32: a mark, a version and the count of tokens.
constexpr int64_t kLlmcHeaderBytes = 1024;
constexpr int32_t kLlmcNarrowMark = 20240520;
constexpr int32_t kLlmcWideMark = 20240801;

/// Tokens of two bytes nearly always have control characters among them, and text has none but for its spacing.
bool looks_like_text(const std::filesystem::path& path, std::string_view content) {
  if (has_extension(path, ".txt .md .text .json .jsonl .csv")) return true;
  return !has_extension(path, ".bin") &&
         std::ranges::none_of(content.substr(0, 4096), [](unsigned char c) { return c < '\t'; });
}

/// Read as 16 bits, wider tokens would alternate with their upper halves, which are 0 or nearly.
void refuse_wide_tokens(const StoredArray& tokens) {
  constexpr int64_t kFewest = 32;
  const int64_t count = std::min<int64_t>(tokens.shape[0], 4096);
  int64_t lower = 0;
  int64_t upper = 0;
  for (int64_t i = 0; i < count; ++i) {
    int64_t& most = i % 2 == 0 ? lower : upper;
    most = std::max(most, static_cast<int64_t>(tokens.at(i)));
  }
  if (count < kFewest || lower < 8 || upper > (lower > 60'000 ? 4 : 0)) return;
  throw InputError(
      "{} seems to hold tokens of 32 or 64 bits, and a file with no header must have 16. Save them with numpy.save.",
      tokens.source);
}

StoredArray read_token_stream(const std::filesystem::path& path, int64_t vocabulary) {
  const MappedFile file = map_file(path, "a file of tokens or text");
  const std::string_view content(reinterpret_cast<const char*>(file.data.get()), file.bytes);
  const auto bytes = static_cast<int64_t>(file.bytes);
  std::array<int32_t, 3> header{};
  if (bytes >= kLlmcHeaderBytes) std::memcpy(header.data(), content.data(), sizeof header);
  if (header[0] == kLlmcNarrowMark || header[0] == kLlmcWideMark) {
    StoredArray tokens{
        path, header[0] == kLlmcWideMark ? "U32" : "U16", {header[2]}, {file.data, file.data.get() + kLlmcHeaderBytes}};
    if (kLlmcHeaderBytes + header[2] * tokens.element_bytes() == bytes) return tokens;
    throw InputError("{} has llm.c's header for {}, but {} follow it. It may be cut short.", path.string(),
                     plural(header[2], "token"), plural(bytes - kLlmcHeaderBytes, "byte"));
  }
  if (!looks_like_text(path, content)) {
    StoredArray tokens{path, "U16", {bytes / 2}, file.data};
    refuse_wide_tokens(tokens);
    if (bytes % 2 == 0) return tokens;
    throw InputError(
        "{} has an odd number of bytes, so it is not tokens of 16 bits. It may be cut short; if it is text, name it "
        ".txt.",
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
  return {path, "U8", {bytes - mark}, {file.data, file.data.get() + mark}};
}

/// What is left after the last whole row is not used.
std::unique_ptr<Dataset> cut_into_rows(StoredArray tokens, const DataRequest::Tokens& request, DataParts& parts) {
  if (tokens.shape[0] < request.context)
    throw InputError("{} has {}, which is less than a row of {}. Lower --context.", tokens.source,
                     plural(tokens.shape[0], "token"), request.context);
  tokens.shape = {tokens.shape[0] / request.context, request.context};
  return make_token_rows({std::move(tokens)}, request, parts);
}

/// A tokenizer gives one text as a single row, which is a stream if the model cannot take it whole.
std::unique_ptr<Dataset> rows_or_stream(TokenArrays arrays, const DataRequest::Tokens& request, DataParts& parts) {
  Shape& shape = arrays.ids.shape;
  if (!arrays.labels && !arrays.mask && shape.size() == 2 && shape[0] == 1 &&
      shape[1] > (request.context_is_given ? request.context : request.positions))
    shape.erase(shape.begin());
  return shape.size() == 1 && !arrays.labels && !arrays.mask ? cut_into_rows(arrays.ids, request, parts)
                                                             : make_token_rows(std::move(arrays), request, parts);
}

std::unique_ptr<Dataset> open_token_file(const std::filesystem::path& path, const DataRequest::Tokens& request,
                                         DataParts& parts) {
  const std::string kind = kind_of_file(path).value_or(FileKind()).noun;
  if (kind == "a NumPy array") return rows_or_stream({read_npy(path)}, request, parts);
  if (kind == "a Parquet table")
    throw InputError("{} is a Parquet table. Save its tokens as .npy or .npz; docs/transformers.md says how.",
                     path.string());
  if (kind != "a safetensors file" && kind != "an archive of NumPy arrays" && !has_extension(path, ".safetensors")) {
    // The first tokens of a file may be the bytes that mark another kind, and text may be a web page.
    if (!has_extension(path, ".bin .txt .html") || kind == "a git-lfs pointer" || kind == "an archive")
      refuse_known_kind(path, "tokens or text");
    return cut_into_rows(read_token_stream(path, request.vocabulary), request, parts);
  }
  StoredArrays arrays = read_arrays(path);
  const auto take = [&](const char* name) {
    auto entry = arrays.extract(name);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  };
  const std::optional<StoredArray> ids = take(kTokensField);
  TokenArrays rows{ids.value_or(StoredArray()), take(kLabelsField), take(kMaskField)};
  std::vector<std::string> others;
  for (const auto& [name, array] : arrays) others.push_back(name);
  if (!ids)
    throw InputError("{} has no tensor '{}', which a language model needs{}", path.string(), kTokensField,
                     others.empty() ? "" : "; it has " + join_some(others));
  if (!others.empty())
    parts.warnings.push_back(fmt::format("{} has tensors that are not used: {}", path.string(), join_some(others)));
  return rows_or_stream(std::move(rows), request, parts);
}

}  // namespace

DataParts open_tokens(const std::filesystem::path& path, const DataRequest::Tokens& request) {
  DataParts parts;
  std::error_code ignored;
  if (!exists(path, ignored))
    throw InputError(
        "there is no data at {}; give a file of tokens, a safetensors file with input_ids, a text file or 'synthetic'",
        path.string());
  if (!is_directory(path, ignored)) {
    parts.train = open_token_file(path, request, parts);
    return parts;
  }
  std::map<DataSplit, std::vector<std::string>> files;
  for (const std::filesystem::directory_entry& entry : visible_entries(path)) {
    if (has_extension(entry.path(), ".bin .txt .safetensors .npy .npz"))
      files[split_named(entry.path().stem().string())].push_back(entry.path());
  }
  const auto open = [&](DataSplit split) -> std::unique_ptr<Dataset> {
    if (files[split].size() > 1)
      throw InputError("{} has several files for one part of the data: {}. Join them, or give one.", path.string(),
                       join_some(files[split]));
    return files[split].empty() ? nullptr : open_token_file(files[split].front(), request, parts);
  };
  parts.train = open(DataSplit::Train);
  parts.is_test = files[DataSplit::Validation].empty();
  parts.held_out = open(parts.is_test ? DataSplit::Test : DataSplit::Validation);
  if (!parts.train && !parts.held_out)
    throw InputError("{} has no file such as train.bin or val.bin; give a file of tokens or text", path.string());
  return parts;
}

}  // namespace soybean
