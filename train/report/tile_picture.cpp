#include "train/report/tile_picture.h"

#include <fmt/format.h>

#include "engine/core/text.h"

namespace soybean {
namespace {

constexpr double kPictureWidth = 168;
constexpr double kPictureHeight = 72;
constexpr int kMostDrawn = 32;

struct Viewport {
  double x;
  double y;
  double width;
  double height;
};

/// "3", "0–3" or "0,4".
std::string list_holders(const std::vector<int>& holders) {
  if (holders.size() > 2 && holders.back() - holders.front() + 1 == std::ssize(holders)) {
    return fmt::format("{}–{}", holders.front(), holders.back());
  }
  std::vector<std::string> numbers;
  for (const int holder : holders) numbers.push_back(std::to_string(holder));
  return fmt::to_string(fmt::join(numbers, ","));
}

class Painter {
 public:
  Painter(const IndexSpace& space, const Access& access, const Split& split, const Plan& plan)
      : space_(space), access_(access), split_(split), plan_(plan), cuts_(plan.cuts) {}

  /// `holders` has the first device of each block that holds the view's part of the tensor.
  std::string paint(Viewport view, const std::vector<int>& holders, int cut) const {
    const bool last = cut == std::ssize(cuts_) || device_count(cuts_) / cut_stride(cuts_, cut) > kMostDrawn;
    if (last) return tile(view, holders, cut);
    const int dim = access_.dim_of(split_[cut]);
    std::string parts;
    std::vector<int> all;
    double before = 0;
    for (int side = 0; side < cuts_[cut]; ++side) {
      if (is_placed(split_[cut]) && side != side_placed(split_[cut])) continue;
      std::vector<int> there = holders;
      for (int& holder : there) holder += side * cut_stride(cuts_, cut);
      all.insert(all.end(), there.begin(), there.end());
      if (dim < 0) continue;
      Viewport part = view;
      double& size = dim % 2 == 0 ? part.height : part.width;
      (dim % 2 == 0 ? part.y : part.x) += before;
      before += size *= fraction_of(side, cuts_, plan_.shares, cut);
      parts += paint(part, there, cut + 1);
    }
    std::sort(all.begin(), all.end());
    return dim < 0 ? paint(view, all, cut + 1) : parts;
  }

 private:
  std::string tile(Viewport view, const std::vector<int>& holders, int cuts_drawn) const {
    const Box box = access_.box(index_ranges(space_, split_, Cuts(cuts_.begin(), cuts_.begin() + cuts_drawn),
                                             holders.front() / cut_stride(cuts_, cuts_drawn - 1), plan_.shares));
    const int block = cut_stride(cuts_, cuts_drawn - 1);
    std::vector<int> device_ids = holders;
    for (int& id : device_ids) id = plan_.device_id(id);
    const std::string names = list_holders(device_ids);
    std::string svg = fmt::format("<g{}><title>{} on {} {}</title>", box.empty() ? " opacity='.2'" : "", to_string(box),
                                  block > 1 ? fmt::format("the {} devices from", block) : "device", names);
    const double stripe = view.width / static_cast<double>(holders.size());
    for (size_t i = 0; i < holders.size(); ++i) {
      svg += fmt::format("<rect x='{:.1f}' y='{:.1f}' width='{:.1f}' height='{:.1f}' fill='{}'/>",
                         view.x + static_cast<double>(i) * stripe, view.y, stripe + 0.3, view.height,
                         device_colour(holders[i], device_count(cuts_)));
    }
    svg += fmt::format("<rect class='edge' x='{:.1f}' y='{:.1f}' width='{:.1f}' height='{:.1f}'/>", view.x, view.y,
                       view.width, view.height);
    if (block == 1 && view.height >= 9 && view.width >= 5.0 * static_cast<double>(names.size()) + 2) {
      svg += fmt::format("<text x='{:.1f}' y='{:.1f}'>{}</text>", view.x + view.width / 2, view.y + view.height / 2 + 3,
                         names);
    }
    return svg + "</g>";
  }

  const IndexSpace& space_;
  const Access& access_;
  const Split& split_;
  const Plan& plan_;
  const Cuts& cuts_;
};

}  // namespace

std::string device_colour(int device, int devices) {
  return fmt::format("hsl({},62%,78%)", (200 + 315 * device / devices) % 360);
}

std::string tile_picture(const IndexSpace& space, const Access& access, const Split& split, const Plan& plan) {
  return fmt::format("<svg viewBox='0 0 {0} {1}' width='{0}' height='{1}' role='img'>{2}</svg>", kPictureWidth,
                     kPictureHeight,
                     Painter(space, access, split, plan).paint({0, 0, kPictureWidth, kPictureHeight}, {0}, 0));
}

}  // namespace soybean
