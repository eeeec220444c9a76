#include "core/warning.hpp"

#include <cstdio>
#include <memory>
#include <set>

#include "core/environment.hpp"
#include "core/fork.hpp"
#include "opkiln/error.hpp"

namespace opkiln {
namespace {

using Handler = std::function<void(const std::string&)>;

struct Warnings {
  Mutex mutex;
  std::shared_ptr<const Handler> handler;
  std::set<std::string> subjects;
};

Warnings& warnings() {
  return made_once([] { return Warnings(); });
}

bool is_handled(const std::string& message) {
  std::unique_lock lock(warnings().mutex);
  const std::shared_ptr<const Handler> handler = warnings().handler;
  lock.unlock();
  if (!handler || !*handler) return false;
  (*handler)(message);
  return true;
}

}  // namespace

void warn(const std::string& message) {
  if (is_handled(message)) return;
  static_cast<void>(std::fprintf(stderr, "opkiln: warning: %s\n", message.c_str()));
}

void warn_of_speed(const std::string& subject, const std::string& message) {
  std::unique_lock lock(warnings().mutex);
  if (!warnings().subjects.insert(subject).second) return;
  lock.unlock();
  if (!is_handled(message)) log_line("warning: {}", message);
}

void set_warning_handler(Handler handler) {
  // The earlier one is destroyed after the lock is released.
  auto shared = std::make_shared<const Handler>(std::move(handler));
  const std::scoped_lock lock(warnings().mutex);
  std::swap(warnings().handler, shared);
}

}  // namespace opkiln
