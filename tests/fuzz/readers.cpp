#include "tests/fuzz/readers.h"

#include <unistd.h>

#include <fstream>

#include "data/fields.h"
#include "data/formats/idx_file.h"
#include "data/formats/image_list.h"
#include "data/image/image_file.h"
#include "engine/core/file.h"
#include "models/classifier.h"
#include "models/model_words.h"
#include "models/onnx/onnx_file.h"
#include "models/weights_file.h"
#include "models/yaml/model_file.h"
#include "tiling/cost/traffic.h"
#include "tiling/plan/baselines.h"
#include "tiling/plan/topology_file.h"
#include "tiling/report/plan_file.h"
#include "train/checkpoint.h"
#include "train/run/metrics_log.h"

namespace soybean {
namespace {

namespace fs = std::filesystem;
using Contents = std::vector<std::string>;

Contents files_in(const fs::path& folder, std::string_view ending) {
  Contents contents;
  for (const fs::directory_entry& entry : visible_entries(folder)) {
    if (entry.path().string().ends_with(ending)) contents.push_back(read_text_file(entry.path(), 1 << 20));
  }
  return contents;
}

void read_model_file(const fs::path& path) {
  const Model model = read_model(open_model_file(path));
  // What a run writes as its config.yaml must be the same model.
  try {
    SOYBEAN_ASSERT(model_in_words(read_model(parse_yaml(format_yaml(model.file), "config.yaml"), model.imported)) ==
                   model_in_words(model));
  } catch (const InputError& error) {
    throw std::logic_error(error.what());
  }
  const Network network = build_network(model, 2);
  predict_traffic(*network.graph, random_plan(*network.graph, {2}, 0));
}

void read_samples(const Dataset& data, const Shape& input) {
  Shape one = input;
  one.insert(one.begin(), 1);
  std::vector<float> tile(volume(one));
  for (const int64_t sample : {int64_t{0}, data.size() - 1}) {
    data.read(sample, Box(one), std::nullopt, tile.data());
    data.read(sample, Box(one), Random(data.label(sample)), tile.data());
  }
}

DataRequest small_images() { return {{3, 5, 6}, {{0}, {1}, 7, true, true}}; }

void read_tokens(const fs::path& path) {
  const DataParts parts = open_data(path, {.input = {}, .tokens = DataRequest::Tokens{256, 64, 4}});
  std::vector<float> labels(parts.row_length);
  parts.train->read_field(parts.train->size() - 1, kLabelsField, labels);
}

void read_image(const fs::path& path) {
  // A legal image may be a gigabyte, which says nothing new and takes seconds.
  const ImageHeader header = EncodedImage(read_image_file(path)).header();
  if (header.height * header.width > 1 << 20) return;
  check_image_file(path, false);
  const auto images = std::make_shared<ImageList>();
  images->add(path, 0);
  read_samples(*make_image_data(path, images, small_images()), small_images().input);
}

void read_tensors(const fs::path& path) {
  const SafetensorsFile file(path);
  for (const auto& [name, entry] : file.entries()) {
    if (SafetensorsFile::is_real(entry.dtype)) file.read(name);
  }
  file.names("classes");
  if (file.metadata().contains("step")) {
    SOYBEAN_ASSERT(Checkpoint(path).step() >= 0);
  } else {
    read_samples(*open_data(path, {.input = {19}}).train, {19});
  }
}

const Graph& planned_graph() {
  static const Network network = build_network(read_model(open_model_file("alexnet-small")), 8);
  return *network.graph;
}

std::vector<FileReader> list_readers() {
  using namespace std::string_literals;
  std::vector<FileReader> readers = {
      {"model",
       [] {
         Contents models = files_in("tests/fixtures/pytorch/residual", ".yaml");
         for (const char* name : {"gated", "alexnet_momentum", "avg_pool_adamw"})
           models.push_back(files_in("tests/fixtures/pytorch/"s + name, ".yaml").at(0));
         models.emplace_back("{input: [2], layers: [&a {type: linear, out: 2}, {<<: *a, name: \"b\"}]}");
         return models;
       },
       read_model_file},
      {"topology", [] { return files_in("configs/topologies", ".yaml"); },
       [](const fs::path& path) {
         const Topology topology = read_topology(path);
         topology.machine(topology.cuts(topology.each.empty() ? 12 : topology.devices()));
       }},
      {"plan",
       [] {
         return Contents{format_plan(planned_graph(), random_plan(planned_graph(), {3, 2}, 1), "net"),
                         format_plan(planned_graph(), random_mixed_plan(planned_graph(), {3, 2}, 2), "net")};
       },
       [](const fs::path& path) { predict_traffic(planned_graph(), read_plan(path, planned_graph())); }},
      {"safetensors",
       [] {
         return Contents{files_in("tests/fixtures/pytorch/linear_sgd", "data.safetensors").at(0),
                         files_in("tests/fixtures/checkpoint-v1", "checkpoint.safetensors").at(0)};
       },
       read_tensors},
      {"idx",
       [] {
         return Contents{"\0\0\x08\3\0\0\0\2\0\0\0\2\0\0\0\3"s + "abcdefghijkl", "\0\0\x08\1\0\0\0\2\1\0"s};
       },
       [](const fs::path& path) { read_idx(path); }},
      {"npy",
       [] {
         const auto npy = [](const std::string& header) {
           return "\x93NUMPY\1\0"s + static_cast<char>(header.size()) + '\0' + header + std::string(24, '\1');
         };
         return Contents{npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }\n"),
                         npy("{'descr': '>i2', 'fortran_order': True, 'shape': (4, 3), }\n")};
       },
       [](const fs::path& path) {
         read_samples(*open_data(path, {.input = {3}, .answers = DataRequest::Answers::None}).train, {3});
       }},
      {"csv",
       [] {
         return Contents{"image,label,split\r\na,\"x, \"\"y\"\"\",train\r\nb.pgm,3.0,val\r\n",
                         "\xef\xbb\xbf;file;p;q\n0;a.pgm;0;1\n\n1;b;1;0"};
       },
       [](const fs::path& path) {
         for (const char* name : {"a.pgm", "b.pgm"}) std::ofstream(path.parent_path() / name) << "P2 1 1 9 5\n";
         open_data(path, small_images());
       },
       "labels.csv"},
      {"shards", [] { return Contents{R"({"metadata": {"total_size": 8}, "weight_map": {"a": "one", "b": "one"}})"}; },
       [](const fs::path& path) {
         copy_file("tests/fixtures/pytorch/linear_sgd/initial.safetensors", path.parent_path() / "one");
         SOYBEAN_ASSERT(!WeightsFile(path).entries().empty());
       },
       "model.safetensors.index.json"},
      {"cifar", [] { return Contents{std::string(2 * 3073, '\3')}; },
       [](const fs::path& path) {
         read_samples(*open_data(path.parent_path(), small_images()).train, small_images().input);
       },
       "data_batch_1.bin"},
      {"metrics",
       [] {
         return Contents{R"({"step":1,"loss":2.5})"
                         "\n"
                         R"({"step":1,"val_loss":2.1,"val_samples":4})"
                         "\n"};
       },
       [](const fs::path& path) {
         SOYBEAN_ASSERT(read_metrics(path, 1).bytes <= static_cast<int64_t>(file_size(path)));
       }},
      {"config",
       [] {
         Contents configs;
         for (const char* name : {"gpt2", "llama_grouped", "vit"})
           configs.push_back(files_in("tests/fixtures/transformers/"s + name, "config.json").at(0));
         return configs;
       },
       read_model_file, "config.json"},
      {"tokens",
       [] {
         return Contents{files_in("tests/fixtures/transformers/gpt2", "data.safetensors").at(0),
                         "\x88\xd8\x34\1\1\0\0\0\4"s + std::string(1015, '\0') + "\1\0\2\0\3\0\4\0"s};
       },
       read_tokens, "tokens.bin"},
      {"token-lines",
       [] {
         return Contents{R"({"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 0]})"
                         "\n"
                         R"({"input_ids": [4], "labels": [4], "attention_mask": [1], "id": "a"})"};
       },
       read_tokens, "tokens.jsonl"},
      {"image", [] { return files_in("tests/fixtures/images/odd", ""); }, read_image},
  };
  if (has_onnx()) {
    const auto seeds = [] {
      Contents models;
      for (const char* kind :
           {"-crafted.onnx", "-tf2onnx.onnx", "gated-torchscript.onnx", "view-torchscript-dynamic.onnx",
            "resnet-recipe-opset9.onnx", "lrn-recipe.onnx", "uneven-dynamo.onnx", "habits-recipe.onnx"}) {
        for (const std::string& model : files_in("tests/fixtures/onnx", kind)) models.push_back(model);
      }
      for (const char* name : {"text-dynamo.onnx", "unet-recipe.onnx", "vit-old.onnx"})
        models.push_back(files_in("tests/fixtures/onnx/general", name).at(0));
      return models;
    };
    readers.push_back({"onnx", seeds, read_model_file, "model.onnx"});
  }
  return readers;
}

}  // namespace

bool FileReader::accepts(std::string_view content) const {
  struct Folder {
    fs::path path = fs::temp_directory_path() / fmt::format("soybean-reader-{}", getpid());
    ~Folder() { fs::remove_all(path); }
  };
  const Folder folder;
  fs::create_directory(folder.path);
  std::ofstream(folder.path / file_name, std::ios::binary) << content;
  try {
    read(folder.path / file_name);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

const std::vector<FileReader>& file_readers() {
  static const std::vector<FileReader> readers = list_readers();
  return readers;
}

}  // namespace soybean
