#include "train/run/event_log.h"

#include <chrono>

#include <bit>
#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

// Each record holds one of TensorFlow's Event messages. Those need three of protobuf's wire types, and protobuf itself
// is optional in this build.

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

std::string integer_field(unsigned field, uint64_t value) { return varint(field << 3U) + varint(value); }
std::string nested_field(unsigned field, const std::string& value) {
  return varint(field << 3U | 2U) + varint(value.size()) + value;
}
template <typename Real>
std::string real_field(unsigned field, Real value) {
  return varint(field << 3U | (sizeof value == 8 ? 1U : 5U)) + bytes_of(value);
}

/// The bytes and their CRC-32C, masked as a TFRecord has it.
std::string with_checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1U ^ (crc & 1U) * 0x82f63b78U;
  }
  return bytes + bytes_of(std::rotr(~crc, 15) + 0xa282ead8U);
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

EventLog::EventLog(const std::filesystem::path& folder, int64_t done)
    : path_(folder / fmt::format("events.out.tfevents.{:.6f}.soybean", seconds_now())) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (done == 0 && matches_pattern("events.out.tfevents.*.soybean", entry.path().filename().string()))
      remove(entry.path());
  }
  file_.open(path_, std::ios::binary);
  constexpr unsigned kFileVersion = 3;
  constexpr unsigned kSessionLog = 7;
  append(0, nested_field(kFileVersion, "brain.Event:2"));
  // The status START.
  append(done + 1, nested_field(kSessionLog, integer_field(1, 1)));
}

void EventLog::record(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
  constexpr unsigned kSummary = 5;
  std::string values;
  for (const auto& [tag, value] : scalars)
    values += nested_field(1, nested_field(1, tag) + real_field(2, static_cast<float>(value)));
  append(step, nested_field(kSummary, values));
}

void EventLog::append(int64_t step, const std::string& content) {
  const std::string event = real_field(1, seconds_now()) + integer_field(2, step) + content;
  if (!(file_ << with_checksum(bytes_of(uint64_t{event.size()})) << with_checksum(event) << std::flush))
    throw RunError("cannot write {}: {}", path_.string(), last_system_error());
}

}  // namespace soybean
