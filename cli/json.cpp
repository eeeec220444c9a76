// Reports for programs.
#include <nlohmann/json.hpp>

#include "report.hpp"

namespace opkiln::cli {
namespace {

using Json = nlohmann::ordered_json;

struct Encoding {
  Json operator()(const auto& value) const { return value; }
  Json operator()(std::monostate /*none*/) const { return nullptr; }
  Json operator()(const Sizes& sizes) const {
    Json object = Json::object();
    for (const auto& [name, size] : sizes) object[name] = size;
    return object;
  }
};

}  // namespace

std::string to_json(const Report& report) {
  Json root{{"ok", report.ok}};
  for (const auto& [column, value] : report.facts) root[column.key] = std::visit(Encoding(), value);
  for (const Table& table : report.tables) {
    Json& rows = root[table.key] = Json::array();
    for (const std::vector<Value>& row : table.rows) {
      Json& object = rows.emplace_back(Json::object());
      for (std::size_t index = 0; index < row.size(); ++index) {
        object[table.columns[index].key] = std::visit(Encoding(), row[index]);
      }
    }
  }
  root["notes"] = report.notes;
  // An error may quote an argument that is not UTF-8.
  return root.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace opkiln::cli
