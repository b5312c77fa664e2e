// Running a kernel's tasks on XLA's threads, and the memory that each thread works in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace eaves {

using Index = int64_t;

class Threads {
 public:
  // `schedule(pool, function)` has a thread of the pool call the function, sooner or later.
  using Schedule = void (*)(void* pool, void (*function)());

  Threads(Index count, Schedule schedule, void* pool) : count_(count), schedule_(schedule), pool_(pool) {}

  // The caller included.
  [[nodiscard]] Index count() const { return count_; }
  [[nodiscard]] static Threads alone() { return {1, nullptr, nullptr}; }

  // Calls `body(task)` for each task, and returns when all are done. The caller works too.
  template <class Body>
  void each(Index tasks, const Body& body) const {
    run(tasks, [](const void* context, Index task) { (*static_cast<const Body*>(context))(task); }, &body);
  }

  // Calls `body(begin, end)` for runs of items, each of which moves or computes about `work` elements.
  template <class Body>
  void in_runs(Index items, Index work, const Body& body) const {
    const Index least = kWorthATask / std::max<Index>(work, 1) + 1;
    const Index tasks = std::clamp<Index>(items / least, 1, count_ == 1 ? 1 : count_ * kTasksPerThread);
    each(tasks, [&](Index task) { body(share(items, tasks, task), share(items, tasks, task + 1)); });
  }

  // Where part number `part` starts, if `items` are shared evenly among `parts`.
  static Index share(Index items, Index parts, Index part) {
    return items / parts * part + std::min(part, items % parts);
  }

 private:
  static constexpr Index kWorthATask = 4096;
  static constexpr Index kTasksPerThread = 8;

  void run(Index tasks, void (*body)(const void*, Index), const void* context) const;

  Index count_;
  Schedule schedule_;
  void* pool_;
};

// Uninitialized memory, aligned to a cache line. A thread keeps it for its next kernel, so it is mostly in cache.
class ScratchBytes {
 public:
  explicit ScratchBytes(Index bytes);
  ~ScratchBytes();
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

 protected:
  void* data_;

 private:
  Index borrowed_ = -1;
};

template <class T = float>
class Scratch : ScratchBytes {
 public:
  explicit Scratch(Index count) : ScratchBytes(count * static_cast<Index>(sizeof(T))) {}
  Scratch(Index count, T fill) : Scratch(count) { std::fill_n(data(), count, fill); }
  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }
  T& operator[](Index index) const { return data()[index]; }
};

}  // namespace eaves
