#include <zip.h>
#include <algorithm>

#include "data/formats/array.h"
#include "engine/core/fields.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"
#include "engine/device/host.h"

namespace soybean {
namespace {

/// The header is a Python dict, which is YAML once its tuple is a list.
StoredArray parse_npy(const std::string& source, const MappedFile& file) {
  const std::string_view bytes = file.text();
  const auto broken = [&] {
    return InputError("{} is truncated or damaged, or not a NumPy array. Save or copy it again.", source);
  };
  if (bytes.size() < 12 || !bytes.starts_with("\x93NUMPY")) throw broken();
  const size_t header_start = bytes[6] == 1 ? 10 : 12;
  size_t header_bytes = 0;
  for (size_t i = header_start; i-- > 8;) header_bytes = header_bytes * 256 + static_cast<uint8_t>(bytes[i]);
  if (header_bytes > std::min<size_t>(bytes.size() - header_start, 1 << 16)) throw broken();
  std::string text(bytes.substr(header_start, header_bytes));
  std::ranges::replace(text, '(', '[');
  std::ranges::replace(text, ')', ']');
  const YamlNode header = parse_yaml(text, source);
  const Fields fields(&header, "its header");

  // As in "<f4".
  const std::string type = fields.require("descr").text;
  const int64_t size =
      type.size() == 3 && std::string_view("fiub").find(type[1]) != std::string_view::npos ? type[2] - '0' : 0;
  if (size < 1 || size > 8)
    throw InputError("{} holds text, objects or records, and not plain numbers. Save labels as whole numbers from 0.",
                     source);
  StoredArray array{source, type[1] == 'b' ? "BOOL" : fmt::format("{:c}{}", std::toupper(type[1]), 8 * size),
                    fields.integers("shape", {0})};
  const size_t start = header_start + header_bytes;
  if (volume(array.shape) * array.element_bytes() != static_cast<int64_t>(bytes.size() - start)) throw broken();
  array.data = {file.data, file.data.get() + start};
  if (const bool by_columns = fields.boolean("fortran_order", false); by_columns || type[0] == '>')
    array.assign({array.data.get(), file.data.get() + file.bytes}, type[0] == '>', by_columns);
  return array;
}

/// Memory follows what the archive really has, and not what it claims.
MappedFile unpack(zip_t* archive, zip_uint64_t member, const std::string& source) {
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file(zip_fopen_index(archive, member, 0), zip_fclose);
  if (!file) throw InputError("cannot unpack {}: {}", source, zip_strerror(archive));
  zip_stat_t about{};
  zip_stat_index(archive, member, 0, &about);
  if (about.size > static_cast<zip_uint64_t>(available_memory()))
    throw InputError("{} does not fit in memory. Save it as .npy or safetensors, which are not read whole.", source);
  const auto bytes = std::make_shared<std::vector<std::byte>>();
  for (zip_int64_t got = 1; got > 0 && bytes->size() <= about.size;) {
    const size_t have = bytes->size();
    bytes->resize(std::min<size_t>(about.size + 1, have + (1 << 24)));
    got = zip_fread(file.get(), bytes->data() + have, bytes->size() - have);
    if (got < 0) throw InputError("cannot unpack {}: {}", source, zip_file_strerror(file.get()));
    bytes->resize(have + got);
  }
  return {{bytes, bytes->data()}, bytes->size()};
}

}  // namespace

StoredArray read_npy(const std::filesystem::path& path) {
  refuse_known_kind(path, "a NumPy array");
  return parse_npy(path, map_file(path, "a NumPy array"));
}

StoredArrays read_npz(const std::filesystem::path& path, FunctionRef<bool(const std::string&)> wanted) {
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard);
  if (!archive) throw InputError("{} is truncated or damaged. Save or copy it again.", path.string());
  StoredArrays arrays;
  for (zip_int64_t member = 0; member < zip_get_num_entries(archive.get(), 0); ++member) {
    const char* text = zip_get_name(archive.get(), member, 0);
    const std::filesystem::path name = text != nullptr ? text : "";
    if (name.extension() != ".npy" || !wanted(name.stem())) continue;
    const std::string source = fmt::format("{}: {}", path.string(), name.stem().string());
    arrays[name.stem()] = parse_npy(source, unpack(archive.get(), member, source));
  }
  return arrays;
}

}  // namespace soybean
