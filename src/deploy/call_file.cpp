// Files of calls: reading one, and appending to the one that OPKILN_RECORD names.
#include "deploy/call_file.hpp"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <unordered_set>

#include "core/digest.hpp"
#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "deploy/call_line.hpp"
#include "opkiln/internal/call_identity.hpp"
#include "opkiln/internal/json.hpp"
#include "opkiln/recorded_call.hpp"
#include "opkiln/registry.hpp"
#include "storage/stdio_file.hpp"
#include "user/definitions.hpp"

namespace opkiln {
namespace {

constexpr std::size_t max_calls = 100'000;

/// The next line, with its newline if it has one, or nothing at the end of the file. Reading stops
/// just past the limit on a line's length.
std::string next_line(std::FILE* file) {
  std::string line;
  while (!line.ends_with('\n') && line.size() <= Json::max_bytes) {
    const int byte = std::getc(file);
    if (byte == EOF) break;
    line += static_cast<char>(byte);
  }
  return line;
}

/// Without a byte-order mark or trailing space. Any line may have a mark, as files get joined.
std::string_view content_of(std::string_view line) {
  if (line.size() > Json::max_bytes) {
    fail(ErrorCode::invalid_argument, "the line is past the limit of {} bytes", Json::max_bytes);
  }
  if (line.starts_with("\xff\xfe") || line.starts_with("\xfe\xff")) {
    fail(ErrorCode::invalid_argument, "the file is UTF-16, expected UTF-8");
  }
  constexpr std::string_view mark = "\xef\xbb\xbf";
  if (line.starts_with(mark)) line.remove_prefix(mark.size());
  return line.substr(0, line.find_last_not_of(" \t\r\n") + 1);
}

/// Whether the file is blank or starts with a recorded call. Appending a line would spoil any other
/// file, such as a bundle or a model's config.
bool starts_with_a_call(std::FILE* file) try {
  if (fseeko(file, 0, SEEK_SET) != 0) return false;
  for (std::string line = next_line(file); !line.empty(); line = next_line(file)) {
    if (std::feof(file) != 0 && is_unfinished_line(line)) return true;
    if (const std::string_view content = content_of(line); !content.empty()) {
      return looks_like_call(content);
    }
  }
  return true;
} catch (const Error&) {
  return false;
}

/// The system lets go of the lock when its holder dies, so it cannot go stale.
class FileLock {
 public:
  explicit FileLock(int descriptor) : descriptor_(descriptor) {
    // Where a file system has no locks, a race can repeat a line, which readers ignore.
    while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
    }
  }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  /// Closing would not do, should a child forked meanwhile hold a copy of the descriptor.
  ~FileLock() { flock(descriptor_, LOCK_UN); }

 private:
  int descriptor_;
};

/// Appends to one file, which other processes may be appending to as well.
class CallLog {
 public:
  /// The path is fixed now, since the program may change its folder.
  explicit CallLog(std::string_view name) : name_(name) {
    std::error_code ignored;
    path_ = std::filesystem::absolute(name_, ignored);
  }

  [[nodiscard]] const std::string& name() const { return name_; }

  void add(const RecordedCall& call) {
    if (is_full_) return;
    const std::string line = to_line(call);
    std::string identity =
        digest(user::definitions_digest(call.problem.op()).empty() ? identity_of(call)
                                                                   : identity_of_line(line));
    if (known_.contains(identity)) return;
    const File file(std::fopen(path_.c_str(), "a+be"));
    if (!file) refuse(last_error());
    const int descriptor = fileno(file.get());
    const FileLock lock(descriptor);
    const bool line_is_open = catch_up(file.get());
    if (known_.contains(identity)) return;
    if (known_.size() == max_calls) return stop();
    append(descriptor, fmt::format("{}{}\n", line_is_open ? "\n" : "", line));
    known_.insert(std::move(identity));
  }

 private:
  [[noreturn]] void refuse(const std::string& cause) const {
    fail(ErrorCode::io, "cannot write {}, which OPKILN_RECORD names: {}", name_, cause);
  }

  /// A longer file could not be read, and the program should not fail for being watched.
  void stop() {
    is_full_ = true;
    known_.clear();
    static_cast<void>(std::fprintf(
        stderr, "opkiln: warning: %s is at its limit of %zu calls, so no more are recorded\n",
        name_.c_str(), max_calls));
  }

  /// Learns the lines added since the last visit. Returns whether the last one lacks its end.
  bool catch_up(std::FILE* file) {
    struct stat status{};
    if (fstat(fileno(file), &status) != 0) refuse(last_error());
    if (!S_ISREG(status.st_mode)) return false;
    if (status.st_ino != inode_ || status.st_size < read_up_to_) read_up_to_ = 0;
    if (read_up_to_ == 0 && !starts_with_a_call(file)) {
      refuse("it holds something other than recorded calls. Remove it, or name another file");
    }
    inode_ = status.st_ino;
    if (fseeko(file, read_up_to_, SEEK_SET) != 0) refuse(last_error());
    for (std::string line = next_line(file); !line.empty(); line = next_line(file)) {
      if (std::feof(file) != 0 && is_unfinished_line(line)) {
        // Its writer was killed.
        if (ftruncate(fileno(file), read_up_to_) != 0) refuse(last_error());
        return false;
      }
      learn(line);
      if (std::feof(file) != 0) return true;
      read_up_to_ += std::ssize(line);
    }
    return false;
  }

  void learn(std::string_view line) {
    if (known_.size() == max_calls) return;
    try {
      known_.insert(digest(identity_of_line(content_of(line))));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // A blank line, or another program's op. A bad one is for the file's reader to report.
    }
  }

  /// All of the text or none of it.
  void append(int descriptor, std::string_view text) const {
    const off_t end = lseek(descriptor, 0, SEEK_END);
    while (!text.empty()) {
      const ssize_t written = write(descriptor, text.data(), text.size());
      if (written >= 0) {
        text.remove_prefix(static_cast<std::size_t>(written));
      } else if (errno != EINTR) {
        const std::string cause = last_error();
        [[maybe_unused]] const int undone = ftruncate(descriptor, end);
        refuse(cause);
      }
    }
  }

  std::string name_;
  std::string path_;
  std::unordered_set<std::string> known_;  ///< Digests of the identities.
  bool is_full_ = false;
  ino_t inode_ = 0;
  off_t read_up_to_ = 0;
};

/// This thread's options, less the overrides that do not reach the op.
Options options_that_reach(const Op& op, const Kernel* given) {
  Options options = current_options();
  if (given != nullptr) options.kernels[op.name] = given->metadata().name;
  const std::string& deciding = options.kernels.contains(op.name) ? op.name : op.built_on;
  std::erase_if(options.kernels, [&](const auto& entry) { return entry.first != deciding; });
  return options;
}

}  // namespace

Options options_for(const RecordedCall& call, const Target& target) {
  const Target other = target.backend == Backend::cpu ? Target::cuda(90) : Target::cpu();
  Options options = current_options();
  options.batch_invariant = call.options.batch_invariant;
  options.kernels = call.options.kernels;
  std::erase_if(options.kernels, [&](const auto& entry) {
    const Op& op = registry().op(entry.first);
    return registry().kernel(op, target, entry.second) == nullptr &&
           registry().kernel(op, other, entry.second) != nullptr;
  });
  return options;
}

std::vector<RecordedCall> read_calls(const std::string& path, const LineParser& parse) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail(ErrorCode::io, "cannot read {}: {}", path, last_error());
  std::vector<RecordedCall> calls;
  std::unordered_set<std::string> known;
  for (std::size_t number = 1; std::feof(file.get()) == 0; ++number) {
    const std::string line = next_line(file.get());
    if (std::ferror(file.get()) != 0) fail(ErrorCode::io, "cannot read {}: {}", path, last_error());
    try {
      const std::string_view content = content_of(line);
      if (content.empty()) continue;
      RecordedCall call = parse(content);
      if (!known.insert(identity_of(call)).second) continue;
      if (calls.size() == max_calls) {
        fail(ErrorCode::invalid_argument, "the file is past the limit of {} calls", max_calls);
      }
      call.line = number;
      calls.push_back(std::move(call));
    } catch (const Error& error) {
      fail(error.code(), "{}, line {}: {}", path, number, error.what());
    }
  }
  return calls;
}

void record_call(const Problem& problem, const Kernel* given) {
  const std::string_view name = environment("OPKILN_RECORD");
  if (name.empty()) return;
  static Mutex mutex;
  CallLog& log = made_once([&] { return CallLog(name); });
  const RecordedCall call{.problem = problem, .options = options_that_reach(problem.op(), given)};
  const std::scoped_lock lock(mutex);
  if (log.name() != name) log = CallLog(name);
  log.add(call);
}

}  // namespace opkiln
