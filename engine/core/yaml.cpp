#include "engine/core/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <set>
#include <sstream>

#include "engine/core/error.h"
#include "engine/core/file.h"
#include "engine/core/text.h"

namespace soybean {
namespace {

/// Characters that look harmless in an editor, and that YAML's own messages do not name.
std::string likely_cause(const std::string& text) {
  const auto has = [&](const char* part) { return text.find(part) != std::string::npos; };
  if (has("\n\t") || has(" \t")) return "; indent with spaces, not tabs";
  if (has("\xc2\xa0")) return "; replace its no-break spaces with plain ones";
  if (has("```")) return "; remove the lines of ```";
  return has("\r") && !has("\n") ? "; save it with LF or CRLF line ends" : "";
}

/// Where the latest document and the latest scalar began.
struct LastPlaces final : YAML::EventHandler {
  YAML::Mark document = YAML::Mark::null_mark();
  YAML::Mark scalar = YAML::Mark::null_mark();

  void OnDocumentStart(const YAML::Mark& mark) override { document = mark; }
  void OnScalar(const YAML::Mark& mark, const std::string&, YAML::anchor_t, const std::string&) override {
    scalar = mark;
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark&, YAML::anchor_t) override {}
  void OnAlias(const YAML::Mark&, YAML::anchor_t) override {}
  void OnSequenceStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark&, const std::string&, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}
};

class SettingReader {
 public:
  SettingReader(const std::string& source, bool with_lines) : source_(source), with_lines_(with_lines) {}

  YamlNode read(const std::string& text) {
    try {
      require_end(text);
      const std::vector<YAML::Node> documents = YAML::LoadAll(text);
      for (size_t i = 1; i < documents.size(); ++i) {
        if (!documents[i].IsNull())
          throw InputError("{}: a second YAML document starts here; keep one", where(documents[i].Mark()));
      }
      return convert(documents.empty() ? YAML::Node() : documents.front(), 0);
    } catch (const YAML::Exception& error) {
      throw InputError("{}: this is not valid YAML: {}{}", where(error.mark), error.msg, likely_cause(text));
    }
  }

 private:
  /// yaml-cpp never gets past a stray comma, and makes empty documents of it without end. It also takes the end of
  /// the text for a closing quote.
  void require_end(const std::string& text) const {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    LastPlaces last;
    for (int documents = 0; parser.HandleNextDocument(last); ++documents) {
      if (documents > 8)
        throw InputError("{}: this is not valid YAML: look for a stray comma, or remove the later documents",
                         where(last.document));
    }
    const size_t start = last.scalar.pos + (text.starts_with("\xef\xbb\xbf") ? 3 : 0);
    const bool quoted = !last.scalar.is_null() && start < text.size() && (text[start] == '"' || text[start] == '\'');
    if (quoted && text.find(text[start], start + 1) == std::string::npos)
      throw InputError("{}: a quote is never closed", where(last.scalar));
  }

  std::string where(const YAML::Mark& mark) const {
    return with_lines_ && !mark.is_null() ? fmt::format("{}:{}", source_, mark.line + 1) : source_;
  }

  YamlNode convert(const YAML::Node& node, int depth) {
    YamlNode value;
    value.origin = where(node.Mark());
    bytes_ += node.IsScalar() ? node.Scalar().size() : 0;
    if (depth > kMaxYamlDepth) throw InputError("{}: values are nested over {} deep", value.origin, kMaxYamlDepth);
    if (++count_ > kMaxYamlNodes || bytes_ > kMaxYamlFileBytes) {
      throw InputError("{}: with its aliases expanded, it has over {} values or {} of text", source_,
                       format_count(kMaxYamlNodes), format_bytes(kMaxYamlFileBytes));
    }
    if (node.IsScalar()) {
      value.kind = YamlNode::Kind::Scalar;
      value.text = node.Scalar();
    } else if (node.IsSequence()) {
      value.kind = YamlNode::Kind::List;
      for (const YAML::Node& item : node) value.items.push_back(convert(item, depth + 1));
    } else if (node.IsMap()) {
      value.kind = YamlNode::Kind::Map;
      read_entries(node, depth, value.items);
    }
    return value;
  }

  void read_entries(const YAML::Node& node, int depth, std::vector<YamlNode>& entries) {
    std::set<std::string> keys;
    std::vector<YamlNode> merged;
    for (const auto& pair : node) {
      YamlNode entry = convert(pair.second, depth + 1);
      entry.origin = where(pair.first.Mark());
      if (!pair.first.IsScalar()) throw InputError("{}: a key must be a word", entry.origin);
      entry.key = pair.first.Scalar();
      bytes_ += entry.key.size();
      if (!keys.insert(entry.key).second)
        throw InputError("{}: key '{}' appears twice; remove one", entry.origin, entry.key);
      if (entry.key != "<<") {
        entries.push_back(std::move(entry));
      } else if (entry.kind == YamlNode::Kind::List) {
        merged = std::move(entry.items);
      } else {
        merged.push_back(std::move(entry));
      }
    }
    for (YamlNode& map : merged) {
      if (map.kind != YamlNode::Kind::Map) throw InputError("{}: '<<' merges maps, not {}", map.origin, map.describe());
      for (YamlNode& entry : map.items) {
        if (keys.insert(entry.key).second) entries.push_back(std::move(entry));
      }
    }
  }

  const std::string& source_;
  bool with_lines_;
  int count_ = 0;
  size_t bytes_ = 0;
};

/// The top two levels are written as blocks, and what is inside them on one line.
void emit(YAML::Emitter& out, const YamlNode& node, int depth) {
  if (node.kind == YamlNode::Kind::Null) {
    out << YAML::Null;
  } else if (node.kind == YamlNode::Kind::Scalar) {
    out << node.text;
  } else if (node.kind == YamlNode::Kind::List) {
    const bool plain = node.items.empty() || node.items.front().kind == YamlNode::Kind::Scalar;
    out << (plain || depth > 1 ? YAML::Flow : YAML::Block) << YAML::BeginSeq;
    for (const YamlNode& item : node.items) emit(out, item, depth + 1);
    out << YAML::EndSeq;
  } else {
    out << (depth > 1 ? YAML::Flow : YAML::Block) << YAML::BeginMap;
    for (const YamlNode& entry : node.items) emit(out << YAML::Key << entry.key << YAML::Value, entry, depth + 1);
    out << YAML::EndMap;
  }
}

/// The item that `path` starts with, and how many characters name it. Names may hold dots, so the longest wins.
std::pair<YamlNode*, size_t> find_item(YamlNode& list, std::string_view path, const std::string& origin) {
  std::pair<YamlNode*, size_t> found = {nullptr, 0};
  std::vector<std::string> names;
  for (YamlNode& item : list.items) {
    const YamlNode* name = item.find("name");
    if (name == nullptr) continue;
    names.push_back(name->text);
    for (size_t length = found.second + 1; length <= path.size(); ++length) {
      if ((length == path.size() || path[length] == '.') && same_name(path.substr(0, length), name->text))
        found = {&item, length};
    }
  }
  if (found.first != nullptr) return found;
  const std::string_view word = path.substr(0, path.find('.'));
  const int64_t position = parse_integer(word).value_or(-1);
  if (position >= 0 && position < std::ssize(list.items)) return {&list.items[position], word.size()};
  throw InputError("{}: '{}' has no item '{}'; give a position from 0 to {}{}", origin, list.key, word,
                   std::ssize(list.items) - 1, names.empty() ? "" : " or a name: " + suggest(word, names));
}

}  // namespace

const YamlNode* YamlNode::find(std::string_view name) const {
  if (kind != Kind::Map) return nullptr;
  const auto entry = std::find_if(items.begin(), items.end(), [&](const YamlNode& item) { return item.key == name; });
  return entry == items.end() ? nullptr : &*entry;
}

YamlNode* YamlNode::find(std::string_view name) { return const_cast<YamlNode*>(std::as_const(*this).find(name)); }

std::string YamlNode::describe() const {
  if (kind == Kind::Scalar) return "'" + (text.size() > 60 ? text.substr(0, 60) + "..." : text) + "'";
  if (kind == Kind::List) return "a list of " + std::to_string(items.size());
  return kind == Kind::Map ? "a map" : "nothing";
}

YamlNode parse_yaml(const std::string& text, const std::string& source) {
  return SettingReader(source, true).read(text);
}

YamlNode open_yaml(const std::string& name_or_path, const std::map<std::string, std::string>& built_in,
                   std::string_view noun) {
  if (built_in.contains(name_or_path)) return parse_yaml(built_in.at(name_or_path), name_or_path);
  const std::filesystem::path path = name_or_path;
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored) && !path.has_extension() && !path.has_parent_path()) {
    std::vector<std::string> names;
    if (std::filesystem::exists(name_or_path + ".yaml", ignored)) names.push_back(name_or_path + ".yaml");
    for (const auto& [name, text] : built_in) names.push_back(name);
    throw InputError("'{}' is neither a built-in {} nor a file; {}", name_or_path, noun, suggest(name_or_path, names));
  }
  const std::string text = read_text_file(path, kMaxYamlFileBytes);
  YamlNode file = parse_yaml(text, name_or_path);
  if (file.kind != YamlNode::Kind::Map) {
    throw InputError("{} is not a {} file: it holds {}, not keys and values{}", name_or_path, noun, file.describe(),
                     likely_cause(text));
  }
  if (file.find("name") == nullptr) {
    file.items.insert(file.items.begin(),
                      {YamlNode::Kind::Scalar, file.origin, "name", printable(path.stem().string()), {}});
  }
  return file;
}

std::string format_yaml(const YamlNode& node) {
  YAML::Emitter out;
  emit(out, node, 0);
  return std::string(out.c_str()) + "\n";
}

void override_yaml(YamlNode& root, std::string_view path, const std::string& value, const std::string& origin) {
  YamlNode* parent = nullptr;
  YamlNode* place = &root;
  for (int depth = 0; !path.empty(); ++depth) {
    parent = place;
    size_t length = std::min(path.find('.'), path.size());
    if (parent->kind == YamlNode::Kind::List) {
      std::tie(place, length) = find_item(*parent, path, origin);
    } else if (parent->kind == YamlNode::Kind::Scalar || depth > kMaxYamlDepth) {
      throw InputError("{}: '{}' is {}, which has no key '{}'", origin, parent->key, parent->describe(), path);
    } else {
      parent->kind = YamlNode::Kind::Map;
      const std::string key(path.substr(0, length));
      place = parent->find(key);
      if (place == nullptr) place = &parent->items.emplace_back(YamlNode{YamlNode::Kind::Null, origin, key, "", {}});
    }
    path.remove_prefix(std::min(length + 1, path.size()));
  }
  if (parent == nullptr) throw InputError("{}: give a key before the '='", origin);
  YamlNode replacement = SettingReader(origin, false).read(value);
  replacement.key = place->key;
  *place = std::move(replacement);
  if (place->kind == YamlNode::Kind::Null) parent->items.erase(parent->items.begin() + (place - parent->items.data()));
}

}  // namespace soybean
