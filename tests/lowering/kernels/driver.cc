// Runs the kernels without XLA. It reads calls from its input and writes each result, in the form that driver.py gives.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <thread>

#include "call.h"

namespace {

using eaves::Buffer;
using eaves::Index;

void get(void* to, Index bytes) {
  if (bytes > 0 && std::fread(to, bytes, 1, stdin) != 1) std::abort();
}

Index number() {
  Index value = 0;
  get(&value, sizeof value);
  return value;
}

template <class T>
std::vector<T> list() {
  std::vector<T> items(number());
  get(items.data(), static_cast<Index>(items.size() * sizeof(T)));
  return items;
}

void put(const void* from, Index bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes > 0) std::fwrite(from, bytes, 1, stdout);
}

// Exactly as large as it is said to be, so that the sanitizer sees any step past it.
struct Owned {
  eaves::DType dtype = static_cast<eaves::DType>(number());
  Index count = number();
  std::vector<char> bytes = list<char>();

  Buffer buffer() { return {dtype, count, bytes.data()}; }
};

struct Pool {
  std::vector<std::thread> threads;
  bool refuses = false;

  static void schedule(void* self, void (*function)()) {
    auto& pool = *static_cast<Pool*>(self);
    if (pool.refuses) throw std::bad_alloc();
    pool.threads.emplace_back(function);
  }

  // It would never return if a helper stayed busy with no kernel running.
  void join() {
    for (std::thread& thread : threads) thread.join();
    threads.clear();
  }
};

}  // namespace

int main() {
  Pool pool;
  for (Index left = number(); left > 0; left--) {
    const auto kernel = list<char>();
    const Index threads = number();
    const bool partial = number() != 0;
    const auto sizes = list<int64_t>();
    const auto numbers = list<float>();
    std::vector<Owned> owned(number());
    Owned result;
    std::vector<Buffer> inputs;
    inputs.reserve(owned.size());
    for (Owned& each : owned) inputs.push_back(each.buffer());
    pool.refuses = threads < 0;
    eaves::Call call({sizes.data(), sizes.size()}, {numbers.data(), numbers.size()}, {inputs.data(), inputs.size()},
                     result.buffer(), {std::abs(threads), Pool::schedule, &pool});
    std::string refusal;
    try {
      if (partial && !inputs.empty()) call.limit_to(inputs.back());
      eaves::run({kernel.data(), kernel.size()}, call);
    } catch (const std::invalid_argument& error) {
      refusal = error.what();
    }
    put(refusal.data(), static_cast<Index>(refusal.size()));
    put(result.bytes.data(), static_cast<Index>(result.bytes.size()));
    std::fflush(stdout);
    // Helpers also linger from one call into the next.
    if (left % 4 == 1) pool.join();
  }
}
