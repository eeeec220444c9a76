// Reports for programs.
#include "opkiln/internal/json.hpp"

#include "report.hpp"

namespace opkiln::cli {
namespace {

struct Encoding {
  Json operator()(const auto& value) const { return value; }
  Json operator()(const Sizes& sizes) const { return Json::object(sizes); }
};

}  // namespace

std::string to_json(const Report& report) {
  Json root{{"ok", report.ok}};
  for (const auto& [column, value] : report.facts) root[column.key] = std::visit(Encoding(), value);
  for (const Table& table : report.tables) {
    root[table.key] = Json::list(table.rows, [&](const std::vector<Value>& row) {
      Json object = Json::Object();
      for (std::size_t index = 0; index < row.size(); ++index) {
        object[table.columns[index].key] = std::visit(Encoding(), row[index]);
      }
      return object;
    });
  }
  root["notes"] = Json::list(report.notes);
  return root.dump(2) + '\n';
}

}  // namespace opkiln::cli
