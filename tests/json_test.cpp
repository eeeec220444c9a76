#include "opkiln/internal/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "storage/cbor_file.hpp"
#include "tests/support/expect.hpp"
#include "tests/support/process.hpp"

namespace opkiln::test {
namespace {

constexpr FileFormat format{"test", 1};
constexpr std::string_view every_kind =
    R"({"z":[],"a":{},"flags":[true,false,null],"text":"é\"\\\n\u0001",)"
    R"("whole":[0,23,24,255,256,65535,65536,4294967296,18446744073709551615],)"
    R"("negative":[-1,-24,-25,-9223372036854775808],"numbers":[1.0,0.5,1e-05,0.1,1e+300]})";

// Digests of definitions and identities of calls are made from this text.
TEST(Json, WritesTheTextThatNlohmannDoes) {
  const Json json = Json::parse(every_kind, "it");
  EXPECT_EQ(json.dump(), every_kind);
  EXPECT_EQ(json.dump(2), nlohmann::ordered_json::parse(every_kind).dump(2));
  EXPECT_EQ(Json("a\xff").dump(), "\"a\xef\xbf\xbd\"");
}

TEST(Json, ReadsAndWritesTheCborThatNlohmannDoes) {
  const std::string path = scratch_folder() / "value.cbor";
  nlohmann::ordered_json theirs = nlohmann::ordered_json::parse(every_kind);
  write_cbor(path, format, Json::parse(every_kind, "it"));
  EXPECT_EQ(nlohmann::ordered_json::from_cbor(read_sealed(path, format)), theirs);

  theirs["half"] = -HUGE_VAL;
  std::string payload;
  nlohmann::ordered_json::to_cbor(theirs, payload);
  write_sealed(path, format, payload);
  read_cbor(path, format, [&](const JsonField& map, const BulkReader&) {
    EXPECT_EQ(map.json().dump(), theirs.dump());
    EXPECT_EQ(map["half"].number(), -HUGE_VAL);
  });
}

TEST(Json, SaysWhereItIsWrong) {
  EXPECT_ERROR(Json::parse("{\n \"a\": x}", "it"), invalid_argument, "at line 2, column 7");
  EXPECT_ERROR(Json::parse(R"([{"a":1,"a":2}])", "it"), invalid_argument, "\"a\" is given twice");
  EXPECT_TRUE(Json::is_cut_short(R"({"a":"b)"));
  EXPECT_FALSE(Json::is_cut_short(R"({"a":b)"));
  const Json json = Json::parse(R"({"a":{"b":[1,256]}})", "it");
  const JsonField root(json, "it");
  EXPECT_ERROR(root["c"], invalid_argument, "it lacks the key \"c\"");
  EXPECT_ERROR(static_cast<void>(root["a"]["b"].items()[1].count<std::uint8_t>()), invalid_argument,
               "a.b[1] is 256, expected a whole number from 0 to 255");
}

}  // namespace
}  // namespace opkiln::test
