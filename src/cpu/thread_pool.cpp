#include "cpu/thread_pool.hpp"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <charconv>
#include <chrono>
#include <exception>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "core/environment.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "cpu/processor.hpp"
#include "opkiln/internal/interruption.hpp"

namespace opkiln::cpu {
namespace {

constexpr int max_threads = 1024;
constexpr std::size_t cache_line = 64;
/// Long enough to bridge the gap between two ops, short enough to leave cores to other libraries.
constexpr std::chrono::microseconds spin_time{50};

int choose_thread_count() {
  const std::string_view text = environment("OPKILN_NUM_THREADS");
  if (text.empty()) return std::min(usable_processors(), max_threads);
  int count = 0;
  const char* end = std::from_chars(text.begin(), text.end(), count).ptr;
  if (end != text.end() || count < 1 || count > max_threads) {
    fail(ErrorCode::invalid_argument,
         "OPKILN_NUM_THREADS is \"{}\", expected a whole number from 1 to {}", text, max_threads);
  }
  return count;
}

/// 32 bits, so that waiting on one is a bare futex call.
using Word = std::atomic<std::uint32_t>;

void spin_hint() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Spins, then sleeps, until `word` differs from `old`. Returns its new value.
std::uint32_t await_change(const Word& word, std::uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + spin_time;
  while (word.load() == old && std::chrono::steady_clock::now() < deadline) spin_hint();
  word.wait(old);
  return word.load();
}

/// One call's work. It lives on the caller's stack.
struct Job {
  std::int64_t count;
  std::int64_t grain;
  RangeFunction function;
  const void* context;
  int team;  ///< The threads worth waking, with the caller.
  /// The caller's rounding and flush-to-zero modes, so that no result depends on its thread.
  std::fenv_t float_modes{};
  std::atomic_flag failed;
  std::exception_ptr failure;
  std::atomic<std::int64_t> next = 0;
  Interruption* interruption = Interruption::current();

  /// Work that may be stopped goes in short slices.
  void run(std::int64_t begin, std::int64_t end, int worker) const {
    if (interruption == nullptr) return function(context, begin, end, worker);
    const Interruption::Scope scope(interruption);
    const std::int64_t slice = std::max(grain, count / 1024);
    while (begin < end) {
      Interruption::poll();
      const std::int64_t pause = end - begin < 2 * slice ? end : begin + slice;
      function(context, std::exchange(begin, pause), pause, worker);
    }
  }

  /// Claims shrink with the work that is left, so that they are few and threads finish together.
  void work(int worker) noexcept {
    try {
      for (std::int64_t begin = next.load(); begin < count;) {
        const std::int64_t left = count - begin;
        // Only the caller can notice a stop, so it must not run out of work long before the others.
        const std::int64_t share = left / (interruption != nullptr ? 256 : 4) / team;
        const std::int64_t end = begin + std::min(left, std::max(grain, share));
        if (!next.compare_exchange_weak(begin, end)) continue;
        run(begin, end, worker);
        begin = next.load();
      }
    } catch (...) {
      next.store(count);
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
};

/// Lets workers into a job while it is open. The caller waits only for those that came in, so a
/// worker that wakes late costs it nothing.
class Gate {
 public:
  void open() { state_.store(0); }
  bool enter() {
    std::uint32_t state = state_.load();
    while (state < closed && !state_.compare_exchange_weak(state, state + 1)) spin_hint();
    return state < closed;
  }
  void leave() {
    if (--state_ == closed) state_.notify_one();
  }
  void close_and_drain() {
    for (std::uint32_t state = state_ += closed; state != closed;) {
      state = await_change(state_, state);
    }
  }

 private:
  static constexpr std::uint32_t closed = 1U << 31;
  Word state_ = closed;  ///< With the number of workers inside.
};

/// Worker 0 is whichever thread calls `run`; the others are threads of the pool.
class Pool {
 public:
  explicit Pool(int size) : workers_(size) {
    try {
      for (; size_ < size; ++size_) workers_[size_].thread = std::thread(&Pool::serve, this, size_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Out of threads: those that started do the work.
    }
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    stopping_.store(true);
    for (int worker = 1; worker < size_; ++worker) wake(worker);
    for (int worker = 1; worker < size_; ++worker) workers_[worker].thread.join();
  }

  void run(Job& job) noexcept {
    job.team = std::min(job.team, size_);
    std::fegetenv(&job.float_modes);
    job_ = &job;
    gate_.open();
    take_part(0);
    gate_.close_and_drain();
  }

 private:
  struct alignas(cache_line) Worker {
    Word wakings = 0;
    std::thread thread;
  };

  void wake(int worker) {
    ++workers_[worker].wakings;
    workers_[worker].wakings.notify_one();
  }

  /// Each worker wakes two more, so that no thread makes a system call for every core.
  void take_part(int worker) {
    for (const int child : {(2 * worker) + 1, (2 * worker) + 2}) {
      if (child < job_->team) wake(child);
    }
    job_->work(worker);
  }

  void serve(int worker) {
    pthread_setname_np(pthread_self(), "opkiln");
    // The thread that started the pool may be pinned more tightly than the process.
    cpu_set_t mask;
    if (sched_getaffinity(getpid(), sizeof mask, &mask) == 0) {
      sched_setaffinity(0, sizeof mask, &mask);
    }
    for (std::uint32_t seen = 0;;) {
      seen = await_change(workers_[worker].wakings, seen);
      if (stopping_.load()) return;
      if (!gate_.enter()) continue;
      std::fesetenv(&job_->float_modes);
      take_part(worker);
      gate_.leave();
    }
  }

  std::vector<Worker> workers_;
  int size_ = 1;
  std::atomic<bool> stopping_ = false;
  Job* job_ = nullptr;
  Gate gate_;
};

// Whoever sets `taken` owns `pool`. Neither has a destructor, so calls during exit stay safe.
constinit std::atomic_flag taken;
constinit Pool* pool = nullptr;

/// Ties the pool to the life of the process.
struct PoolLifetime {
  PoolLifetime() noexcept {
    // A child has none of the threads, so it abandons their pool and starts its own on demand.
    pthread_atfork(nullptr, nullptr, [] {
      pool = nullptr;
      taken.clear();
    });
  }
  PoolLifetime(const PoolLifetime&) = delete;
  PoolLifetime& operator=(const PoolLifetime&) = delete;
  /// Leaves a pool that is in use alone. Otherwise it stays taken, and later calls run inline.
  ~PoolLifetime() {
    if (!taken.test_and_set()) delete pool;
  }
};
const PoolLifetime lifetime;

}  // namespace

int thread_count() {
  return made_once([] { return choose_thread_count(); });
}

void parallel_ranges(std::int64_t count, std::int64_t grain, RangeFunction function,
                     const void* context) {
  const int threads = thread_count();
  if (count <= 0) return;
  grain = std::max<std::int64_t>(grain, 1);
  const auto team = static_cast<int>(std::min<std::int64_t>(threads, count / grain));
  Job job{.count = count, .grain = grain, .function = function, .context = context, .team = team};
  if (team < 2 || taken.test_and_set()) return job.run(0, count, 0);
  try {
    if (pool == nullptr) pool = new Pool(threads);
    pool->run(job);
  } catch (...) {
    job.failure = std::current_exception();
  }
  taken.clear();
  if (job.failure) std::rethrow_exception(job.failure);
}

}  // namespace opkiln::cpu
