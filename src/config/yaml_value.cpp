#include "src/config/yaml_value.h"

#include <yaml-cpp/eventhandler.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <set>

#include "src/text.h"

namespace gradaudit {
namespace {

// Aliases let a small file stand for a huge or endless one.
constexpr std::size_t kMostValues = 100'000;
constexpr int kDeepestMerge = 16;
constexpr int kDeepestNesting = 32;
constexpr std::size_t kLongestKey = 160;

template <typename Number>
bool read_number(const YAML::Node& node, Number& number) {
  if (!node.IsScalar()) return false;
  std::string text = node.Scalar();
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end;
}

// YAML takes a lone CR for a line's end, and yaml-cpp does not. UTF-16, which has NULs, is left to
// it.
std::string with_line_feeds(std::string text) {
  if (text.find('\0') != std::string::npos) return text;
  for (std::size_t at = text.find('\r'); at != std::string::npos; at = text.find('\r', at + 1)) {
    if (text[at + 1] != '\n') text[at] = '\n';
  }
  return text;
}

// Within brackets, yaml-cpp ends a word at a `?`, as in [fc?], and YAML does not. This character,
// which YAML forbids, stands for it while the text is parsed.
constexpr char kQuestionMark = '\x1f';

std::string for_yaml_cpp(std::string text) {
  if (text.find('\0') != std::string::npos) return text;
  for (std::size_t at = text.find('?'); at != std::string::npos; at = text.find('?', at + 1)) {
    const bool marks_key =
        (at == 0 || std::isspace(static_cast<unsigned char>(text[at - 1])) != 0) &&
        std::isspace(static_cast<unsigned char>(text[at + 1])) != 0;
    if (!marks_key) text[at] = kQuestionMark;
  }
  // It lets a quote run on to the end of the text, but not past the end of a document.
  return text + "\n...\n";
}

// yaml-cpp reads some of these as part of a value, and blames another line for others.
void refuse_false_spaces(const std::string& text, const std::string& origin) {
  std::istringstream lines(text);
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    const std::size_t tab = line.find('\t');
    const std::size_t content = line.find_first_not_of(std::string_view(" \t\r\0", 4));
    if (tab < content && content != std::string::npos && line[content] != '#') {
      throw ConfigError(concat(origin, ":", number, ":", tab + 1,
                               ": this line is indented with a tab; YAML needs spaces"));
    }
    if (content == std::string::npos) continue;
    const std::size_t key_end = std::min(line.find_first_of(":#\"'", content), line.size());
    const std::size_t wide = line.find("\u00A0");
    const bool follows_key = wide == key_end + 1 && line[key_end] == ':';
    if (follows_key || wide == content || (wide == content + 1 && line[content] == '-')) {
      throw ConfigError(concat(origin, ":", number, ":", wide + 1,
                               ": this is a no-break space; YAML needs a plain one"));
    }
  }
}

// A likely place for the quote that is never closed: the last on a line with an odd number of them.
YAML::Mark open_quote(const std::string& text) {
  YAML::Mark mark = YAML::Mark::null_mark();
  std::istringstream lines(text);
  int number = 0;
  for (std::string line; std::getline(lines, line); ++number) {
    line.resize(std::min({line.size(), line.find(" #"), line.starts_with('#') ? 0 : line.size()}));
    for (const char quote : {'"', '\''}) {
      if (std::ranges::count(line, quote) % 2 == 0) continue;
      mark.line = number;
      mark.column = static_cast<int>(line.rfind(quote));
    }
  }
  return mark;
}

// Where content after the first document starts, which YAML::Load would silently drop. Throws for
// nesting that is too deep.
std::optional<YAML::Mark> second_document(const std::string& text) {
  struct Finder : YAML::EventHandler {
    using Mark = YAML::Mark;
    using Text = const std::string&;
    using Anchor = YAML::anchor_t;
    using Style = YAML::EmitterStyle::value;

    std::optional<Mark> start;
    bool has_content = false;
    int depth = 0;

    void descend(const Mark& mark) {
      if (++depth <= kDeepestNesting) return;
      throw YAML::ParserException(mark, concat("it nests more than ", kDeepestNesting, " deep"));
    }

    // NOLINTBEGIN(readability-named-parameter)
    void OnDocumentStart(const Mark& mark) override { start = mark; }
    void OnDocumentEnd() override {}
    void OnNull(const Mark&, Anchor) override {}
    void OnAlias(const Mark&, Anchor) override {}
    void OnScalar(const Mark&, Text, Anchor, Text) override { has_content = true; }
    void OnSequenceStart(const Mark& mark, Text, Anchor, Style) override { descend(mark); }
    void OnSequenceEnd() override { --depth; }
    void OnMapStart(const Mark& mark, Text, Anchor, Style) override { descend(mark); }
    void OnMapEnd() override { --depth; }
    // NOLINTEND(readability-named-parameter)
  };
  std::istringstream in(text);
  YAML::Parser parser(in);
  Finder first;
  Finder second;
  if (parser.HandleNextDocument(first)) parser.HandleNextDocument(second);
  return second.has_content ? second.start : std::nullopt;
}

}  // namespace

YamlValue::YamlValue(const YAML::Node& node, YAML::Mark mark, std::string role,
                     std::shared_ptr<Document> document)
    : node_(node), mark_(mark), role_(std::move(role)), document_(std::move(document)) {}

YamlValue YamlValue::parse(const std::string& saved, std::string origin, bool positions) {
  const std::string text = for_yaml_cpp(with_line_feeds(saved));
  refuse_false_spaces(text, origin);
  const YamlValue empty({}, {}, "the config",
                        std::make_shared<Document>(Document{std::move(origin), positions}));
  try {
    if (const std::optional<YAML::Mark> second = second_document(text)) {
      empty.child({}, *second, "").fail("a config is one YAML document, and it ends before this");
    }
    const YAML::Node root = YAML::Load(text);
    return root.IsNull() ? empty : empty.child(root, root.Mark(), empty.role_);
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::DOC_IN_SCALAR) {
      empty.child({}, open_quote(text), "").fail("this quote is never closed");
    }
    const bool is_alias = error.msg.starts_with(YAML::ErrorMsg::UNKNOWN_ANCHOR) ||
                          error.msg == YAML::ErrorMsg::ALIAS_NOT_FOUND ||
                          error.msg == YAML::ErrorMsg::CHAR_IN_ALIAS;
    empty.child({}, error.mark, "")
        .fail(concat("this is not valid YAML: ", printable(error.msg),
                     is_alias ? "; a pattern that starts with * needs quotes" : ""));
  }
}

YamlValue YamlValue::child(const YAML::Node& node, YAML::Mark mark, std::string role) const {
  if (++document_->visits > kMostValues) {
    fail(concat("with its aliases expanded, the config has over ", kMostValues, " values"));
  }
  if (node.IsScalar() && node.Scalar().find(kQuestionMark) != std::string::npos) {
    std::string text = node.Scalar();
    std::ranges::replace(text, kQuestionMark, '?');
    YAML::Node{node} = text;  // It changes the document, which all handles share.
  }
  return {node, mark, std::move(role), document_};
}

std::string YamlValue::where() const {
  if (!document_->positions || mark_.is_null()) return document_->origin;
  return concat(document_->origin, ":", mark_.line + 1, ":", mark_.column + 1);
}

void YamlValue::fail(const std::string& problem) const {
  throw ConfigError(where() + ": " + problem);
}

void YamlValue::expected(const std::string& what) const {
  std::string got = node_.IsMap() ? "a mapping" : "nothing";
  if (node_.IsSequence()) got = node_.size() == 0 ? "an empty list" : "a list";
  if (node_.IsScalar()) got = in_quotes(node_.Scalar());
  fail(concat(role_, " must be ", what, "; got ", got));
}

Located YamlValue::text() const {
  if (!node_.IsScalar() || node_.Scalar().empty()) expected("text");
  if (!is_utf8(node_.Scalar())) expected("saved as UTF-8");
  return {node_.Scalar(), where()};
}

bool YamlValue::boolean() const {
  bool value = false;
  if (!node_.IsScalar() ||
      !YAML::convert<bool>::decode(YAML::Node(lower_case(node_.Scalar())), value)) {
    expected("true or false");
  }
  return value;
}

std::uint64_t YamlValue::whole_number(std::uint64_t most) const {
  std::uint64_t number = 0;
  if (!read_number(node_, number) || number > most) {
    expected(concat("a whole number from 0 to ", most));
  }
  return number;
}

double YamlValue::non_negative() const {
  double number = 0;
  if (!read_number(node_, number) || !std::isfinite(number) || number < 0) {
    expected("a finite number that is not negative");
  }
  return number;
}

std::size_t YamlValue::choice(Words words) const {
  if (!node_.IsScalar()) expected("one of " + join(words, ", "));
  const auto found = std::ranges::find(words, lower_case(node_.Scalar()));
  if (found != words.end()) return found - words.begin();
  const std::optional<std::string> near = nearest(node_.Scalar(), {words.begin(), words.end()});
  fail(concat("unknown ", role_, " ", in_quotes(node_.Scalar()), "; ",
              near ? "did you mean " + in_quotes(*near) + "?" : "use one of " + join(words, ", ")));
}

std::vector<YamlValue> YamlValue::items() const {
  if (!node_.IsSequence()) return {*this};
  std::vector<YamlValue> items;
  for (const YAML::Node& item : node_) items.push_back(child(item, item.Mark(), role_));
  return items;
}

std::vector<std::pair<std::string_view, YamlValue>> YamlValue::entries(Words keys) const {
  std::vector<std::pair<std::string_view, YamlValue>> found;
  collect(keys, 0, found);
  return found;
}

std::vector<std::pair<std::string, YamlValue>> YamlValue::any_entries() const {
  if (!node_.IsMap()) expected("a mapping");
  std::vector<std::pair<std::string, YamlValue>> found;
  std::set<std::string> keys;
  for (const auto& pair : node_) {
    const YamlValue name = child(pair.first, pair.first.Mark(), "key");
    const std::string key = name.text().text;
    // Written out again with escapes, a longer one could pass YAML's limit of 1024 characters.
    if (key.size() > kLongestKey)
      name.fail(concat("a key may hold at most ", kLongestKey, " bytes"));
    if (!keys.insert(key).second) name.fail("the key " + in_quotes(key) + " is given twice");
    found.emplace_back(key, child(pair.second, pair.second.Mark(), key));
  }
  return found;
}

// Keys that are in `found` already win, as YAML's merge rule has it.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than kDeepestMerge.
void YamlValue::collect(Words keys, int depth,
                        std::vector<std::pair<std::string_view, YamlValue>>& found) const {
  if (!node_.IsMap()) expected("a mapping with the keys " + join(keys, ", "));
  if (depth > kDeepestMerge) fail(concat("merge keys nest more than ", kDeepestMerge, " deep"));
  std::set<std::string_view> own;
  std::vector<YamlValue> merged;
  for (const auto& pair : node_) {
    // An empty value's own mark is on whatever follows it.
    const YAML::Mark mark = pair.second.IsNull() ? pair.first.Mark() : pair.second.Mark();
    if (pair.first.IsScalar() && pair.first.Scalar() == "<<") {
      for (const YamlValue& item : child(pair.second, mark, "<<").items()) merged.push_back(item);
      continue;
    }
    const YamlValue name = child(pair.first, pair.first.Mark(), "key");
    const std::string_view key = keys[name.choice(keys)];
    if (!own.insert(key).second) name.fail("the key " + in_quotes(key) + " is given twice");
    if (std::ranges::none_of(found, [key](const auto& entry) { return entry.first == key; })) {
      found.emplace_back(key, child(pair.second, mark, std::string(key)));
    }
  }
  for (const YamlValue& other : merged) other.collect(keys, depth + 1, found);
}

}  // namespace gradaudit
