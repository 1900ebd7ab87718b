#include "engine/core/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include <sys/mman.h>
#include <sys/stat.h>
#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {

std::string last_system_error() { return std::generic_category().message(errno); }

std::string read_text_file(const std::filesystem::path& path, size_t limit) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) throw InputError("{} is a folder; give a file", path.string());
  std::ifstream file(path, std::ios::binary);
  if (!file) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  std::string text;
  std::array<char, 1 << 14> block{};
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    text.append(block.data(), file.gcount());
    if (text.size() > limit) {
      throw InputError("{} is larger than {}, the limit for such a file; is it the right one?", path.string(),
                       format_bytes(static_cast<int64_t>(limit)));
    }
  }
  return text;
}

void check_can_write(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(path, ignored);
  if (exists(status) && !is_regular_file(status))
    throw InputError("cannot write {}: it is not a plain file", path.string());
  if (access(path.has_parent_path() ? path.parent_path().c_str() : ".", W_OK) != 0) {
    throw InputError("cannot write {}: {}", path.string(), last_system_error());
  }
}

void check_can_replace(const std::filesystem::path& path, std::string_view mark, std::string_view noun) {
  check_can_write(path);
  std::string start(4096, '\0');
  start.resize(std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  if (start.empty() || start.find(mark) != std::string::npos) return;
  throw InputError("{} exists and is not a {}, so it was left alone; give another file", path.string(), noun);
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)),
      partial_(fmt::format("{}.{}.partial", path_.string(), getpid())),
      file_(std::fopen(partial_.c_str(), "wb")) {
  if (file_ == nullptr) fail();
  // A process that is forked meanwhile would write any buffer again as it exits.
  std::setvbuf(file_, nullptr, _IONBF, 0);
}

AtomicFile::~AtomicFile() {
  if (file_ != nullptr) std::fclose(file_);
  std::error_code ignored;
  std::filesystem::remove(partial_, ignored);
}

void AtomicFile::write(const void* data, size_t bytes) {
  if (bytes > 0 && std::fwrite(data, 1, bytes, file_) != bytes) fail();
}

void AtomicFile::commit() {
  if (std::fflush(file_) != 0 || fsync(fileno(file_)) != 0) fail();
  if (std::fclose(std::exchange(file_, nullptr)) != 0) fail();
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) fail();
  sync_to_disk(path_.has_parent_path() ? path_.parent_path() : ".");
}

void AtomicFile::patch(int64_t offset, std::string_view bytes) {
  if (std::fflush(file_) != 0 || pwrite(fileno(file_), bytes.data(), bytes.size(), offset) != std::ssize(bytes)) fail();
}

void sync_to_disk(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  const bool failed = fsync(descriptor) != 0 && errno != EINVAL && errno != ENOTSUP;
  const std::string reason = last_system_error();
  close(descriptor);
  if (failed) throw RunError("cannot write {}: {}", path.string(), reason);
}

void AtomicFile::fail() const { throw RunError("cannot write {}: {}", path_.string(), last_system_error()); }

void write_text_file(const std::filesystem::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text.data(), text.size());
  file.commit();
}

bool has_extension(const std::filesystem::path& path, std::string_view extensions) {
  const std::string own = lower_case(path.extension().string());
  return !own.empty() && (extensions.ends_with(own) || extensions.find(own + " ") != std::string_view::npos);
}

MappedFile map_file(const std::filesystem::path& path, std::string_view wanted) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw InputError("cannot read {}: {}", path.string(), last_system_error());
  struct stat status = {};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  const auto bytes = static_cast<size_t>(status.st_size);
  void* pages = regular && bytes > 0 ? mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  const std::string reason = last_system_error();
  close(descriptor);
  if (!regular) throw InputError("{} is not a file; give {}", path.string(), wanted);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (pages == MAP_FAILED) throw InputError("cannot read {}: {}", path.string(), reason);
  if (pages == nullptr) return {};
  return {{static_cast<const std::byte*>(pages), [=](const std::byte*) { munmap(pages, bytes); }}, bytes};
}

void copy_whole_file(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::error_code error;
  if (equivalent(from, to, error)) return;
  create_directories(to.parent_path(), error);
  const std::filesystem::path partial = to.string() + ".partial";
  if (copy_file(from, partial, std::filesystem::copy_options::overwrite_existing, error)) rename(partial, to, error);
  if (error) throw RunError("cannot copy {} to {}: {}", from.string(), to.string(), error.message());
}

}  // namespace soybean
