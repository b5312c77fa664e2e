// A caller posts its job on a board and starts on it. Helpers, which borrow threads of the pool, join any posted job.
// A caller waits only for tasks that have begun, so it never depends on the pool having a free thread.
#include "threads.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

namespace eaves {
namespace {

// Waking a thread takes longer than many a kernel, so a helper waits this long for the next job before it leaves.
constexpr std::chrono::microseconds kLinger{100};
constexpr Index kMaxLanes = 64;

// Waits for something that should take moments. On a crowded machine the other thread may need this core for it.
template <class Done>
void spin_until(const Done& done) {
  for (unsigned spins = 1; !done(); spins++) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (spins % 256 == 0) std::this_thread::yield();
  }
}

class SpinLock {
 public:
  void lock() {
    spin_until([this] { return !held_.load(std::memory_order_relaxed) && !held_.exchange(true); });
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_{false};
};

// A run of neighbouring tasks. Each thread starts on its own, so it finds in its cache the rows that it wrote in the
// kernel before. Once that is done it takes from the far end of the others.
struct alignas(64) Lane {
  std::atomic<Index> left;
  std::atomic<Index> front;
  std::atomic<Index> back;
};

struct Job {
  void (*body)(const void*, Index);
  const void* context;
  Index lane_count;
  Index seats;
  Index seated = 1;
  Job* next = nullptr;
  std::atomic<Index> helpers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
  Lane* lanes = nullptr;

  void work(Index seat) noexcept {
    try {
      for (Index step = 0; step < lane_count; step++) {
        Lane& lane = lanes[(seat + step) % lane_count];
        while (lane.left.load(std::memory_order_relaxed) > 0 && lane.left.fetch_sub(1) > 0) {
          body(context, step == 0 ? lane.front++ : --lane.back);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

struct Board {
  SpinLock lock;
  Job* jobs = nullptr;
  // Scheduled or running.
  Index helpers = 0;
  std::atomic<Index> free_seats{0};
} board;

bool join_a_job() {
  Job* job = nullptr;
  Index seat = 0;
  {
    const std::lock_guard guard(board.lock);
    for (job = board.jobs; job != nullptr && job->seated == job->seats;) job = job->next;
    if (job == nullptr) return false;
    seat = job->seated++;
    job->helpers++;
    board.free_seats--;
  }
  job->work(seat);
  job->helpers--;
  return true;
}

void help() {
  using Clock = std::chrono::steady_clock;
  for (auto deadline = Clock::now() + kLinger;;) {
    spin_until([&] { return board.free_seats > 0 || Clock::now() > deadline; });
    if (join_a_job()) {
      deadline = Clock::now() + kLinger;
    } else if (Clock::now() > deadline) {
      const std::lock_guard guard(board.lock);
      if (board.free_seats > 0) continue;
      // While a job is still running, its caller's next one is about to come.
      if (board.jobs != nullptr) {
        deadline = Clock::now() + kLinger;
        continue;
      }
      board.helpers--;
      return;
    }
  }
}

// What a thread keeps between kernels. Larger needs are met from the heap.
constexpr Index kArenaBytes = Index{8} << 20;
constexpr std::align_val_t kAlignment{64};

struct Arena {
  std::byte* start = nullptr;
  Index used = 0;
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { ::operator delete(start, kAlignment); }
};
thread_local Arena arena;

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kUseArena = false;  // The sanitizer knows only the bounds of what came from the heap.
#else
constexpr bool kUseArena = true;
#endif

}  // namespace

void Threads::run(Index tasks, void (*body)(const void*, Index), const void* context) const {
  const Index seats = std::min(count_, tasks);
  if (seats <= 1) {
    for (Index task = 0; task < tasks; task++) body(context, task);
    return;
  }
  Lane lanes[kMaxLanes];
  Job job{body, context, std::min(seats, kMaxLanes), seats};
  job.lanes = lanes;
  for (Index lane = 0; lane < job.lane_count; lane++) {
    const Index begin = share(tasks, job.lane_count, lane), end = share(tasks, job.lane_count, lane + 1);
    lanes[lane].left.store(end - begin, std::memory_order_relaxed);
    lanes[lane].front.store(begin, std::memory_order_relaxed);
    lanes[lane].back.store(end, std::memory_order_relaxed);
  }
  Index missing = 0;
  {
    const std::lock_guard guard(board.lock);
    job.next = board.jobs;
    board.jobs = &job;
    board.free_seats += seats - 1;
    missing = std::max<Index>(seats - 1 - board.helpers, 0);
    board.helpers += missing;
  }
  try {
    for (; missing > 0; missing--) schedule_(pool_, help);
  } catch (...) {
    // The job is on the board, so this frame must not be left. It goes ahead with fewer helpers.
    const std::lock_guard guard(board.lock);
    board.helpers -= missing;
  }
  job.work(0);
  {
    const std::lock_guard guard(board.lock);
    board.free_seats -= job.seats - job.seated;
    job.seated = job.seats;
  }
  spin_until([&] { return job.helpers == 0; });
  {
    const std::lock_guard guard(board.lock);
    Job** link = &board.jobs;
    while (*link != &job) link = &(*link)->next;
    *link = job.next;
  }
  if (job.failed) std::rethrow_exception(job.failure);
}

ScratchBytes::ScratchBytes(Index bytes) {
  Arena& own = arena;
  const Index whole_lines = (bytes + 63) / 64 * 64;
  if (!kUseArena || own.used + whole_lines > kArenaBytes) {
    data_ = ::operator new(bytes, kAlignment);
    return;
  }
  if (own.start == nullptr) own.start = static_cast<std::byte*>(::operator new(kArenaBytes, kAlignment));
  data_ = own.start + own.used;
  borrowed_ = whole_lines;
  own.used += whole_lines;
}

ScratchBytes::~ScratchBytes() {
  if (borrowed_ < 0) {
    ::operator delete(data_, kAlignment);
  } else {
    arena.used -= borrowed_;
  }
}

}  // namespace eaves
