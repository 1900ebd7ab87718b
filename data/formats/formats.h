#pragma once

#include "data/open_data.h"

namespace soybean {

// Each throws InputError. Those that give an optional give nothing for a folder that has no data of their kind.

/// IDX files as MNIST and its relatives ship them, gzipped or not. Files named with "t10k", "test" or "val" are held
/// out.
std::optional<DataParts> open_idx_folder(const std::filesystem::path& folder, const DataRequest& request);
/// Of the data sets in a folder, the one that this file belongs to.
DataParts open_idx_set(const std::filesystem::path& file, const DataRequest& request);

/// The binary version of CIFAR-10 or CIFAR-100, in the folder or in the one that its archive makes there.
std::optional<DataParts> open_cifar_folder(const std::filesystem::path& folder, const DataRequest& request);

/// Images, with a folder for each class or a table of labels, and perhaps a folder for each split.
std::optional<DataParts> open_image_folder(const std::filesystem::path& folder, const DataRequest& request);
/// The images that a table names. It gives nothing if the table has no labels, and they are needed.
std::optional<DataParts> open_label_table(const std::filesystem::path& table, const DataRequest& request);

/// Samples and their labels in a safetensors or .npz file, or in a .npy file and the one beside it.
DataParts open_array_file(const std::filesystem::path& path, const DataRequest& request);
/// The same in a folder of .npy or .npz files, unless it has folders of images.
std::optional<DataParts> open_array_folder(const std::filesystem::path& folder, const DataRequest& request);

/// A safetensors or .npz file with an array for each of the request's fields, and y.
DataParts open_named_arrays(const std::filesystem::path& path, const DataRequest& request);

/// Rows of tokens, a stream of them or text; or a folder with one or more such files for each split.
DataParts open_tokens(const std::filesystem::path& path, const DataRequest::Tokens& request);

}  // namespace soybean
