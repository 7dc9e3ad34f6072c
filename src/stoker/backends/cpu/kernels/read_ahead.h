// Asks the system for the experts that a layer has just chosen, where they are mapped from a disk.
//
// The reads then go on side by side, and while the first experts are multiplied. Left to page
// faults, each thread would wait for one small read after another.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "panel.h"
#include "worker.h"

namespace stoker {
namespace {

// Linux ignores what one call asks for beyond the disk's read-ahead size, which is this by default.
constexpr int64_t kReadBytes = 128 << 10;
// A prompt may choose every expert. More than this could push the first ones out again, unread.
constexpr int64_t kMostReadAheadBytes = 256 << 20;

inline void read_ahead(const char* begin, const char* end) {
#ifdef __APPLE__
  char is_resident[1024];
#else
  unsigned char is_resident[1024];
#endif
  const int64_t page = getpagesize(), run = page * sizeof is_resident;
  for (char* at = const_cast<char*>(begin) - uintptr_t(begin) % page; at < end; at += run) {
    const int64_t bytes = lesser<int64_t>(run, end - at);
    if (mincore(at, bytes, is_resident)) return;  // the products then fault them in
    for (int64_t offset = 0; offset < bytes;) {
      const bool is_missing = !(is_resident[offset / page] & 1);
      if (is_missing) madvise(at + offset, lesser(kReadBytes, bytes - offset), MADV_WILLNEED);
      offset += is_missing ? greater(kReadBytes, page) : page;
    }
  }
}

// It writes nothing, so it ends at no barrier.
inline void run(const ReadAheadOp& op, const Worker& worker) {
  const int32_t* starts = op.routing.starts + op.routing.first_held;
  const int64_t panels = op.matrix.num_panels, bytes = panels * op.matrix.panel_bytes;
  int64_t chosen = 0;
  for (int64_t expert = 0; expert < op.routing.num_held && chosen * bytes < kMostReadAheadBytes; expert++) {
    if (starts[expert] == starts[expert + 1] || chosen++ % worker.pool.size() != worker.thread) continue;
    const char* begin = Panel(op.matrix, expert * panels).start;
    // Compression has moved the last panel further forward than the first.
    const int64_t* saved = op.matrix.saved ? op.matrix.saved + expert * panels : nullptr;
    read_ahead(begin, begin + bytes - (saved ? saved[panels - 1] - saved[0] : 0));
  }
}

}  // namespace
}  // namespace stoker
