#include "cpu/thread_pool.hpp"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <latch>
#include <thread>
#include <vector>

#include "cpu/processor.hpp"
#include "opkiln/error.hpp"

namespace opkiln::cpu {
namespace {

/// The thread count is fixed for a process, so `test` gets a new one. It must also exit cleanly.
void with_threads(const char* setting, const std::function<void()>& test) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [&] {
    alarm(120);  // Turns a deadlock into a failure.
    setenv("OPKILN_NUM_THREADS", setting, 1);
    test();
    const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int part = 0; part < result.total_part_count(); ++part) {
      std::fputs(result.GetTestPartResult(part).message(), stderr);
    }
    std::exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

void expect_exact_cover(std::int64_t count, std::int64_t grain) {
  std::vector<int> visits(count);
  std::vector<std::atomic<bool>> busy(thread_count());
  parallel_for(count, grain, [&](std::int64_t begin, std::int64_t end, int worker) {
    EXPECT_FALSE(busy.at(worker).exchange(true));
    EXPECT_TRUE(begin < end && (end - begin >= grain || end == count));
    for (std::int64_t i = begin; i < end; ++i) ++visits.at(i);
    busy[worker] = false;
  });
  EXPECT_EQ(visits, std::vector<int>(count, 1));
}

/// Returns only if every thread takes part at once.
void on_every_thread(const std::function<void(int worker)>& body) {
  std::latch together(thread_count());
  parallel_for(thread_count(), 1, [&](std::int64_t, std::int64_t, int worker) {
    together.arrive_and_wait();
    body(worker);
  });
}

void expect_every_thread_to_work() {
  std::vector<int> turns(thread_count());
  on_every_thread([&](int worker) { ++turns.at(worker); });
  EXPECT_EQ(turns, std::vector<int>(thread_count(), 1));
}

std::ptrdiff_t threads_in_process() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

TEST(ThreadPool, CoversEachIndexOnce) {
  for (const char* threads : {"1", "2", "7"}) {
    with_threads(threads, [] {
      for (const std::int64_t count : {0, 1, 2, 7, 64, 1001, 20000}) {
        for (const std::int64_t grain : {0, 1, 3, 64, 5000}) expect_exact_cover(count, grain);
      }
    });
  }
}

TEST(ThreadPool, CountsPastTwoToThe32) {
  with_threads("3", [] {
    std::atomic<std::int64_t> total = 0;
    parallel_for(INT64_MAX, 1,
                 [&](std::int64_t begin, std::int64_t end, int) { total += end - begin; });
    EXPECT_EQ(total, INT64_MAX);
  });
}

TEST(ThreadPool, StartsOnlyWhenWorkIsWorthSharing) {
  with_threads("4", [] {
    const std::ptrdiff_t before = threads_in_process();
    expect_exact_cover(100, 100);
    EXPECT_EQ(threads_in_process(), before);
    expect_exact_cover(100, 1);
    EXPECT_GE(threads_in_process(), before + 3);
  });
}

TEST(ThreadPool, WakesEveryWorkerWhetherSpinningOrAsleep) {
  with_threads("6", [] {
    for (int round = 0; round < 200; ++round) {
      expect_every_thread_to_work();
      std::this_thread::sleep_for(std::chrono::microseconds(round % 20 * 10));
    }
  });
}

TEST(ThreadPool, NestedCallsRunInline) {
  with_threads("3", [] {
    on_every_thread([](int) {
      const std::thread::id outer = std::this_thread::get_id();
      std::int64_t covered = 0;
      parallel_for(100, 1, [&](std::int64_t begin, std::int64_t end, int) {
        EXPECT_EQ(std::this_thread::get_id(), outer);
        covered += end - begin;
      });
      EXPECT_EQ(covered, 100);
    });
  });
}

TEST(ThreadPool, ServesConcurrentCallers) {
  with_threads("3", [] {
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([] {
        for (int round = 0; round < 500; ++round) expect_exact_cover(100, 2);
      });
    }
  });
}

TEST(ThreadPool, AWorkersExceptionReachesTheCaller) {
  with_threads("3", [] {
    const auto throw_off_the_caller = [](int worker) {
      if (worker != 0) throw Error(ErrorCode::internal, "from a worker");
    };
    EXPECT_THROW(on_every_thread(throw_off_the_caller), Error);
    expect_every_thread_to_work();
  });
}

TEST(ThreadPool, WorkersFollowTheCallersFloatModes) {
  with_threads("3", [] {
    for (const int mode : {FE_TONEAREST, FE_UPWARD, FE_TONEAREST}) {
      std::fesetround(mode);
      on_every_thread([&](int) { EXPECT_EQ(std::fegetround(), mode); });
    }
  });
}

void expect_a_child_to_have_its_own_pool() {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    expect_every_thread_to_work();
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(ThreadPool, SurvivesForkWhetherIdleOrBusy) {
  with_threads("3", [] {
    expect_every_thread_to_work();
    expect_a_child_to_have_its_own_pool();
    on_every_thread([](int worker) {
      if (worker == 0) expect_a_child_to_have_its_own_pool();
    });
    expect_every_thread_to_work();
  });
}

TEST(ThreadPool, DoesNotHoldUpExitWhileInUse) {
  with_threads("3", [] {
    static std::atomic<int> inside = 0;
    std::thread(on_every_thread, [](int) {
      ++inside;
      pause();
    }).detach();
    while (inside < 3) std::this_thread::yield();
  });
}

TEST(ThreadPool, RefusesABadThreadCount) {
  for (const char* setting : {"0", "-2", "many", "4x", "1.5", "99999999999"}) {
    with_threads(setting, [&] {
      try {
        expect_exact_cover(1, 1);
        ADD_FAILURE() << setting << " was accepted";
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::invalid_argument);
        EXPECT_EQ(error.what(), "OPKILN_NUM_THREADS is \"" + std::string(setting) +
                                    "\", expected a whole number from 1 to 1024");
      }
    });
  }
}

TEST(ThreadPool, DefaultsToTheAffinityMask) {
  with_threads("", [] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof mask, &mask), 0);
    EXPECT_EQ(thread_count(), 1);
  });
}

class CgroupQuota : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream(root_ / file) << text << '\n';
  }
  [[nodiscard]] std::optional<int> quota() const { return cgroup_quota(root_ / "self", root_); }

 private:
  std::filesystem::path root_ = testing::TempDir() + "opkiln-cgroup-" + std::to_string(getpid());
};

TEST_F(CgroupQuota, Version2TakesTheTightestAncestorRoundedUp) {
  EXPECT_EQ(quota(), std::nullopt);
  write("self", "0::/pod/app");
  write("pod/app/cpu.max", "max 100000");
  EXPECT_EQ(quota(), std::nullopt);
  write("pod/app/cpu.max", "800000 100000");
  EXPECT_EQ(quota(), 8);
  write("pod/cpu.max", "250000 100000");
  EXPECT_EQ(quota(), 3);
}

TEST_F(CgroupQuota, Version1FindsAContainersGroupAtTheRoot) {
  write("self", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc");
  write("cpu/other/cpu.cfs_quota_us", "1000");
  write("cpu/other/cpu.cfs_period_us", "100000");
  write("cpu/cpu.cfs_quota_us", "-1");
  write("cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(quota(), std::nullopt);
  write("cpu/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(quota(), 2);
}

}  // namespace
}  // namespace opkiln::cpu
