// The library's C interface. The build adds `stoker_checksum`, that of these sources.
#include <string.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

using namespace stoker;

namespace {

#if defined(__x86_64__)
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Which registers the operating system saves for us.
unsigned saved_state() {
  unsigned low = 0, high;
  if (has(Leaf(1, 0).ecx, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool has_avx2() {
  return has(saved_state(), 0x06) && has(Leaf(1, 0).ecx, bit_FMA | bit_F16C) &&
         has(Leaf(7, 0).ebx, bit_AVX2);
}

bool has_avx_vnni() { return has_avx2() && has(Leaf(7, 1).eax, 1 << 4); }

bool has_avx512() {
  return has_avx2() && has(saved_state(), 0xe6) &&
         has(Leaf(7, 0).ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}

bool has_avx512_vnni() { return has_avx512() && has(Leaf(7, 0).ecx, bit_AVX512VNNI); }
bool has_avx512_bf16() { return has_avx512_vnni() && has(Leaf(7, 1).eax, bit_AVX512BF16); }
bool is_amd() { return Leaf(0, 0).ebx == signature_AMD_ebx; }
#else
bool is_amd() { return false; }
#endif

#if defined(__aarch64__) && defined(__APPLE__)
bool has(const char* feature) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(feature, &present, &size, nullptr, 0) == 0 && present;
}

bool has_dotprod() { return has("hw.optional.arm.FEAT_DotProd"); }
bool has_i8mm_and_bf16() { return has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16"); }
#elif defined(__aarch64__) && defined(__linux__)
// Old headers lack the names of these bits: HWCAP_ASIMDDP, HWCAP2_I8MM and HWCAP2_BF16.
bool has_dotprod() { return getauxval(AT_HWCAP) & 1 << 20; }
bool has_i8mm_and_bf16() { return getauxval(AT_HWCAP2) & 1 << 13 && getauxval(AT_HWCAP2) & 1 << 14; }
#elif defined(__aarch64__)
bool has_dotprod() { return false; }
bool has_i8mm_and_bf16() { return false; }
#endif

}  // namespace

const bool stoker::streams_past_caches = is_amd();

#pragma GCC visibility push(default)
extern "C" {

// Null if this processor lacks the instruction set.
const Kernels* stoker_kernels(const char* name) {
#if defined(__x86_64__)
  if (strcmp(name, "avx512_bf16") == 0 && has_avx512_bf16()) return &avx512_bf16;
  if (strcmp(name, "avx512_vnni") == 0 && has_avx512_vnni()) return &avx512_vnni;
  if (strcmp(name, "avx512") == 0 && has_avx512()) return &avx512;
  if (strcmp(name, "avx_vnni") == 0 && has_avx_vnni()) return &avx_vnni;
  if (strcmp(name, "avx2") == 0 && has_avx2()) return &avx2;
#elif defined(__aarch64__)
  if (strcmp(name, "neon_bf16") == 0 && has_dotprod() && has_i8mm_and_bf16()) return &neon_bf16;
  if (strcmp(name, "neon_dotprod") == 0 && has_dotprod()) return &neon_dotprod;
  if (strcmp(name, "neon") == 0) return &neon;
#endif
  return strcmp(name, "portable") == 0 ? &portable : nullptr;
}

ThreadPool* stoker_start_thread_pool(int size) { return ThreadPool::start(size); }

void stoker_stop_thread_pool(ThreadPool* pool) { pool->stop(); }

void stoker_scratch_bytes(const Kernels* kernels, const Program* program, const Step* largest,
                          Scratch* result) {
  *result = kernels->scratch_bytes(*program, *largest);
}

void stoker_run(const Kernels* kernels, ThreadPool* pool, const Program* program, const Step* step) {
  kernels->run(*pool, *program, *step);
}
}
#pragma GCC visibility pop
