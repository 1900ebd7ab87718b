#include "data/formats/idx_file.h"

#include <zlib.h>

#include <array>
#include <memory>

#include "engine/core/error.h"
#include "engine/core/file.h"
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
  int read(uint8_t* bytes, size_t count) {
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

std::optional<int> read_rank(GzipFile& file) {
  constexpr uint32_t kUnsignedBytes = 0x08;
  const std::optional<uint32_t> magic = read_big_endian(file);
  if (!magic || *magic >> 8U != kUnsignedBytes) return std::nullopt;
  return static_cast<int>(*magic & 0xffU);
}

}  // namespace

std::optional<int> idx_rank(const std::filesystem::path& path) {
  GzipFile file(path);
  return file ? read_rank(file) : std::nullopt;
}

IdxFile read_idx(const std::filesystem::path& path) {
  GzipFile file(path);
  if (!file) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  const auto broken = [&](std::string_view how) {
    return InputError("{} is truncated or damaged: {}. Download or copy it again.", path.string(), how);
  };
  const std::optional<int> rank = read_rank(file);
  if (!rank) throw broken("it does not start as an IDX file of bytes");
  IdxFile idx{path, {}, {}};
  for (int dim = 0; dim < *rank; ++dim) {
    const std::optional<uint32_t> extent = read_big_endian(file);
    if (!extent) throw broken("it ends inside its header");
    idx.shape.push_back(*extent);
  }
  double claimed = 1;
  for (const int64_t extent : idx.shape) claimed *= static_cast<double>(extent);
  if (claimed > static_cast<double>(available_memory())) {
    throw InputError("{} says that it has shape {}, which does not fit in memory", path.string(), to_string(idx.shape));
  }

  // Reading one byte too many finds both extra data and the checksum at the end of a gzip stream.
  const int64_t expected = volume(idx.shape);
  // Memory follows what the file really has, and not what its header claims.
  idx.bytes.reserve(std::min(expected + 1, int64_t{1} << 26));
  for (int got = 1; got > 0 && std::ssize(idx.bytes) <= expected;) {
    const int64_t have = std::ssize(idx.bytes);
    idx.bytes.resize(std::min(expected + 1, have + (1 << 24)));
    got = file.read(idx.bytes.data() + have, idx.bytes.size() - have);
    idx.bytes.resize(have + got);
  }
  if (std::ssize(idx.bytes) != expected) {
    throw broken(fmt::format("shape {} needs {} bytes, and it has {}", to_string(idx.shape), format_count(expected),
                             std::ssize(idx.bytes) > expected ? "more" : format_count(std::ssize(idx.bytes))));
  }
  if (file.damaged()) throw broken("its gzip checksum is missing or wrong");
  return idx;
}

}  // namespace soybean
