// Reading a .op file: lines of "key: value", in sections that indentation makes.
#include "declare/declaration.hpp"

#include <algorithm>
#include <map>
#include <span>

#include "core/call_key.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "declare/signature.hpp"

namespace opkiln::declare {
namespace {

using expression::Lexer;
using expression::Token;

constexpr std::string_view spaces = " \t\r";

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  return text.substr(0, text.find_last_not_of(spaces) + 1);
}

std::vector<std::string> split(std::string_view text, char separator = ',') {
  std::vector<std::string> parts;
  for (std::size_t start = 0; start < text.size();) {
    const std::size_t end = std::min(text.find(separator, start), text.size());
    parts.emplace_back(trimmed(text.substr(start, end - start)));
    start = end + 1;
  }
  return parts;
}

struct Line {
  std::size_t number = 0;
  std::size_t indent = 0;
  std::string_view text;
};

/// "key subject: value", and the lines under it that are indented further.
struct Entry {
  explicit Entry(std::span<const Line> lines) : lines(lines) {
    const std::string_view text = lines.front().text;
    const std::string_view head = text.substr(0, text.find(':'));
    key = head.substr(0, head.find_first_of(spaces));
    subject = trimmed(head.substr(key.size()));
    first_value = trimmed(text.substr(std::min(head.size() + 1, text.size())));
  }

  /// With the lines under it as its continuation.
  [[nodiscard]] std::string value(char separator = ' ') const {
    std::string all(first_value);
    for (const Line& line : lines.subspan(1)) {
      if (!all.empty()) all += separator;
      all += line.text;
    }
    return all;
  }

  std::span<const Line> lines;
  std::string_view key;
  std::string_view subject;
  std::string_view first_value;
};

std::vector<Entry> entries_of(std::span<const Line> lines) {
  std::vector<Entry> entries;
  while (!lines.empty()) {
    std::size_t count = 1;
    while (count < lines.size() && lines[count].indent > lines[0].indent) ++count;
    entries.emplace_back(lines.first(count));
    lines = lines.subspan(count);
  }
  return entries;
}

/// The parentheses that the text opens, less those that it closes.
int depth_gained(std::string_view text) {
  int depth = 0;
  for (Lexer lexer(text); lexer.peek().kind != Token::Kind::end;) {
    const std::string_view token = lexer.take().text;
    depth += int{token == "("} - int{token == ")"};
  }
  return depth;
}

/// Takes the signature of an "op" section, which goes on while a parenthesis is open or at "->".
std::string take_signature(std::span<const Line>& lines) {
  std::string text(trimmed(lines.front().text.substr(2)));
  int depth = depth_gained(text);
  for (lines = lines.subspan(1); !lines.empty(); lines = lines.subspan(1)) {
    if (depth <= 0 && !lines.front().text.starts_with("->")) break;
    depth += depth_gained(lines.front().text);
    text.append(" ").append(lines.front().text);
  }
  return text;
}

[[noreturn]] void refuse(const Entry& entry, std::string_view keys) {
  fail(ErrorCode::invalid_argument, "found {}, expected {}", quoted(entry.key), keys);
}

/// The line of each key and subject that a section has given.
using GivenLines = std::map<std::pair<std::string_view, std::string_view>, std::size_t>;

/// Refuses an entry of a known key that lacks a part, has one too many, or repeats an earlier one.
void check_form(const Entry& entry, GivenLines& given) {
  const auto key_is = [&](std::initializer_list<std::string_view> keys) {
    return std::ranges::count(keys, entry.key) > 0;
  };
  const bool has_subject =
      key_is({"about", "alias", "aligned", "constant", "derive", "follows", "hook", "kernel",
              "launch", "random", "require", "scratch", "tiles", "workload"});
  const std::string_view text = entry.lines.front().text;
  const std::string value = entry.key == "kernel" ? std::string(entry.first_value) : entry.value();
  if (text.find(':') == std::string_view::npos || entry.subject.empty() == has_subject ||
      (value.empty() && entry.key != "workload")) {
    fail(ErrorCode::invalid_argument, R"(found {}, expected the form "{}{}: ...")", quoted(text),
         entry.key, has_subject ? " ..." : "");
  }
  if (key_is({"headers", "hook", "require", "static", "trait", "workloads"})) return;
  const auto [earlier, is_new] =
      given.try_emplace({entry.key, entry.subject}, entry.lines.front().number);
  if (!is_new) {
    fail(ErrorCode::invalid_argument, "{} is given on line {} already",
         quoted(text.substr(0, text.find(':'))), earlier->second);
  }
}

Argument only_value(const Entry& entry, ParameterKind kind) {
  const std::string text = entry.value();
  Lexer lexer(text);
  const Argument value = parse_value(lexer, kind);
  if (lexer.peek().kind != Token::Kind::end) expected(lexer, "nothing after the value");
  return value;
}

void read_kernel_entry(const Entry& entry, KernelDeclaration& kernel) {
  using Definition = KernelDefinition;
  constexpr std::pair<std::string_view, Rule Definition::*> rules[] = {
      {"threads", &Definition::threads},   {"grid", &Definition::grid},
      {"cluster", &Definition::cluster},   {"resident_blocks", &Definition::resident_blocks},
      {"estimate", &Definition::estimate}, {"workspace", &Definition::workspace}};
  constexpr std::pair<std::string_view, bool Definition::*> flags[] = {
      {"cooperative", &Definition::cooperative},
      {"portable", &Definition::portable},
      {"batch_invariant", &Definition::batch_invariant},
      {"any_layout", &Definition::any_layout}};
  Definition& definition = kernel.definition;
  const std::string subject(entry.subject);
  const std::string value = entry.value();
  for (const auto& [key, rule] : rules) {
    if (entry.key == key) return void(definition.*rule = value);
  }
  for (const auto& [key, flag] : flags) {
    if (entry.key != key) continue;
    return void(definition.*flag = std::get<bool>(only_value(entry, ParameterKind::flag)));
  }
  if (entry.key == "constant") {
    const std::vector<std::string> values = split(value, '|');
    // One that `like` has brought gives way.
    std::erase_if(definition.constants, [&](const Constant& old) { return old.name == subject; });
    definition.constants.push_back({subject, {values.begin(), values.end()}});
  } else if (entry.key == "hook") {
    kernel.hooked = {split(subject), value};
  } else if (entry.key == "require") {
    kernel.requirements.push_back({subject, value});
  } else if (entry.key == "aligned") {
    for (const std::string& tensor : split(subject)) definition.aligned.emplace_back(tensor, value);
  } else if (entry.key == "tiles") {
    for (const std::string& tensor : split(subject)) definition.tiles.emplace_back(tensor, value);
  } else if (entry.key == "scratch") {
    definition.scratch.emplace_back(subject, value);
  } else if (entry.key == "launch") {
    definition.launches.emplace_back(subject, value);
  } else if (entry.key == "headers") {
    for (std::string& name : split(value)) definition.headers.push_back({std::move(name)});
  } else {
    refuse(entry, "an option of a kernel, such as threads, grid or constant");
  }
}

/// Null if the op has nothing of that name.
std::string* doc_of(Op& op, std::string_view name) {
  std::string* doc = nullptr;
  const auto look = [&](auto& items) {
    for (auto& item : items) doc = item.name == name ? &item.doc : doc;
  };
  look(op.parameters);
  look(op.results);
  look(op.axes);
  return doc;
}

/// Gives each op the members of all of them.
void share_members(std::vector<Declaration>& family) {
  std::vector<Member> all;
  for (Declaration& declared : family) {
    for (Member& own : declared.members) {
      for (const auto& [name, alias] : declared.aliases) {
        if (own.name != name) continue;
        own.name = alias;
        break;
      }
      auto shared = std::ranges::find(all, own.name, &Member::name);
      if (shared == all.end()) shared = all.insert(shared, own);
      if (shared->kind != own.kind || shared->is_axis != own.is_axis) {
        declared.op.refuse(
            fmt::format("{} is of another kind in another op. Give one an alias", own.name));
      }
      shared->is_dynamic |= own.is_dynamic;
      shared->is_optional |= own.is_optional;
      shared->is_written |= own.is_written;
      shared->group_places |= own.group_places;
      shared->rank = std::max(shared->rank, own.rank);
      shared->dtypes = shared->dtypes | own.dtypes;
    }
  }
  for (Member& shared : all) {
    for (const Declaration& declared : family) {
      shared.is_optional |= std::ranges::count(declared.members, shared.name, &Member::name) == 0;
    }
  }
  for (Declaration& declared : family) {
    const std::vector<Member> own = std::exchange(declared.members, all);
    for (Member& member : declared.members) {
      const auto found = std::ranges::find(own, member.name, &Member::name);
      const Member place = found != own.end() ? *found : Member();
      member.source = place.source;
      member.index = place.index;
      member.axes = place.axes;
      member.group = place.group;
    }
  }
}

class Reader {
 public:
  explicit Reader(std::string_view text) {
    for (std::size_t start = 0, number = 1; start < text.size(); ++number) {
      const std::string_view line = text.substr(start, text.find('\n', start) - start);
      start += line.size() + 1;
      if (trimmed(line).empty() || trimmed(line).starts_with('#')) continue;
      lines_.push_back({number, line.find_first_not_of(spaces), trimmed(line)});
    }
  }

  [[nodiscard]] std::size_t line() const { return line_; }

  std::vector<Declaration> read() {
    const std::vector<Entry> sections = entries_of(lines_);
    // Every op comes first, so that a section of several can stand anywhere.
    for (const Entry& section : sections) {
      line_ = section.lines.front().number;
      std::span<const Line> lines = section.lines;
      if (section.key == "op") family_.push_back(declaration_of(take_signature(lines)));
      if (section.key != "op" && section.key != "for") refuse(section, R"("op" or "for")");
    }
    workload_defaults_.resize(family_.size());
    std::size_t next = 0;
    for (const Entry& section : sections) {
      line_ = section.lines.front().number;
      std::span<const Line> lines = section.lines;
      is_shared_ = section.key == "for";
      if (is_shared_) {
        for (const std::size_t op : ops_named(section.subject)) read_entries(lines.subspan(1), op);
      } else {
        take_signature(lines);
        read_entries(lines, next++);
      }
    }
    for (Declaration& declared : family_) {
      declared.members = members_of(declared.op);
      for (const std::string& trait : declared.traits) {
        declared.members.push_back(
            {.name = trait, .kind = ParameterKind::flag, .source = Member::Source::trait});
      }
    }
    share_members(family_);
    return std::move(family_);
  }

 private:
  [[nodiscard]] std::vector<std::size_t> ops_named(std::string_view text) const {
    const std::vector<std::string> names = split(text);
    std::vector<std::size_t> chosen;
    for (std::size_t op = 0; op < family_.size(); ++op) {
      if (text == "all" || std::ranges::count(names, family_[op].op.name) > 0) chosen.push_back(op);
    }
    if (text == "all" || chosen.size() == names.size()) return chosen;
    fail(ErrorCode::invalid_argument, "found {}, expected all or ops of this file", quoted(text));
  }

  /// A section of several ops may name what only some of them have.
  bool has(Op& op, std::string_view name) {
    if (doc_of(op, name) != nullptr) return true;
    const auto is_its = [&](Declaration& other) { return doc_of(other.op, name) != nullptr; };
    if (is_shared_ && std::ranges::any_of(family_, is_its)) return false;
    op.refuse(fmt::format("has no parameter, result or axis {}", quoted(name)));
  }

  void read_entries(std::span<const Line> lines, std::size_t op) {
    GivenLines given;
    for (const Entry& entry : entries_of(lines)) {
      line_ = entry.lines.front().number;
      if (entry.key == "kernel") {
        family_[op].kernels.push_back(read_kernel(entry, family_[op].kernels));
      } else if (entry.key == "workloads") {
        workload_defaults_[op] = entry.value() + ", ";
      } else if (entry.key == "workload") {
        read_workload(family_[op], entry.subject, workload_defaults_[op] + entry.value());
      } else if (!read_about_names(entry, family_[op])) {
        read_option(entry, family_[op]);
      }
      line_ = entry.lines.front().number;
      check_form(entry, given);
    }
  }

  KernelDeclaration read_kernel(const Entry& section, std::span<const KernelDeclaration> earlier) {
    KernelDeclaration kernel;
    GivenLines given;
    for (const Entry& entry : entries_of(section.lines.subspan(1))) {
      line_ = entry.lines.front().number;
      if (entry.key == "like") {
        const auto model = std::ranges::find(earlier, entry.value(),
                                             [](const auto& each) { return each.definition.name; });
        if (model == earlier.end() || line_ != section.lines[1].number) {
          fail(ErrorCode::invalid_argument,
               "found like: {}, expected it as a kernel's first entry, naming an earlier kernel",
               quoted(entry.value()));
        }
        kernel = *model;
      } else {
        read_kernel_entry(entry, kernel);
      }
      check_form(entry, given);
    }
    kernel.names = split(section.subject);
    kernel.definition.name = kernel.names.empty() ? "" : kernel.names.front();
    kernel.definition.source.name = section.first_value;
    if (kernel.names.size() == 1) kernel.names.clear();
    return kernel;
  }

  /// The entries that say something of each of a list of names.
  bool read_about_names(const Entry& entry, Declaration& declared) {
    Op& op = declared.op;
    const std::string_view key = entry.key;
    constexpr std::string_view keys[] = {"static", "axes",   "about",  "follows",
                                         "alias",  "derive", "random", "untuned"};
    if (std::ranges::count(keys, key) == 0) return false;
    const std::string value = entry.value();
    for (const std::string& name : split(entry.subject.empty() ? value : entry.subject)) {
      if (!has(op, name)) continue;
      if (key == "axes") {
        const auto axis = op.axes.begin() + static_cast<std::ptrdiff_t>(op.axis_of(name));
        std::rotate(axis, axis + 1, op.axes.end());
      }
      if (key == "static") op.axes[op.axis_of(name)].dynamic = false;
      if (key == "untuned") declared.untuned_axes.push_back(op.axes[op.axis_of(name)].name);
      if (key == "about") *doc_of(op, name) = value;
      if (key == "follows") op.axes[op.axis_of(name)].follows = value;
      if (key == "alias") declared.aliases.emplace_back(name, value);
      if (key == "random") declared.random_ranges.emplace_back(name, value);
      if (key == "derive") declared.derived_axes.emplace_back(name, value);
    }
    return true;
  }

  static void read_option(const Entry& entry, Declaration& declared) {
    FormulaDefinition& formula = declared.formula;
    const std::string value = entry.value(entry.key == "doc" ? '\n' : ' ');
    const std::pair<std::string_view, std::string*> texts[] = {
        {"doc", &declared.op.doc},
        {"built_on", &declared.op.built_on},
        {"flops", &declared.flops.text},
        {"token_axis", &declared.op.token_axis},
        {"bytes", &declared.bytes.text},
        {"tensor_cores", &declared.tensor_cores.text},
        {"formula", &formula.source.name},
        {"tasks", &formula.tasks.text},
        {"team", &formula.team.text},
        {"state", &formula.state.text},
        {"task_microseconds", &declared.task_microseconds.text}};
    for (const auto& [key, text] : texts) {
      if (entry.key == key) return void(*text = value);
    }
    if (entry.key == "require") {
      declared.requirements.push_back({std::string(entry.subject), value});
    } else if (entry.key == "slack") {
      declared.slack = std::get<double>(only_value(entry, ParameterKind::number));
      if (declared.slack < 0) declared.op.refuse("slack is " + value + ", expected 0 or more");
    } else if (entry.key == "trait") {
      declared.traits.push_back(value);
    } else if (entry.key == "gives") {
      declared.gives_cpu_kernel = std::ranges::count(split(value), "cpu_general") > 0;
      declared.gives_cuda_kernel = std::ranges::count(split(value), "cuda_general") > 0;
    } else if (entry.key == "hook") {
      for (std::string& function : split(value)) {
        declared.hooks.push_back({std::string(entry.subject), std::move(function)});
      }
    } else {
      refuse(entry, "an option of an op, such as doc, about, static, workload or kernel");
    }
  }

  void read_workload(Declaration& declared, std::string_view name, std::string items) {
    Op& op = declared.op;
    Workload& workload = add_workload(op, std::string(name));
    Lexer lexer(declared.texts->emplace_back(std::move(items)));
    while (lexer.peek().kind != Token::Kind::end) {
      const std::string item(lexer.take().text);
      const bool is_own = doc_of(op, item) != nullptr;
      if (!is_own && item == "dtype" && lexer.accept("=")) {
        workload.dtype = parse_one_dtype(lexer);
      } else if (!is_own && item == "layout" && lexer.accept("=")) {
        workload.layout = lexer.take().text;
      } else if (has(op, item)) {
        read_item(lexer, op, item, workload);
      } else {
        while (lexer.peek().kind != Token::Kind::end && lexer.peek().text != ",") lexer.take();
      }
      if (!lexer.accept(",") && lexer.peek().kind != Token::Kind::end) expected(lexer, R"(",")");
    }
  }

  static void read_item(Lexer& lexer, const Op& op, const std::string& name, Workload& workload) {
    // A later item replaces an earlier one, such as a default.
    const auto put = [&](auto& pairs, const auto& value) {
      const auto earlier = std::ranges::find_if(pairs, [&](auto& p) { return p.first == name; });
      (earlier != pairs.end() ? *earlier : pairs.emplace_back()) = {name, value};
    };
    const Slot slot = slot_named(op, name);
    Lexer ahead = lexer;
    const bool has_number = ahead.accept("=") && ahead.peek().kind != Token::Kind::name;
    if (slot != no_slot && (op.parameters[slot].kind == ParameterKind::tensor ||
                            (is_usually_tensor(op.parameters[slot]) && !has_number))) {
      if (op.parameters[slot].optional) workload.optional_tensors.push_back(name);
      if (lexer.accept("=")) put(workload.dtypes, parse_one_dtype(lexer));
      return;
    }
    if (!lexer.accept("=")) expected(lexer, R"("=" and a value)");
    if (slot != no_slot) return put(workload.settings, parse_value(lexer, op.parameters[slot]));
    static_cast<void>(op.axis_of(name));
    put(workload.axes, std::get<std::int64_t>(parse_value(lexer, ParameterKind::integer)));
  }

  std::vector<Line> lines_;
  std::size_t line_ = 1;
  std::vector<Declaration> family_;
  std::vector<std::string> workload_defaults_;
  bool is_shared_ = false;
};

}  // namespace

Declaration declaration_of(std::string signature) {
  auto texts = std::make_shared<std::deque<std::string>>();
  return {.op = parse_signature(texts->emplace_back(std::move(signature))),
          .formula = {.source = {.name = ""}},
          .texts = texts};
}

Workload& add_workload(Op& op, std::string name) {
  Workload& workload = op.workloads.emplace_back(Workload{.name = std::move(name)});
  const auto first = std::ranges::find(op.parameters, ParameterKind::tensor, &Parameter::kind);
  if (first != op.parameters.end()) workload.dtype = first_of(first->dtypes);
  return workload;
}

std::vector<Declaration> parse_declarations(std::string_view text, std::string_view file) {
  Reader reader(text);
  try {
    return reader.read();
  } catch (const Error& error) {
    fail(error.code(), "{}, line {}: {}", file, reader.line(), error.what());
  }
}

}  // namespace opkiln::declare
