#include "data/formats/idx_file.h"

#include <zlib.h>

#include <array>
#include <memory>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/file_kind.h"
#include "engine/core/text.h"
#include "engine/device/host.h"

namespace soybean {
namespace {

/// zlib reads files that are not compressed as they are.
class GzipFile {
 public:
  explicit GzipFile(const std::filesystem::path& path) : file_(gzopen(path.c_str(), "rb"), gzclose) {}

  explicit operator bool() const { return file_ != nullptr; }
  bool damaged() const { return status_ != Z_OK; }

  /// Returns how many bytes there were.
  int read(void* bytes, size_t count) {
    const int got = gzread(file_.get(), bytes, static_cast<unsigned>(count));
    // zlib reads ahead, and a later read may clear the error that an earlier one met.
    if (status_ == Z_OK) gzerror(file_.get(), &status_);
    return std::max(got, 0);
  }

 private:
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
  int status_ = Z_OK;
};

std::optional<uint32_t> read_big_endian(GzipFile& file) {
  std::array<uint8_t, 4> bytes{};
  if (file.read(bytes.data(), bytes.size()) != 4) return std::nullopt;
  uint32_t value = 0;
  for (const uint8_t byte : bytes) value = value << 8U | byte;
  return value;
}

struct IdxMagic {
  const char* type;
  int rank;
};

std::optional<IdxMagic> read_magic(GzipFile& file) {
  const std::map<uint32_t, const char*> types = {{0x08, "U8"},  {0x09, "I8"},  {0x0b, "I16"},
                                                 {0x0c, "I32"}, {0x0d, "F32"}, {0x0e, "F64"}};
  const std::optional<uint32_t> magic = read_big_endian(file);
  if (!magic || !types.contains(*magic >> 8U)) return std::nullopt;
  return IdxMagic{types.at(*magic >> 8U), static_cast<int>(*magic & 0xffU)};
}

}  // namespace

bool is_named_as_idx(const std::filesystem::path& path) {
  const std::string name = lower_case(path.filename().string());
  return name.ends_with("-ubyte") || name.ends_with("-ubyte.gz") || matches_pattern("*[-.]idx[1-4]-*", name);
}

std::optional<int> idx_rank(const std::filesystem::path& path) {
  GzipFile file(path);
  const std::optional<IdxMagic> magic = file ? read_magic(file) : std::nullopt;
  return magic ? std::optional(magic->rank) : std::nullopt;
}

StoredArray read_idx(const std::filesystem::path& path) {
  GzipFile file(path);
  if (!file) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  const auto broken = [&](std::string_view how) {
    return InputError("{} is truncated or damaged: {}. Download or copy it again.", path.string(), how);
  };
  const std::optional<IdxMagic> magic = read_magic(file);
  if (!magic && path.extension() != ".gz") refuse_known_kind(path, "an IDX file");
  if (!magic) throw broken("it does not start as an IDX file");
  StoredArray idx{path, magic->type, {}};
  for (int dim = 0; dim < magic->rank; ++dim) {
    const std::optional<uint32_t> extent = read_big_endian(file);
    if (!extent) throw broken("it ends inside its header");
    idx.shape.push_back(*extent);
  }
  auto claimed = static_cast<double>(idx.element_bytes());
  for (const int64_t extent : idx.shape) claimed *= static_cast<double>(extent);
  if (claimed > static_cast<double>(available_memory())) {
    throw InputError("{} says that it has shape {}, which does not fit in memory", path.string(), to_string(idx.shape));
  }

  // Reading one byte too many finds both extra data and the checksum at the end of a gzip stream.
  const int64_t expected = volume(idx.shape) * idx.element_bytes();
  std::vector<std::byte> bytes;
  // Memory follows what the file really has, and not what its header claims.
  bytes.reserve(std::min(expected + 1, int64_t{1} << 26));
  for (int got = 1; got > 0 && std::ssize(bytes) <= expected;) {
    const int64_t have = std::ssize(bytes);
    bytes.resize(std::min(expected + 1, have + (1 << 24)));
    got = file.read(bytes.data() + have, bytes.size() - have);
    bytes.resize(have + got);
  }
  if (std::ssize(bytes) != expected) {
    throw broken(fmt::format("shape {} needs {} bytes, and it has {}", to_string(idx.shape), format_count(expected),
                             std::ssize(bytes) > expected ? "more" : format_count(std::ssize(bytes))));
  }
  if (file.damaged()) throw broken("its gzip checksum is missing or wrong");
  idx.assign(std::move(bytes), true);
  return idx;
}

}  // namespace soybean
