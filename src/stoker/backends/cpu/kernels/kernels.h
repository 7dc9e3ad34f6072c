// What one build of `program.cpp` offers. There is one build for each instruction set.
#pragma once

#include "abi.h"
#include "thread_pool.h"

namespace stoker {

struct Kernels {
  // Enough for any step that has no more spans and tokens than `largest`. It is asked before any
  // memory is taken, so it must not read what an op's addresses point to.
  Scratch (*scratch_bytes)(const Program& program, const Step& largest);
  void (*run)(ThreadPool& pool, const Program& program, const Step& step);
};

// Whether a non-temporal prefetch streams as fast as an ordinary one. It does on AMD's processors.
extern const bool streams_past_caches;

extern const Kernels avx512_bf16, avx512_vnni, avx512, avx_vnni, avx2, neon_bf16, neon_dotprod, neon, portable;

}  // namespace stoker
