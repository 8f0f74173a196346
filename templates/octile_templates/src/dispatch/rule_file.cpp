#include "dispatch/rule_file.hpp"

#include <cerrno>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <set>

#include "dispatch/request.hpp"
#include "host/error.hpp"

namespace octile {
namespace {

constexpr int kFormat = 3, kFirstFormatWithLayers = 2;
// The generator's rules/files.py has the same limits. A line's length leaves out its comment.
constexpr size_t kLargestFile = 16 << 20, kLongestLine = 1000, kMostLackingInstances = 2000;
constexpr int kMostLines = 400'000;
constexpr std::string_view kBlanks = " \t", kByteOrderMark = "\xEF\xBB\xBF";

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(kBlanks);
  if (first == text.npos) return {};
  return text.substr(first, text.find_last_not_of(kBlanks) - first + 1);
}

// Reads a line word by word.
struct Line {
  std::string_view rest;
  std::string place;

  template <class... Parts>
  void expect(bool holds, const Parts&... parts) const {
    require(holds, place, ": ", parts..., "; mend the line or name another file");
  }

  std::string_view word(const char* name) {
    expect(!rest.empty(), name, " is missing");
    const std::string_view found = rest.substr(0, rest.find_first_of(kBlanks));
    rest = trimmed(rest.substr(found.size()));
    return found;
  }

  template <class Number>
  Number number(const char* name, Number least, Number most = 1 << 30) {
    const std::string_view text = word(name);
    Number value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    expect(
        error == std::errc() && end == text.data() + text.size() && value >= least && value <= most,
        name, " is '", text.substr(0, 40), "', not a number from ", least, " to ", most);
    return value;
  }

  // The position of the next word among the names of `first` to `last`.
  template <class Names>
  int choice(const char* name, int first, int last, Names names) {
    const std::string_view text = word(name);
    for (int index = first; index <= last; ++index) {
      if (text == names(index)) return index;
    }
    expect(false, name, " '", text.substr(0, 40), "' is unknown");
    return first;
  }

  template <int kCount>
  int choice(const char* name, const char* const (&names)[kCount], int first = 0) {
    return choice(name, first, kCount - 1, [&](int index) { return names[index]; });
  }
};

// Returns the rows per scale of a. Every format but the default has its name in this place.
int parse_granularity(Line& line, WeightForm& b) {
  constexpr int kLast = std::size(kGranularities) - 1;
  const int index = line.choice("granularity", 0, kLast + kFormatCount - 1, [](int i) {
    return i <= kLast ? kGranularities[i].name : kFormats[i - kLast].name;
  });
  if (index > kLast) {
    b = {index - kLast, 1, false};
    return 1;
  }
  b = {kDefaultFormat, kGranularities[index].b_rows, false};
  return kGranularities[index].a_rows;
}

// Sets `lacking` to the name of an instance that the rule needs and this library lacks.
Rule parse_rule(Line& line, std::string& lacking) {
  Rule rule = {};
  rule.layout = line.choice("layout", kLayoutNames);
  rule.groups = line.number("groups", 1);
  rule.m = line.number("m", 1);
  rule.n = line.number("n", 1);
  rule.k = line.number("k", 1);
  rule.a_block_rows = parse_granularity(line, rule.b);
  const std::string kernel(line.word("kernel"));
  rule.instance = find_instance(kernel.c_str());
  if (!rule.instance) lacking = kernel;
  Settings& settings = rule.settings;
  settings.schedule = line.choice("schedule", kScheduleNames, OCTILE_DATA_PARALLEL);
  settings.splits = line.number("splits", 1, kMaxSetting);
  settings.raster = line.choice("raster", kRasterNames);
  settings.swizzle = line.number("swizzle", 0, kMaxSetting);
  rule.us = line.number("us", 0.0);
  line.expect(line.rest.empty(), "there is more after the time");
  line.expect(settings.schedule != OCTILE_DATA_PARALLEL || settings.splits == 1,
              "data_parallel has 1 split");
  return rule;
}

LayerRule parse_layer_rule(Line& line, std::string& lacking) {
  LayerRule rule = {};
  rule.experts = line.number("experts", 1);
  rule.top_k = line.number("top_k", 1);
  rule.tokens = line.number("tokens", 1);
  rule.hidden = line.number("hidden", 1);
  rule.inner = line.number("inner", 1);
  line.expect(parse_granularity(line, rule.b) == 1,
              "a layer's granularity is 1x1, 1x128 or the name of a format");
  const std::string gate_up(line.word("kernel"));
  rule.gate_up_splits = line.number("splits", 1, kMaxSetting);
  const std::string down(line.word("down_kernel"));
  rule.down_splits = line.number("down_splits", 1, kMaxSetting);
  rule.us = line.number("us", 0.0);
  line.expect(line.rest.empty(), "there is more after the time");
  rule.whole = find_layer_instance(gate_up.c_str());
  line.expect(rule.whole == find_layer_instance(down.c_str()),
              "an instance for the whole layer must be both kernel and down_kernel");
  if (rule.whole) return rule;
  rule.gate_up = find_instance(gate_up.c_str());
  rule.down = find_instance(down.c_str());
  if (!rule.gate_up || !rule.down) lacking = rule.gate_up ? down : gate_up;
  return rule;
}

}  // namespace

RuleFile parse_rules(std::string_view text, const std::string& origin) {
  RuleFile file;
  file.origin = origin;
  if (text.substr(0, kByteOrderMark.size()) == kByteOrderMark) text.remove_prefix(3);
  std::set<std::string> missing;
  int format = 0;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view whole = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(whole.size());
    text.remove_prefix(text.substr(0, 2) == "\r\n" ? 2 : !text.empty());
    require(number <= kMostLines, origin, " has over ", kMostLines,
            " lines, the limit for rules; name a smaller file");
    const std::string_view content = whole.substr(0, whole.find('#'));
    if (trimmed(content).empty()) continue;
    Line line{trimmed(content), origin + ":" + std::to_string(number)};
    require(content.size() <= kLongestLine, line.place, ": the line has over ", kLongestLine,
            " characters before any comment, the limit for rules; shorten it");
    const std::string_view keyword = line.word("a keyword");
    const auto add = [&](auto parse, auto& rules) {
      std::string lacking;
      auto rule = parse(line, lacking);
      rule.line = number;
      const FormatRecord& weights = rule.b.record();
      line.expect(format >= weights.rules_format, weights.name,
                  " needs a file that starts with 'octile-rules ", weights.rules_format, "'");
      if (lacking.empty()) {
        rules.push_back(rule);
      } else if (missing.insert(lacking).second) {
        require(missing.size() <= kMostLackingInstances, origin, " names over ",
                kMostLackingInstances, " instances, the limit for rules; remove some");
        file.warnings += join(
            line.place, ": ignoring the rules for ", lacking.substr(0, 100),
            ", which this library lacks; pass this file to the generator's --rules to build it\n");
      }
    };
    if (format == 0) {
      line.expect(keyword == "octile-rules", "a rules file starts with 'octile-rules'");
      if (format = line.number("the format", 1); format > kFormat) {
        fail(OCTILE_UNSUPPORTED, origin, " has format ", format, ", but this library reads up to ",
             kFormat, "; update Octile");
      }
    } else if (keyword == "card") {
      file.card = line.rest;
    } else if (keyword == "sms") {
      file.sm_count = line.number("sms", 1);
    } else if (keyword == "gemm") {
      add(parse_rule, file.rules);
    } else if (keyword == "moe") {
      line.expect(format >= kFirstFormatWithLayers,
                  "'moe' needs a file that starts with 'octile-rules 2'");
      add(parse_layer_rule, file.layer_rules);
    } else {
      line.expect(keyword == "library", "'", keyword.substr(0, 40), "' is no keyword");
    }
  }
  require(!file.card.empty() && file.sm_count > 0, origin,
          " lacks its 'card' or its 'sms' line; pass a file that the tuner wrote");
  return file;
}

RuleFile read_rules(const char* path) {
  std::error_code unsized;  // a pipe's size then counts as the largest
  std::string text(smaller<size_t>(std::filesystem::file_size(path, unsized), kLargestFile) + 1, 0);
  std::ifstream stream(path, std::ios::binary);
  text.resize(stream.read(text.data(), text.size()).gcount());
  require(stream.is_open() && !stream.bad(), "can't read the rules in ", path, ": ",
          std::strerror(errno), "; check the path");
  require(text.size() <= kLargestFile, path,
          " is over 16 MB, the limit for rules; name a smaller file");
  require(text.find('\0') == text.npos, path, " is binary or UTF-16; save it as text in UTF-8");
  return parse_rules(text, path);
}

}  // namespace octile
