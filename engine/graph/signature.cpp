#include "engine/graph/signature.h"

#include <cctype>

#include "engine/core/error.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

class SignatureParser {
 public:
  explicit SignatureParser(std::string_view text) : text_(text), rest_(text) {}

  std::vector<Signature::Operand> operands() {
    std::vector<Signature::Operand> list;
    do {
      list.push_back(operand());
    } while (accept(","));
    return list;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail(fmt::format("'{}'", token));
  }

  void expect_end() {
    if (!accept("") || !rest_.empty()) fail("the end");
  }

 private:
  Signature::Operand operand() {
    Signature::Operand result;
    result.name = name();
    expect("[");
    if (accept("]")) return result;
    do {
      result.open = accept("...");
      if (!result.open) result.dims.push_back(dim());
    } while (!result.open && accept(","));
    expect("]");
    return result;
  }

  Signature::Dim dim() {
    if (!accept("(")) return {name()};
    Signature::Dim factors;
    do {
      factors.push_back(name());
    } while (accept(","));
    expect(")");
    return factors;
  }

  std::string name() {
    accept("");
    size_t length = 0;
    while (length < rest_.size() && (std::isalnum(rest_[length]) != 0 || rest_[length] == '_')) ++length;
    if (length == 0) fail("a name");
    std::string word(rest_.substr(0, length));
    rest_.remove_prefix(length);
    return word;
  }

  bool accept(std::string_view token) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  [[noreturn]] void fail(std::string_view wanted) const {
    throw InputError("signature '{}': expected {} at '{}'", text_, wanted, rest_);
  }

  std::string_view text_;
  std::string_view rest_;
};

int position_of(const std::vector<Signature::Operand>& operands, std::string_view name) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].name == name) return static_cast<int>(i);
  }
  throw InputError("the signature has no operand '{}' on that side", name);
}

}  // namespace

Signature::Signature(std::string_view text) {
  SignatureParser parser(text);
  inputs_ = parser.operands();
  parser.expect("->");
  outputs_ = parser.operands();
  parser.expect_end();
}

Signature& Signature::window(std::string index, std::string over, Window window) {
  windows_.push_back({std::move(index), std::move(over), window});
  return *this;
}

Signature& Signature::whole(std::string index) {
  wholes_.push_back(std::move(index));
  return *this;
}

Signature& Signature::extent(std::string index, int64_t extent) {
  extents_.emplace_back(std::move(index), extent);
  return *this;
}

Signature& Signature::reduction(std::string_view output, Reduction reduction) {
  outputs_[position_of(outputs_, output)].reduction = reduction;
  return *this;
}

Signature& Signature::in_place(std::string_view output, std::string_view input) {
  outputs_[position_of(outputs_, output)].in_place = position_of(inputs_, input);
  return *this;
}

Signature& Signature::alias(std::string_view output, std::string_view input) {
  SOYBEAN_ASSERT(outputs_.size() == 1);
  outputs_[0].alias = true;
  return in_place(output, input).flops(0);
}

std::string Signature::Operand::indices() const {
  std::vector<std::string> words;
  for (const Dim& dim : dims) words.push_back(dim.size() == 1 ? dim.front() : fmt::format("({})", fmt::join(dim, ",")));
  if (open) words.emplace_back("...");
  return fmt::format("[{}]", fmt::join(words, ","));
}

Signature& Signature::never_in_place() {
  for (Operand& output : outputs_) output.in_place = -1;
  return *this;
}

Signature& Signature::flops(double per_point) {
  flops_ = per_point;
  return *this;
}

Signature& Signature::overwrites(std::string_view output) {
  outputs_[position_of(outputs_, output)].overwrites = true;
  return in_place(output, output);
}

template <typename Mark>
Signature& Signature::mark_operand(std::string_view name, Mark mark) {
  bool found = false;
  for (std::vector<Operand>* side : {&inputs_, &outputs_}) {
    for (Operand& operand : *side) {
      if (operand.name != name) continue;
      mark(operand);
      found = true;
    }
  }
  if (!found) throw InputError("the signature has no operand '{}'", name);
  return *this;
}

Signature& Signature::type(std::string_view operand, ElementType type) {
  return mark_operand(operand, [=](Operand& marked) { marked.type = type; });
}

Signature& Signature::as_stored(std::string_view input) {
  return mark_operand(input, [](Operand& marked) { marked.as_stored = true; });
}

Signature& Signature::order(std::string_view operand, StorageOrder order) {
  return mark_operand(operand, [=](Operand& marked) { marked.order = order; });
}

Signature& Signature::order(StorageOrder order) {
  for (Operand& input : inputs_) input.order = order;
  for (Operand& output : outputs_) output.order = order;
  return *this;
}

Signature& Signature::any_float() {
  any_float_ = true;
  return *this;
}

Signature& Signature::product() {
  product_ = true;
  return any_float();
}

Signature& Signature::any_order() {
  any_order_ = true;
  return *this;
}

Signature& Signature::role(std::string index, IndexRole role) {
  roles_.emplace_back(std::move(index), role);
  return *this;
}

Signature& Signature::on_partials() {
  on_partials_ = true;
  return *this;
}

}  // namespace soybean
