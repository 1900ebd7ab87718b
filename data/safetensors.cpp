#include "data/safetensors.h"

#include <zlib.h>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "data/formats/array.h"
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
/// Any quote inside a JSON string is escaped, so this can only be the key and the start of its value.
constexpr std::string_view kChecksumKey = R"("checksum":")";
constexpr std::string_view kNoChecksum = "00000000";

/// The format's name for each ElementType.
constexpr std::array<const char*, 4> kTypeNames = {"F32", "BF16", "I32", "U8"};

uLong add_to_crc(uLong crc, const void* data, size_t bytes) {
  return bytes == 0 ? crc : crc32_z(crc, static_cast<const Bytef*>(data), bytes);
}

int64_t bytes_of(const std::string& dtype) {
  static const std::map<std::string, int64_t> sizes = {
      {"F64", 8}, {"I64", 8}, {"U64", 8}, {"F32", 4}, {"I32", 4},  {"U32", 4},     {"F16", 2},    {"BF16", 2},
      {"I16", 2}, {"U16", 2}, {"I8", 1},  {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};
  const auto found = sizes.find(dtype);
  if (found == sizes.end()) throw InputError("it has a tensor of unknown type '{}'", dtype);
  return found->second;
}

Shape read_counts(const nlohmann::json& list) {
  Shape counts;
  for (const nlohmann::json& item : list) {
    if (!list.is_array() || !item.is_number_unsigned() || item.get<uint64_t>() > uint64_t{1} << 60U) {
      throw InputError("its header has {} where a count should be", item.dump());
    }
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path.string()) {
  refuse_known_kind(path, "a safetensors file");
  MappedFile file = map_file(path, "a safetensors file");
  mapping_ = std::move(file.data);
  file_bytes_ = file.bytes;
  try {
    read_header();
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} is not a valid safetensors file: its header is damaged ({})", path_, error.what());
  } catch (const InputError& error) {
    throw InputError("{} is not a valid safetensors file: {}", path_, error.what());
  }
}

void SafetensorsFile::read_header() {
  const size_t file_bytes = file_bytes_;
  const auto truncated = [&](uint64_t needed) {
    return InputError("it is truncated, with {} bytes of at least {}. Copy or save it again.",
                      format_count(static_cast<int64_t>(file_bytes)), format_count(static_cast<int64_t>(needed)));
  };
  uint64_t header_bytes = 0;
  if (file_bytes < sizeof header_bytes) throw truncated(sizeof header_bytes);
  std::memcpy(&header_bytes, mapping_.get(), sizeof header_bytes);
  if (header_bytes > kMaxHeaderBytes) throw InputError("it does not start with the length of a header");
  const uint64_t data_start = sizeof header_bytes + header_bytes;
  if (file_bytes < data_start) throw truncated(data_start);

  const char* text = reinterpret_cast<const char*>(mapping_.get()) + sizeof header_bytes;
  const auto header = nlohmann::json::parse(text, text + header_bytes, [](int depth, auto /*event*/, auto& /*value*/) {
    if (depth > 4) throw InputError("its header is nested too deeply");
    return true;
  });
  if (!header.is_object()) throw InputError("its header is not a JSON object");

  std::multimap<Range, std::string> ranges;
  for (const auto& [name, fields] : header.items()) {
    if (name == "__metadata__") {
      for (const auto& [key, value] : fields.items()) {
        if (value.is_string()) metadata_[key] = value.get<std::string>();
      }
      continue;
    }
    const Entry& entry = entries_[name] = {fields.at("dtype").get<std::string>(), read_counts(fields.at("shape"))};
    const Shape offsets = read_counts(fields.at("data_offsets"));
    if (offsets.size() != 2 || offsets[1] - offsets[0] != volume(entry.shape) * bytes_of(entry.dtype)) {
      throw InputError("tensor '{}' has shape {} but offsets {}", name, to_string(entry.shape), to_string(offsets));
    }
    ranges.emplace(Range{offsets[0], offsets[1]}, name);
  }
  int64_t end = 0;
  for (const auto& [range, name] : ranges) {
    if (range.begin != std::exchange(end, range.end))
      throw InputError("tensor '{}' overlaps another or follows a gap", name);
  }
  if (file_bytes < data_start + end) throw truncated(data_start + end);
  if (file_bytes > data_start + end)
    throw InputError("it has {} bytes after its last tensor", file_bytes - data_start - end);
  for (const auto& [range, name] : ranges) entries_[name].data = mapping_.get() + data_start + range.begin;
}

std::vector<std::string> SafetensorsFile::names(const std::string& key) const {
  const auto found = metadata_.find(key);
  if (found == metadata_.end()) return {};
  if (const std::optional<std::vector<std::string>> list = parse_names(found->second)) return *list;
  throw InputError("{}: its metadata '{}' must be a JSON list of names", path_, key);
}

std::optional<std::vector<std::string>> parse_names(const std::string& text) {
  const auto flat = [](int depth, auto /*event*/, auto& /*value*/) { return depth <= 2; };
  const auto list = nlohmann::json::parse(text, flat, false);
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), [](const auto& item) { return item.is_string(); }))
    return std::nullopt;
  return list.get<std::vector<std::string>>();
}

std::string format_names(const std::vector<std::string>& names) {
  return nlohmann::json(names).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool SafetensorsFile::checksum_holds() const {
  const std::string_view file(reinterpret_cast<const char*>(mapping_.get()), file_bytes_);
  const size_t key = metadata_.contains("checksum") ? file.find(kChecksumKey) : std::string_view::npos;
  if (key == std::string_view::npos || key + kChecksumKey.size() + kNoChecksum.size() > file.size()) return false;
  const size_t digits = key + kChecksumKey.size();
  uLong crc = 0;
  for (const std::string_view part : {file.substr(0, digits), kNoChecksum, file.substr(digits + kNoChecksum.size())}) {
    crc = add_to_crc(crc, part.data(), part.size());
  }
  return file.substr(digits, kNoChecksum.size()) == fmt::format("{:08x}", crc);
}

bool SafetensorsFile::is_real(const std::string& dtype) {
  return dtype == "F32" || dtype == "F16" || dtype == "BF16" || dtype == "F64";
}

HostTensor SafetensorsFile::read(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  SOYBEAN_ASSERT(is_real(entry.dtype));
  HostTensor tensor(entry.shape);
  StoredArray{name, entry.dtype, entry.shape, {mapping_, entry.data}}.read(0, tensor.values);
  return tensor;
}

TensorView SafetensorsFile::view(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) throw InputError("{} has no tensor '{}'", path_, name);
  const Entry& entry = found->second;
  const auto* const type = std::ranges::find(kTypeNames, entry.dtype);
  if (type == kTypeNames.end())
    throw InputError("{}: '{}' has type {}; save it as F32, BF16, I32 or U8", path_, name, entry.dtype);
  return {entry.shape, ConstElementPointer(entry.data, static_cast<ElementType>(type - kTypeNames.begin()))};
}

void write_safetensors(const std::filesystem::path& path, const SafetensorsContents& contents,
                       FunctionRef<HostTensor(const std::string&)> read, FunctionRef<void()> before_commit) {
  nlohmann::json header = {{"__metadata__", contents.metadata}};
  header["__metadata__"]["format"] = "pt";
  if (contents.checksum) header["__metadata__"]["checksum"] = kNoChecksum;
  int64_t offset = 0;
  const auto describe = [&](const std::string& name, const std::string& dtype, const Shape& shape) {
    const int64_t end = offset + volume(shape) * bytes_of(dtype);
    header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {std::exchange(offset, end), end}}};
  };
  // Wider types come first, so that every element is aligned.
  const auto for_raw_of = [&](std::initializer_list<int64_t> widths, auto visit) {
    for (const int64_t width : widths) {
      for (const auto& [name, tensor] : contents.raw) {
        if (bytes_of(tensor.dtype) == width) visit(name, tensor);
      }
    }
  };
  const auto describe_raw = [&](const std::string& name, const RawTensor& tensor) {
    SOYBEAN_ASSERT(std::ssize(tensor.bytes) == volume(tensor.shape) * bytes_of(tensor.dtype));
    describe(name, tensor.dtype, tensor.shape);
  };
  for (const auto& [name, count] : contents.counters) describe(name, "I64", {});
  for_raw_of({8, 4}, describe_raw);
  for (const auto& [name, shape] : contents.shapes)
    describe(name, kTypeNames[static_cast<size_t>(contents.type)], shape);
  for_raw_of({2, 1}, describe_raw);
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const uint64_t length = text.size();

  AtomicFile file(path);
  uLong crc = 0;
  const auto write = [&](const void* data, size_t bytes) {
    file.write(data, bytes);
    if (contents.checksum) crc = add_to_crc(crc, data, bytes);
  };
  write(&length, sizeof length);
  write(text.data(), text.size());
  for (const auto& [name, count] : contents.counters) write(&count, sizeof count);
  const auto write_raw = [&](const std::string& /*name*/, const RawTensor& tensor) {
    write(tensor.bytes.data(), tensor.bytes.size());
  };
  for_raw_of({8, 4}, write_raw);
  for (const auto& [name, shape] : contents.shapes) {
    const HostTensor tensor = read(name);
    SOYBEAN_ASSERT(tensor.shape == shape && is_floating(contents.type));
    if (contents.type == ElementType::Float32) {
      write(tensor.values.data(), tensor.values.size() * kElementBytes);
    } else {
      const std::vector<BFloat16> halves(tensor.values.begin(), tensor.values.end());
      write(halves.data(), halves.size() * sizeof(BFloat16));
    }
  }
  for_raw_of({2, 1}, write_raw);
  if (contents.checksum)
    file.patch(static_cast<int64_t>(sizeof length + text.find(kChecksumKey) + kChecksumKey.size()),
               fmt::format("{:08x}", crc));
  before_commit();
  file.commit();
}

}  // namespace soybean
