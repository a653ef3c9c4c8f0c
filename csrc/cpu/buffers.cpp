// Keeps the memory of large CPU tensors for the next tensor of that size, on huge pages.
//
// A training step asks for the same sizes every time. glibc either unmaps them, and the page faults of the
// next step take a quarter of its time, or keeps them in a heap that fragments to twice their size. Here,
// buffers in use and kept together stay within a tenth, or kLeastSpare, above the most that was ever in use.
//
// Loaded before torch, this library stands in front of two functions of libc10, without linking against it.
// Every buffer comes from posix_memalign, as torch's own do, so it is safe whichever side frees it; a torch
// without these functions never calls it, which gtscale/kernels/buffers.py reports.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <dlfcn.h>
#include <malloc.h>
#include <mutex>
#include <sys/mman.h>
#include <unordered_map>
#include <vector>

namespace {

constexpr size_t kSmallest = 256 << 10, kHugePage = 2 << 20, kPage = 4096;
constexpr size_t kLeastSpare = 32 << 20; // A tenth of a small job cannot hold one buffer of each size.

class Buffers {
  struct Buffer {
    void *data;
    size_t bytes;
  };
  std::mutex mutex;
  std::unordered_map<void *, size_t> used;
  std::vector<Buffer> kept; // the most recently used last
  size_t used_bytes = 0, kept_bytes = 0, most_used = 0;

  void shrink_to(size_t bytes) {
    auto end = kept.begin();
    for (; kept_bytes > bytes; ++end) {
      madvise(end->data, end->bytes / kPage * kPage, MADV_DONTNEED); // free alone may leave it resident
      std::free(end->data);
      kept_bytes -= end->bytes;
    }
    kept.erase(kept.begin(), end);
  }

  Buffer fresh(size_t bytes) {
#ifdef __GLIBC__
    // Outside glibc's heap, where a huge page would also make the gaps between buffers resident.
    [[maybe_unused]] static int once = mallopt(M_MMAP_THRESHOLD, kHugePage);
#endif
    size_t limit = std::max(most_used, used_bytes + bytes);
    shrink_to(limit + std::max(limit / 10, kLeastSpare) - used_bytes - bytes);
    void *data = nullptr;
    if (posix_memalign(&data, bytes < kHugePage ? kPage : kHugePage, bytes) != 0)
      shrink_to(0), data = nullptr;
    else if (bytes >= kHugePage)
      madvise(data, bytes, MADV_HUGEPAGE);
    return {data, bytes};
  }

public:
  // Null when there is no memory.
  void *take(size_t bytes) {
    std::lock_guard lock(mutex);
    auto fits = [&](Buffer buffer) { return bytes <= buffer.bytes && buffer.bytes <= bytes + bytes / 32; };
    Buffer buffer;
    if (auto found = std::find_if(kept.rbegin(), kept.rend(), fits); found != kept.rend()) {
      buffer = *found, kept_bytes -= buffer.bytes;
      kept.erase(std::next(found).base());
    } else if (buffer = fresh(bytes); !buffer.data) {
      return nullptr;
    }
    used[buffer.data] = buffer.bytes, used_bytes += buffer.bytes;
    most_used = std::max(most_used, used_bytes);
    return buffer.data;
  }

  // False when `data` is not one of ours.
  bool keep(void *data) {
    if (reinterpret_cast<uintptr_t>(data) % kPage)
      return false;
    std::lock_guard lock(mutex);
    auto found = used.find(data);
    if (found == used.end())
      return false;
    kept.push_back({data, found->second});
    used_bytes -= found->second, kept_bytes += found->second;
    used.erase(found);
    return true;
  }

  size_t release() {
    std::lock_guard lock(mutex);
    size_t bytes = kept_bytes;
    shrink_to(0), most_used = used_bytes;
    return bytes;
  }
};

Buffers &buffers = *new Buffers; // never destroyed: tensors are freed until the process ends

template <class Function> Function *of_torch(const char *symbol) {
  return reinterpret_cast<Function *>(dlsym(dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD), symbol));
}

} // namespace

namespace c10 {

void *alloc_cpu(size_t bytes) {
  static auto *original = of_torch<void *(size_t)>("_ZN3c109alloc_cpuEm");
  void *data = bytes < kSmallest ? nullptr : buffers.take(bytes);
  return data ? data : original(bytes); // which also raises torch's out-of-memory error
}

void free_cpu(void *data) {
  static auto *original = of_torch<void(void *)>("_ZN3c108free_cpuEPv");
  if (!buffers.keep(data))
    original(data);
}

} // namespace c10

// Frees what is kept, forgets the most that was in use, and returns the bytes freed.
extern "C" size_t gtscale_release_buffers() { return buffers.release(); }
