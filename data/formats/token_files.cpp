#include <algorithm>
#include <map>

#include "data/fields.h"
#include "data/formats/formats.h"
#include "data/formats/image_list.h"
#include "data/formats/names.h"
#include "data/formats/token_lines.h"
#include "data/formats/token_streams.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

using TokenFiles = std::vector<std::filesystem::path>;

/// `load` is the call of the datasets package that gives the training rows.
InputError table_of_datasets(const std::filesystem::path& path, bool is_arrow, const std::string& load) {
  return InputError(
      "{} holds {} data, which cannot be read. Convert it to JSON Lines in Python: import datasets; "
      "datasets.{}.to_json(\"tokens.jsonl\")",
      path.string(), is_arrow ? "Arrow" : "Parquet", load);
}

/// A folder that the datasets package has saved, or one of its repositories. Only the package knows which of the files
/// hold the training rows.
void refuse_folder_of_tables(const std::filesystem::path& root) {
  const bool has_splits = exists(root / "dataset_dict.json");
  if (has_splits || exists(root / "state.json"))
    throw table_of_datasets(root, true,
                            fmt::format("load_from_disk({:?}){}", root.string(), has_splits ? "[\"train\"]" : ""));
  TokenFiles folders = visible_folders(root);
  folders.push_back(root);
  for (const std::filesystem::path& folder : folders) {
    for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
      if (has_extension(entry.path(), ".arrow .parquet"))
        throw table_of_datasets(root, has_extension(entry.path(), ".arrow"),
                                fmt::format("load_dataset({:?}, split=\"train\")", root.string()));
    }
  }
}

TokenArrays read_named_tokens(const std::filesystem::path& path, std::vector<std::string>& warnings) {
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
    warnings.push_back(fmt::format("{} has tensors that are not used: {}", path.string(), join_some(others)));
  return rows;
}

TokenArrays read_token_file(const std::filesystem::path& path, int64_t vocabulary, std::vector<std::string>& warnings) {
  const FileKind kind = kind_of_file(path).value_or(FileKind());
  if (kind.noun == "a NumPy array") return {read_npy(path)};
  if (kind.noun == "a safetensors file" || kind.noun == "an archive of NumPy arrays" ||
      has_extension(path, ".safetensors"))
    return read_named_tokens(path, warnings);
  if (const bool is_arrow = kind.noun != "a Parquet table"; !is_arrow || has_extension(path, ".arrow .feather")) {
    throw table_of_datasets(path, is_arrow,
                            fmt::format(R"(load_dataset("{}", data_files={:?}, split="train"))",
                                        is_arrow ? "arrow" : "parquet", path.string()));
  }
  // A short mark may be a stream's first token, and text may be a web page.
  const bool is_raw = has_extension(path, ".bin");
  const bool may_be_chance =
      is_raw ? kind.has_short_mark : has_extension(path, ".txt .html") && kind.noun == "a web page";
  if (!kind.noun.empty() && !may_be_chance) {
    throw InputError(
        "{} is {}, not tokens or text. {}", path.string(), kind.noun,
        kind.noun.ends_with("pickle") ? "Load it in Python, and save its tokens with numpy.save." : kind.advice);
  }
  if (is_raw) return {read_raw_tokens(path, vocabulary)};
  if (has_extension(path, ".jsonl .json .ndjson") && (vocabulary != kByteVocabulary || starts_with_token_line(path)))
    return read_token_lines(path, warnings);
  return {read_text_bytes(path, vocabulary)};
}

/// A tokenizer gives one text as a single row, which is a stream if the model cannot take it whole.
bool is_stream(const TokenArrays& arrays, const DataRequest::Tokens& request) {
  const Shape& shape = arrays.ids.shape;
  const bool is_one_row = arrays.starts.empty() ? shape.size() == 2 && shape[0] == 1 : arrays.starts.size() == 2;
  if (arrays.labels || arrays.mask) return false;
  return is_one_row ? shape.back() > (request.context_is_given ? request.context : request.positions)
                    : shape.size() == 1 && arrays.starts.empty();
}

/// Each stream is cut into rows by itself, and what is left after its last whole row is not used.
std::unique_ptr<Dataset> open_token_files(const TokenFiles& files, const DataRequest::Tokens& request,
                                          DataParts& parts) {
  std::vector<TokenArrays> shards;
  int64_t longest = 0;
  for (const std::filesystem::path& path : files) {
    TokenArrays arrays = read_token_file(path, request.vocabulary, parts.warnings);
    if (is_stream(arrays, request)) {
      const int64_t tokens = arrays.ids.shape.back();
      longest = std::max(longest, tokens);
      if (tokens < request.context) continue;
      arrays.ids.shape = {tokens / request.context, request.context};
      arrays.starts.clear();
    }
    shards.push_back(std::move(arrays));
  }
  if (!shards.empty()) return make_token_rows(std::move(shards), request, parts);
  throw InputError("{} {} {}, which is less than a row of {}. Lower --context.", files.front().string(),
                   files.size() > 1 ? "and the other shards have at most" : "has", plural(longest, "token"),
                   request.context);
}

/// A shard that is still packed counts, so that it is refused and not left out.
bool is_shard(const std::filesystem::path& path) {
  if (has_extension(path, ".gz .zst .xz .bz2")) {
    const std::filesystem::path unpacked = path.parent_path() / path.stem();
    return !exists(unpacked) && has_extension(unpacked, ".bin .npy .jsonl .ndjson .json");
  }
  return has_extension(path, ".bin .txt .safetensors .npy .npz .jsonl .ndjson") ||
         (has_extension(path, ".json") && starts_with_token_line(path));
}

/// A folder's files of tokens by their split, which their own names give, or else their sub-folder's.
std::map<DataSplit, TokenFiles> find_token_files(const std::filesystem::path& root,
                                                 std::vector<std::string>& warnings) {
  std::map<DataSplit, TokenFiles> files;
  TokenFiles folders = visible_folders(root);
  std::erase_if(folders, [](const auto& folder) { return split_named(folder.filename().string()) == DataSplit::None; });
  folders.insert(folders.begin(), root);
  for (const std::filesystem::path& folder : folders) {
    for (const std::filesystem::directory_entry& entry : visible_entries(folder)) {
      const std::filesystem::path& path = entry.path();
      if (is_shard(path))
        files[split_named((folder == root ? path.stem() : folder.filename()).string())].push_back(path);
    }
  }
  TokenFiles unnamed = std::move(files[DataSplit::None]);
  // Text whose name has no split is more likely a note, or the source of the tokens, than a shard.
  std::erase_if(unnamed, [](const std::filesystem::path& path) { return has_extension(path, ".txt"); });
  if (files[DataSplit::Train].empty()) {
    files[DataSplit::Train] = std::move(unnamed);
  } else if (!unnamed.empty()) {
    std::vector<std::string> names;
    for (const std::filesystem::path& path : unnamed) names.push_back(path.filename().string());
    warnings.push_back(
        fmt::format("{} has files that are not used, since their names have no 'train' as others' do: {}",
                    root.string(), join_some(names)));
  }
  return files;
}

}  // namespace

DataParts open_tokens(const std::filesystem::path& path, const DataRequest::Tokens& request) {
  DataParts parts;
  std::error_code ignored;
  if (!exists(path, ignored))
    throw InputError("there is no data at {}; give a file or a folder of tokens, a text file or 'synthetic'",
                     path.string());
  if (!is_directory(path, ignored)) {
    parts.train = open_token_files({path}, request, parts);
    return parts;
  }
  std::map<DataSplit, TokenFiles> files = find_token_files(path, parts.warnings);
  const auto open = [&](DataSplit split) -> std::unique_ptr<Dataset> {
    TokenFiles& shards = files[split];
    std::ranges::sort(shards);
    const auto other = std::ranges::adjacent_find(shards, std::not_equal_to<>(), &std::filesystem::path::extension);
    if (other != shards.end())
      throw InputError("{} and {} are for one part of the data, but are not shards of one kind. Unpack or move one.",
                       other[0].string(), other[1].string());
    return shards.empty() ? nullptr : open_token_files(shards, request, parts);
  };
  parts.train = open(DataSplit::Train);
  parts.is_test = files[DataSplit::Validation].empty();
  parts.held_out = open(parts.is_test ? DataSplit::Test : DataSplit::Validation);
  if (parts.train || parts.held_out) return parts;
  refuse_folder_of_tables(path);
  throw InputError("{} has no file such as train.bin or val.bin; give a file of tokens or text", path.string());
}

}  // namespace soybean
