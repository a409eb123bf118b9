// Typed, located access to a YAML document. Every mistake throws a ConfigError that says where.
#pragma once

#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "src/config/config.h"

namespace gradaudit {

class YamlValue {
 public:
  using Words = std::span<const std::string_view>;

  // `origin` starts every message. Without `positions`, as for text that no person wrote, no line
  // and column follow it.
  static YamlValue parse(const std::string& saved, std::string origin, bool positions);

  [[nodiscard]] bool is_null() const { return node_.IsNull(); }
  [[nodiscard]] bool is_map() const { return node_.IsMap(); }
  [[nodiscard]] std::string where() const;
  [[noreturn]] void fail(const std::string& problem) const;
  [[noreturn]] void expected(const std::string& what) const;

  [[nodiscard]] Located text() const;
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::uint64_t whole_number(std::uint64_t most) const;
  [[nodiscard]] double non_negative() const;
  [[nodiscard]] YAML::Node node() const { return node_; }

  // The index of this value among `words`, in any letter case.
  [[nodiscard]] std::size_t choice(Words words) const;

  // A list's items; any other value stands for a list of itself.
  [[nodiscard]] std::vector<YamlValue> items() const;

  // A mapping's values, each with its key as spelt in `keys`. Merge keys are resolved.
  [[nodiscard]] std::vector<std::pair<std::string_view, YamlValue>> entries(Words keys) const;

  // The same for a mapping whose keys are anybody's.
  [[nodiscard]] std::vector<std::pair<std::string, YamlValue>> any_entries() const;

 private:
  struct Document {
    std::string origin;
    bool positions = true;
    std::size_t visits = 0;
  };

  YamlValue(const YAML::Node& node, YAML::Mark mark, std::string role,
            std::shared_ptr<Document> document);
  [[nodiscard]] YamlValue child(const YAML::Node& node, YAML::Mark mark, std::string role) const;
  void collect(Words keys, int depth,
               std::vector<std::pair<std::string_view, YamlValue>>& found) const;

  YAML::Node node_;
  YAML::Mark mark_;
  std::string role_;  // What messages call it: its key.
  std::shared_ptr<Document> document_;
};

}  // namespace gradaudit
