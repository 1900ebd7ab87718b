#include <cmath>

#include "data/formats/image_list.h"
#include "data/safetensors.h"
#include "tests/support/catch.h"

namespace soybean {
namespace {

constexpr const char* kPhotos = "tests/fixtures/images/photos/";

std::unique_ptr<Dataset> one_image(const std::string& path, const Shape& input, const Preprocessing& preprocessing) {
  const auto images = std::make_shared<ImageList>();
  images->add(path, 0);
  return make_image_data(path, images, {input, preprocessing});
}

HostTensor read_whole(const Dataset& data, const Shape& input, const std::optional<Random>& augmentation = {}) {
  HostTensor whole({1, input[0], input[1], input[2]});
  std::vector<float> tile(whole.values.size());
  data.read(0, Box(whole.shape), augmentation, tile.data());
  whole.write_tile(Box(whole.shape), tile.data());
  return whole;
}

double mean_gap(const HostTensor& a, const HostTensor& b) {
  double sum = 0;
  for (size_t i = 0; i < a.values.size(); ++i) sum += std::abs(a.values[i] - b.values.at(i));
  return sum / static_cast<double>(a.values.size());
}

TEST_CASE("resizing and cropping are within 1/255 of torchvision's on average", "[data]") {
  const SafetensorsFile expected(std::string(kPhotos) + "expected.safetensors");
  REQUIRE(expected.entries().size() > 5);
  for (const auto& [name, entry] : expected.entries()) {
    // As in "cat.jpg|resize=37|32x32".
    Preprocessing preprocessing;
    preprocessing.resize = std::stoi(name.substr(name.find('=') + 1));
    const double gap = mean_gap(
        read_whole(*one_image(kPhotos + name.substr(0, name.find('|')), entry.shape, preprocessing), entry.shape),
        expected.read(name));
    INFO(name << " differs by " << 255 * gap << " levels");
    CHECK(gap < 1.0 / 255);
  }
}

TEST_CASE("a random crop of each odd image is that of its clean twin", "[data]") {
  const Shape input = {3, 9, 14};
  Preprocessing preprocessing;
  preprocessing.random_resized_crop = preprocessing.flip = true;
  for (const auto& entry : visible_entries("tests/fixtures/images/odd")) {
    const auto odd = one_image(entry.path(), input, preprocessing);
    const auto twin =
        one_image("tests/fixtures/images/clean/" + entry.path().stem().string() + ".png", input, preprocessing);
    for (uint64_t seed = 0; seed < 12; ++seed) {
      CAPTURE(entry.path(), seed);
      CHECK(mean_gap(read_whole(*odd, input, Random(seed)), read_whole(*twin, input, Random(seed))) < 1.0 / 255);
    }
  }
}

}  // namespace
}  // namespace soybean
