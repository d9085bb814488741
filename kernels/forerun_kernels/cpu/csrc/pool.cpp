#include "pool.h"

#include <algorithm>
#include <chrono>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace forerun {
namespace {

// Longer than Python takes between two draft tokens, and short enough to leave an idle core to other processes.
constexpr std::chrono::microseconds kSpinTime(200);
constexpr Index kFetchAheadBytes = 256 << 10;
constexpr Index kNoTask = -1;

void relax() {
#ifdef __x86_64__
  _mm_pause();
#endif
}

Index take(std::atomic<uint64_t>& tasks, bool from_front) {
  for (uint64_t seen = tasks.load(); uint32_t(seen) < seen >> 32;) {
    if (tasks.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t(1) << 32))) {
      return from_front ? uint32_t(seen) : (seen >> 32) - 1;
    }
  }
  return kNoTask;
}

}  // namespace

FloatMode::FloatMode() {
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
#ifdef __x86_64__
  constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  _mm_setcsr(_mm_getcsr() | kFlushToZero | kDenormalsAreZero);
#endif
}

FloatMode::~FloatMode() { std::fesetenv(&saved_); }

template <class Ready>
void Signal::wait(Ready ready) {
  if (ready()) return;
  auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < 64; ++spin, relax()) {
      if (ready()) return;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  condition_.wait(lock, ready);
  --sleepers_;
}

void Signal::wake() {
  if (sleepers_ == 0) return;
  // A counted sleeper holds the mutex until it really sleeps.
  mutex_.lock();
  mutex_.unlock();
  condition_.notify_all();
}

Pool::Pool(int threads) : threads_(threads), stretches_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  started_.wake();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(Index tasks, Task task, const void* context) {
  if (tasks <= 1 || threads_ == 1) {
    for (Index i = 0; i < tasks; ++i) task(context, i, 0);
    return;
  }
  job_ = {task, context, upcoming_};
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; ++thread) {
    uint64_t begin = tasks * thread / threads_, end = tasks * (thread + 1) / threads_;
    stretches_[thread].tasks.store(end << 32 | begin, std::memory_order_release);
  }
  ++generation_;
  started_.wake();
  work(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

void Pool::serve(int thread) {
  FloatMode mode;
  for (uint64_t generation = 0;;) {
    started_.wait([&] { return generation_ != generation || stopping_; });
    if (stopping_) return;
    generation = generation_;
    fetch_ahead(work(thread), thread, generation);
  }
}

// Returns the matrix that the job expects next, if this thread had a part in the job.
Pool::Panels Pool::work(int thread) {
  Job job{};
  Index done = 0;
  for (int i = 0; i < threads_; ++i) {
    std::atomic<uint64_t>& tasks = stretches_[(thread + i) % threads_].tasks;
    for (Index task; (task = take(tasks, i == 0)) != kNoTask; ++done) {
      if (done == 0) job = job_;
      job.task(job.context, task, thread);
    }
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.wake();
  return job.upcoming;
}

// Keeps memory busy while the caller runs the small operations between two matrix products.
void Pool::fetch_ahead(Panels panels, int thread, uint64_t generation) const {
  if (panels.count == 0) return;
  Index part = panels.plane_bytes / panels.count;
  uintptr_t start = panels.start + panels.count * thread / threads_ * part;
  Index bytes = std::min(kFetchAheadBytes / panels.planes, panels.count / threads_ * part);
  for (Index offset = 0; offset < bytes && generation_ == generation; offset += 64) {
    for (Index plane = 0; plane < panels.planes; ++plane) {
      __builtin_prefetch(reinterpret_cast<const void*>(start + plane * panels.plane_bytes + offset));
    }
  }
}

void Pool::expect(const Matrix* matrix) {
  upcoming_ = matrix ? Panels{uintptr_t(matrix->data), matrix->panels, matrix->planes, matrix->plane_bytes} : Panels{};
}

char* Pool::shared_scratch(Index bytes) {
  if (bytes > shared_scratch_.bytes()) shared_scratch_ = Pages(2 * bytes);
  return shared_scratch_.data();
}

void Pool::reserve_own_scratch(Index bytes) {
  if (bytes <= own_bytes_) return;
  Index roomy = (2 * bytes + 127) / 128 * 128;
  own_scratch_ = Pages(roomy * threads_);
  own_bytes_ = roomy;
}

char* Pool::own_scratch(int thread) { return own_scratch_.data() + thread * own_bytes_; }

}  // namespace forerun
