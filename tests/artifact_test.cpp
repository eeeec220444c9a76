#include "opkiln/artifact.hpp"

#include <set>

#include "cuda/block_shape.hpp"
#include "cuda/source.hpp"
#include "opkiln/bundle.hpp"
#include "storage/sealed_file.hpp"
#include "tests/support/expect.hpp"
#include "tests/support/process.hpp"

namespace opkiln::test {
namespace {

class ArtifactFile : public testing::Test {
 protected:
  ArtifactFile() { artifact.save(path); }

  [[nodiscard]] Artifact load(const std::string& bytes) const {
    replace_file(path, bytes);
    return Artifact::load(path);
  }

  const std::string path = scratch_folder() / "kernel.oka";
  const Artifact artifact{.recipe = "recipe",
                          .key = "key",
                          .target = "sm_90a",
                          .compiler = "nvrtc-13.0",
                          .module_source = "module",
                          .device_source = "device",
                          .entries = {"first", "second"},
                          .cubin = std::string("\177ELF\0\n\xff", 7),
                          .log = "not UTF-8: \xff",
                          .registers = 40,
                          .spill_bytes = 8};
};

TEST_F(ArtifactFile, KeepsEveryFieldAndLeavesNoDraft) {
  const auto fields = [](const Artifact& a) {
    return std::tie(a.recipe, a.key, a.target, a.compiler, a.module_source, a.device_source,
                    a.entries, a.cubin, a.log, a.registers, a.spill_bytes);
  };
  EXPECT_TRUE(fields(Artifact::load(path)) == fields(artifact));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch_folder()), {}), 1);
}

TEST_F(ArtifactFile, IsRefusedByNameAfterAnyCutOrFlippedBit) {
  const std::string whole = file_bytes(path);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    EXPECT_ERROR(load(whole.substr(0, at)), io, path) << "cut at " << at;
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = whole;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      EXPECT_ERROR(load(flipped), io, path) << "bit " << bit << " of byte " << at;
    }
  }
  EXPECT_ERROR(load(whole + '\0'), io, path, "damaged");
}

TEST_F(ArtifactFile, IsRefusedIfNewerOrSomethingElse) {
  write_sealed(path, {"artifact", 1000}, "");
  EXPECT_ERROR(Artifact::load(path), io, path, "1000", "newer");
  write_sealed(path, {"artifact", 1}, "sealed, but no map");
  EXPECT_ERROR(Artifact::load(path), io, path, "damaged");
  write_sealed(path, {"bundle", 1}, "");
  EXPECT_ERROR(Artifact::load(path), io, path, "not an opkiln artifact");
}

TEST_F(ArtifactFile, IsRefusedIfItWouldExhaustTheStack) {
  const auto load_payload = [&](const std::string& payload) {
    write_sealed(path, {"artifact", 1}, payload);
    Artifact::load(path);
  };
  // Lists of one item, around a zero.
  EXPECT_ERROR(load_payload(std::string(16, '\x81') + '\0'), io, path, "expected an object");
  EXPECT_ERROR(load_payload(std::string(17, '\x81') + '\0'), io, path, "limit of 16 levels");
  // The starts of a map, of a tag, and of bytes, text, a list and a map of no stated length.
  for (const char start : std::string_view("\xa1\xc6\x5f\x7f\x9f\xbf")) {
    EXPECT_ERROR(load_payload(std::string(1'000'000, start)), io, path, "damaged");
  }
  EXPECT_ERROR(load_payload('\x9b' + std::string(8, '\x0f')), io, path, "ends inside a value");
}

TEST_F(ArtifactFile, IsRefusedIfAnIntegerDoesNotFit) {
  const std::string payload = read_sealed(path, {"artifact", 1});
  // In the place of the one byte that holds the 8 spilled bytes: a float64, and a uint64.
  for (const auto& [start, cause] : {std::pair{'\xfb', "spill_bytes is -1.07"},
                                     {'\x1b', "expected a whole number below 2^63"}}) {
    std::string changed = payload;
    changed.replace(changed.find("spill_bytes") + 11, 1, start + std::string(8, '\xf0'));
    write_sealed(path, {"artifact", 1}, changed);
    EXPECT_ERROR(Artifact::load(path), io, path, cause);
  }
}

TEST(BundleFile, IsRefusedIfACountOfSmsIsNoCount) {
  const std::string path = scratch_folder() / "app.okb";
  Bundle{.tuning = {{.sm_count = 1}}}.save(path);
  const std::string payload = read_sealed(path, {"bundle", 1});
  // A float32, a uint32 and a negative integer, of four bytes each.
  for (const auto& [start, cause] :
       {std::pair{"\xfa\x7e", "sm_count is 1.7"},
        {"\x1a\xff", "sm_count is 4294967295, expected a whole number from 0"},
        {"\x3a\x7f", "sm_count is -2147483648"}}) {
    std::string changed = payload;
    changed.replace(changed.find("sm_count") + 8, 1, start + std::string(3, '\xff'));
    write_sealed(path, {"bundle", 1}, changed);
    EXPECT_ERROR(Bundle::load(path), io, path, cause);
  }
}

TEST(BlockShape, IsBlamedOnItsArtifactIfUnreadable) {
  EXPECT_ERROR(cuda::block_shapes_of({.key = "abc", .cubin = "_Z18opkiln_block_shapeILi3"}), io,
               "abc", "damaged");
}

TEST_F(ArtifactFile, NamesAPathThatItCannotUse) {
  EXPECT_ERROR(Artifact::load(path + ".missing"), io, path);
  EXPECT_ERROR(Artifact::load(scratch_folder()), io, scratch_folder().native());
  EXPECT_ERROR(artifact.save(path + "/below_a_file"), io, path);
}

KernelSource nested_source() {
  return {.module = "#include \"outer.cuh\"\n#include \"inner.cuh\"\nmodule\n",
          .entries = {"entry"},
          .headers = {{"outer.cuh", "#pragma once\n#include \"inner.cuh\"\nouter\n"},
                      {"inner.cuh", "#pragma once\ninner\n"},
                      {"unused.cuh", "unused\n"}}};
}

std::string hash_after(void (*change)(KernelSource&), const Target& target = Target::cuda(90)) {
  KernelSource source = nested_source();
  change(source);
  return cuda::Recipe(source, target).hash;
}

void no_change(KernelSource& /*source*/) {}

TEST(Recipe, ChangesWithEverythingThatTheCompilerSees) {
  const std::set hashes{
      hash_after(no_change),
      hash_after(no_change, Target::cuda(80)),  // The target reaches the hash as an option.
      hash_after([](KernelSource& source) { source.module += ' '; }),
      hash_after([](KernelSource& source) { source.entries[0] += '2'; }),
      hash_after([](KernelSource& source) { source.headers[0].second += ' '; }),
      hash_after([](KernelSource& source) { source.headers[1].second += ' '; })};
  EXPECT_EQ(hashes.size(), 6);
}

TEST(Recipe, IgnoresWhatTheCompilerDoesNotSee) {
  Target smaller = Target::cuda(90);
  smaller.sm_count = 114;
  smaller.device_index = 3;
  EXPECT_EQ(hash_after(no_change, smaller), hash_after(no_change));
  EXPECT_EQ(hash_after([](KernelSource& source) { source.headers[2].second += ' '; }),
            hash_after(no_change));
}

TEST(Recipe, ExpandsEachHeaderOnce) {
  const KernelSource source = nested_source();
  EXPECT_EQ(cuda::Recipe(source, Target::cuda(90)).expanded(), "inner\nouter\nmodule\n");
}

}  // namespace
}  // namespace opkiln::test
