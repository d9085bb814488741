// The threads that run tasks. The caller is thread 0.
//
// Each thread starts on its own stretch of a job's tasks, so that it reads memory in one long stream, and then takes
// tasks from the far end of the others'. The caller waits only for tasks that were taken. So a thread that has lost
// its core to another process delays a job by one task at most.
#pragma once

#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "operations.h"
#include "pages.h"

namespace forerun {

// Rounds to nearest and, on x86, flushes denormals to zero, for as long as it lives.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();

 private:
  std::fenv_t saved_;
};

// Lets threads wait for a condition on atomics: spinning at first, and then asleep.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready);
  void wake();

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable condition_;
};

class Pool final : public Threads {
 public:
  explicit Pool(int threads);
  ~Pool();

  int count() const override { return threads_; }
  void run(Index tasks, Task task, const void* context) override;
  char* shared_scratch(Index bytes) override;
  void reserve_own_scratch(Index bytes) override;
  char* own_scratch(int thread) override;

  // A thread with nothing to do will fetch the start of its stretch of this matrix, if there is one.
  void expect(const Matrix* matrix);

 private:
  struct Panels {
    uintptr_t start;
    Index count, planes, plane_bytes;
  };

  struct Job {
    Task task;
    const void* context;
    Panels upcoming;
  };

  // The tasks nobody has taken, as `end << 32 | begin`. Two cache lines, since processors fetch them in pairs.
  struct alignas(128) Stretch {
    std::atomic<uint64_t> tasks = 0;
  };

  void serve(int thread);
  Panels work(int thread);
  void fetch_ahead(Panels panels, int thread, uint64_t generation) const;
  void stop();

  const int threads_;
  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_ = false;
  Pages shared_scratch_, own_scratch_;
  Index own_bytes_ = 0;

  // A thread may read the job only while it holds one of its tasks.
  alignas(128) Job job_{};
  std::atomic<uint64_t> generation_ = 0;
  alignas(128) std::atomic<Index> unfinished_ = 0;
  alignas(128) Panels upcoming_{};
  alignas(128) Signal started_;
  Signal finished_;
};

}  // namespace forerun
