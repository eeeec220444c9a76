#include "html.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "html_assets.hpp"
#include "opkiln/doctor.hpp"
#include "roofline_chart.hpp"

namespace opkiln::cli {
namespace {

/// For an element's text or a quoted attribute.
std::string escaped(std::string_view text) {
  std::string safe;
  for (const char c : text) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return safe;
}

std::optional<double> number_in(const Value& value) {
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  return std::nullopt;
}

DeviceLimits limits_in(const Report& report) {
  const auto fact = [&](std::string_view key) {
    const auto found =
        std::ranges::find_if(report.facts, [&](const auto& one) { return one.first.key == key; });
    return found == report.facts.end() ? 0 : number_in(found->second).value_or(0);
  };
  return {fact("peak_gigabytes_per_second"), fact("peak_vector_tflops"),
          fact("peak_matrix_tflops")};
}

/// The table of timings, with each row's number, point and intensity.
class Timings {
 public:
  explicit Timings(const Table& table) : table_(table) {
    table_.columns.insert(table_.columns.begin(), {"row", "#"});
    table_.columns.push_back({"flops_per_byte", "FLOP/byte"});
    for (std::size_t index = 0; index < table_.rows.size(); ++index) {
      std::vector<Value>& row = table_.rows[index];
      row.insert(row.begin(), static_cast<std::int64_t>(index + 1));
      row.emplace_back();
      const std::string op = to_text(cell(row, "op"));
      if (series_of(op) == ops_.size()) ops_.push_back(op);
      RooflinePoint point{.row = index + 1,
                          .gigabytes_per_second = number(row, "gigabytes_per_second"),
                          .tflops = number(row, "tflops"),
                          .series = series_of(op)};
      if (point.gigabytes_per_second <= 0) continue;
      row.back() = point.flops_per_byte();
      point.tooltip = tooltip(row);
      points_.push_back(std::move(point));
    }
    for (std::size_t index = 0; index < table_.columns.size(); ++index) {
      const auto has_text = [&](const auto& row) { return !to_text(row[index]).empty(); };
      if (!table_.columns[index].json_only && std::ranges::any_of(table_.rows, has_text)) {
        shown_.push_back(index);
      }
    }
  }

  [[nodiscard]] std::string figure(const DeviceLimits& limits) const {
    std::string legend;
    for (const std::string& op : ops_) {
      legend += fmt::format("<li>{}{}</li>", series_swatch(series_of(op)), escaped(op));
    }
    return fmt::format(
        "<figure><div class=\"plot\">{}</div>\n<ul class=\"legend\">{}</ul>\n"
        "<figcaption>Point at a marker or a row to find the other. Choose a heading to sort by it."
        "</figcaption></figure>\n",
        roofline_chart(limits, points_), legend);
  }

  [[nodiscard]] std::string table() const {
    std::string html = R"(<div id="rows"><table aria-label="Timings"><thead><tr>)";
    for (const std::size_t index : shown_) {
      const auto has_number = [&](const auto& row) { return number_in(row[index]).has_value(); };
      html += fmt::format(R"(<th scope="col"{}{}><button>{}</button></th>)",
                          std::ranges::any_of(table_.rows, has_number) ? R"( class="number")" : "",
                          index == 0 ? R"( aria-sort="ascending")" : "",
                          escaped(table_.columns[index].heading));
    }
    html += "</tr></thead><tbody>\n";
    for (const std::vector<Value>& row : table_.rows) {
      html += fmt::format(R"(<tr id="row-{0}" data-row="{0}">)", to_text(row.front()));
      for (const std::size_t index : shown_) html += table_cell(row, index);
      html += "</tr>\n";
    }
    return html + "</tbody></table></div>\n";
  }

 private:
  [[nodiscard]] std::size_t index_of(std::string_view key) const {
    return std::ranges::find(table_.columns, key, &Column::key) - table_.columns.begin();
  }
  [[nodiscard]] const Value& cell(const std::vector<Value>& row, std::string_view key) const {
    return row.at(index_of(key));
  }
  [[nodiscard]] double number(const std::vector<Value>& row, std::string_view key) const {
    return number_in(cell(row, key)).value_or(0);
  }
  [[nodiscard]] std::size_t series_of(const std::string& op) const {
    return std::ranges::find(ops_, op) - ops_.begin();
  }

  [[nodiscard]] std::string tooltip(const std::vector<Value>& row) const {
    const auto text = [&](std::string_view key) {
      return to_text(cell(row, key), table_.columns[index_of(key)]);
    };
    return escaped(fmt::format("#{} {} {} {}, {}: {} us, {} of the roofline", text("row"),
                               text("op"), text("axes"), text("dtype"), text("kernel"),
                               text("microseconds"), text("roofline_share")));
  }

  [[nodiscard]] std::string table_cell(const std::vector<Value>& row, std::size_t index) const {
    const Column& column = table_.columns[index];
    std::string html = escaped(to_text(row[index], column));
    if (column.key == "op") html = series_swatch(series_of(to_text(row[index]))) + html;
    if (column.key == "row" && number(row, "gigabytes_per_second") > 0) {
      html = fmt::format(R"(<a href="#point-{0}">{0}</a>)", html);
    }
    const std::optional<double> value = number_in(row[index]);
    return value ? fmt::format(R"(<td class="number" data-value="{}">{}</td>)", *value, html)
                 : fmt::format("<td>{}</td>", html);
  }

  Table table_;
  std::vector<std::size_t> shown_;  ///< The columns that have something in them.
  std::vector<std::string> ops_;
  std::vector<RooflinePoint> points_;
};

std::string to_html(const Report& report, const std::string& subject) {
  std::string html = fmt::format(
      "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
      "style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n"
      "<title>{0}</title>\n<style>{1}</style></head>\n<body><main><h1>{0}</h1>\n<dl>",
      escaped(subject), page_style);
  auto facts = report.facts;
  facts.emplace_back(Column{"version"}, std::string(version()));
  for (const auto& [column, value] : facts) {
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", escaped(column.heading),
                        escaped(to_text(value, column)));
  }
  html += "</dl>\n";

  const auto table = std::ranges::find(report.tables, "timings", &Table::key);
  if (table == report.tables.end() || table->rows.empty()) {
    html += "<p>Nothing was timed.</p>\n";
  } else {
    const Timings timings(*table);
    html += timings.figure(limits_in(report)) + timings.table();
  }
  if (!report.notes.empty()) html += "<h2>Notes</h2>\n";
  for (const std::string& note : report.notes) html += fmt::format("<p>{}</p>\n", escaped(note));
  return html +
         fmt::format("{}</main>\n<script>{}</script></body></html>\n", page_method, page_script);
}

}  // namespace

BenchPage::BenchPage(const Request& request)
    : file_("page", request.html, request.trace), subject_("opkiln bench") {
  for (const std::string& word : request.words) subject_ += ' ' + word;
}

void BenchPage::write(const Report& report) const { file_.write(to_html(report, subject_)); }

}  // namespace opkiln::cli
