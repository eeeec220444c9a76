// What a command found, as data, so that people and programs are told the same.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace opkiln::cli {

/// "rows=64 n=1536" in a table, and an object in JSON.
using Sizes = std::vector<std::pair<std::string, std::int64_t>>;
using Value = std::variant<std::monostate, bool, std::int64_t, double, std::string, Sizes>;

struct Column {
  std::string key;
  std::string heading = key;
  int decimals = 2;
  bool percent = false;  ///< People read a share as a percentage.
  bool json_only = false;
};

struct Table {
  std::string key;
  std::vector<Column> columns;
  std::vector<std::vector<Value>> rows;
  bool json_only = false;
};

struct Report {
  bool ok = true;
  std::vector<std::pair<Column, Value>> facts;
  std::vector<Table> tables;
  std::vector<std::string> notes;
};

std::string to_text(const Value& value, const Column& column = {});
std::string to_text(const Report& report);
std::string to_json(const Report& report);

}  // namespace opkiln::cli
