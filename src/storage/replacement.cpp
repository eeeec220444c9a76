#include "opkiln/internal/replacement.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <utility>

#include "core/fail.hpp"
#include "storage/stdio_file.hpp"

namespace opkiln {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view draft_extension = ".tmp";
/// With its suffixes, a draft's name stays within the 255 bytes that file systems allow.
constexpr std::size_t longest_stem = 200;

/// Through links, even to a file that does not exist yet.
fs::path resolved(const std::string& given) {
  std::error_code error;
  fs::path path = fs::absolute(given, error);
  for (int hops = 0; hops < 40 && fs::is_symlink(path, error); ++hops) {
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  const fs::path real = fs::weakly_canonical(path, error);
  return error ? path : real;
}

}  // namespace

Replacement::Replacement(std::string path, mode_t mode)
    : path_(std::move(path)), destination_(resolved(path_)) {
  struct stat earlier{};
  const bool exists = stat(path_.c_str(), &earlier) == 0;
  if (!exists && (errno != ENOENT || path_.empty())) refuse(last_error());
  // The rename would put a file in the place of a device or a pipe.
  if (exists ? !S_ISREG(earlier.st_mode) : path_.ends_with('/')) refuse("it is not a regular file");

  // Random as well as by process, since hosts may share the folder.
  fs::path draft = destination_;
  draft.replace_filename(fmt::format("{}.{}.{:08x}{}",
                                     draft.filename().string().substr(0, longest_stem), getpid(),
                                     std::random_device()(), draft_extension));
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                              exists ? S_IRUSR | S_IWUSR : mode);
  if (descriptor < 0) refuse(last_error());
  if (exists) {
    // The group's rights must not pass to another group.
    const bool keeps_group = fchown(descriptor, earlier.st_uid, earlier.st_gid) == 0 ||
                             fchown(descriptor, static_cast<uid_t>(-1), earlier.st_gid) == 0;
    fchmod(descriptor, earlier.st_mode & (keeps_group ? ACCESSPERMS : S_IRWXU | S_IRWXO));
  }
  file_ = fdopen(descriptor, "wb");
  if (file_ == nullptr) {
    ::close(descriptor);
    unlink(draft.c_str());
    throw std::bad_alloc();
  }
  draft_ = draft;
}

Replacement::~Replacement() {
  if (file_ != nullptr) static_cast<void>(std::fclose(file_));
  if (!draft_.empty()) unlink(draft_.c_str());
}

void Replacement::write(std::string_view bytes) {
  if (bytes.empty()) return;
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size()) refuse(last_error());
}

void Replacement::close() {
  if (file_ != nullptr && std::fclose(std::exchange(file_, nullptr)) != 0) refuse(last_error());
}

void Replacement::commit() {
  close();
  if (std::rename(draft_.c_str(), destination_.c_str()) == 0) return draft_.clear();
  // Some mounts of object stores cannot rename, nor can a file that is itself a mount be replaced.
  if (errno != ENOSYS && errno != ENOTSUP && errno != EXDEV && errno != EBUSY) refuse(last_error());
  std::error_code error;
  fs::copy_file(draft_, destination_, fs::copy_options::overwrite_existing, error);
  if (error) refuse(error.message());
}

std::string_view Replacement::destination_of(std::string_view name) {
  if (!name.ends_with(draft_extension)) return {};
  for (int suffix = 0; suffix < 3; ++suffix) name = name.substr(0, name.rfind('.'));
  return name;
}

void Replacement::refuse(const std::string& cause) const {
  fail(ErrorCode::io, "cannot write {}: {}", path_, cause);
}

std::string internal::read_file(const std::string& path, std::size_t most) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(ErrorCode::io, "cannot read {}: {}", path, last_error());
  std::string text(most + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (std::ferror(file.get()) != 0) fail(ErrorCode::io, "cannot read {}: {}", path, last_error());
  return text;
}

bool internal::is_same_file(const std::string& a, const std::string& b) {
  std::error_code error;
  return !a.empty() && !b.empty() && (fs::equivalent(a, b, error) || resolved(a) == resolved(b));
}

}  // namespace opkiln
