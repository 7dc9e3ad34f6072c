// The emulated kernels take the place of the portable ones. The other two are never chosen.
#include "kernels.h"

const stoker::Kernels stoker::avx2{}, stoker::avx512_bf16{};
