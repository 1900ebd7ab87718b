#include "engine/core/file_kind.h"

#include <fstream>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + "'";
}

FileKind pytorch_pickle(const std::filesystem::path& path) {
  // A Hugging Face folder has its weights under this name.
  const std::string converted = path.filename() == "pytorch_model.bin"
                                    ? (path.parent_path() / "model.safetensors").string()
                                    : path.string() + ".safetensors";
  return {"a PyTorch pickle",
          fmt::format("Convert it with: python -c \"import sys, torch, safetensors.torch as s; d = "
                      "torch.load(sys.argv[1], 'cpu', weights_only=True); "
                      "d = d.get('state_dict', d.get('model', d)); s.save_file({{k: v.contiguous().clone() for k, v in "
                      "d.items()}}, sys.argv[2])\" {} {}",
                      shell_word(path.string()), shell_word(converted)),
          true};
}

constexpr const char* kExportAdvice = "Export the model as ONNX; docs/onnx.md says how.";

FileKind by_short_mark(FileKind kind) {
  kind.has_short_mark = true;
  return kind;
}

/// By the names of its first members, and its own.
FileKind kind_of_zip(std::string_view start, const std::filesystem::path& path) {
  const auto has = [&](std::string_view name) { return start.find(name) != std::string_view::npos; };
  if (has("data.pkl") || has_extension(path, ".pt .pth .ckpt")) return pytorch_pickle(path);
  if (has_extension(path, ".keras")) return {"a Keras model", kExportAdvice};
  if (has(".npy")) return {"an archive of NumPy arrays"};
  return {"a zip archive", "Unpack it first."};
}

}  // namespace

std::optional<FileKind> kind_of_content(std::string_view start, const std::filesystem::path& path) {
  using namespace std::string_view_literals;
  const auto has = [&](size_t at, std::string_view text) {
    return at < start.size() && start.substr(at).starts_with(text);
  };
  if (has(4, "\0\0\0\0{"sv)) return FileKind{"a safetensors file", "", true};
  if (has(0, "version https://git-lfs"))
    return FileKind{"a git-lfs pointer", "Fetch the file itself with 'git lfs pull', or download it."};
  if (const std::string text = lower_case(start.substr(0, 16));
      text.starts_with("<!doctype html") || text.starts_with("<html"))
    return FileKind{"a web page", "Download the file itself, and not the page that shows it."};
  if (has(0, "PK\3\4")) return kind_of_zip(start, path);
  // Before it wrote zip archives, torch.save started with this number.
  if (has(0, "\x80\2\x8a\n\x6c\xfc\x9c\x46")) return pytorch_pickle(path);
  if (has(0, "\x80\2")) return by_short_mark(pytorch_pickle(path));
  if (has(0, "\x80\3") || has(0, "\x80\4") || has(0, "\x80\5"))
    return by_short_mark({"a Python pickle", "Save its arrays as safetensors."});
  if (has(0, "\x89HDF\r\n"))
    return FileKind{"an HDF5 file, as Keras writes", "Export a model as ONNX, and save arrays as .npz or safetensors."};
  // The third byte of gzip's mark is its one method.
  if (has(0, "\x1f\x8b\x08") ||
      has(0,
          "\xfd"
          "7zXZ") ||
      has(0, "7z\xbc\xaf") || has(0, "Rar!") || has(257, "ustar"))
    return FileKind{"an archive", "Unpack it first."};
  if (has(0, "\x93NUMPY")) return FileKind{"a NumPy array"};
  if (has(0, "GGUF")) return FileKind{"a GGUF file", "Use the model's safetensors weights."};
  if (has(0, "PAR1"))
    return FileKind{"a Parquet table", "Save its images in a folder for each class, or its arrays as .npz."};
  if (has(4, "TFL3")) return FileKind{"a TensorFlow Lite model", kExportAdvice};
  if (has(0, "\xff\xd8\xff") || has(0, "\x89PNG")) return FileKind{"an image", "", false, !has(0, "\x89PNG")};
  return std::nullopt;
}

std::optional<FileKind> kind_of_file(const std::filesystem::path& path) {
  if (std::error_code ignored; !is_regular_file(path, ignored)) return std::nullopt;
  std::string start(512, '\0');
  start.resize(std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  return kind_of_content(start, path);
}

void refuse_known_kind(const std::filesystem::path& path, std::string_view wanted) {
  const std::optional<FileKind> kind = kind_of_file(path);
  if (kind && kind->noun != wanted)
    throw InputError("{} is {}, not {}.{}{}", path.string(), kind->noun, wanted, kind->advice.empty() ? "" : " ",
                     kind->advice);
}

}  // namespace soybean
