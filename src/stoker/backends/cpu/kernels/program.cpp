// Replays a flat list of ops. Compiled once for each instruction set, as `STOKER_KERNELS`.
#include "adapter_rows.h"
#include "attention.h"
#include "convolution.h"
#include "embed.h"
#include "entries.h"
#include "exchange.h"
#include "experts.h"
#include "gathered_attention.h"
#include "indexer.h"
#include "kernels.h"
#include "linear.h"
#include "pack.h"
#include "probes.h"
#include "read_ahead.h"
#include "rows.h"
#include "sampler.h"
#include "scan.h"
#include "streams.h"

namespace stoker {
namespace {

template <class Use>
void with_arguments(const Op& op, Use use) {
  switch (op.kind) {
    case Kind::pack: return use(*static_cast<const PackOp*>(op.arguments));
    case Kind::compress: return use(*static_cast<const CompressOp*>(op.arguments));
    case Kind::embed: return use(*static_cast<const EmbedOp*>(op.arguments));
    case Kind::input: return use(*static_cast<const InputOp*>(op.arguments));
    case Kind::adapter_slot: return use(*static_cast<const AdapterSlotOp*>(op.arguments));
    case Kind::adapter_route: return use(*static_cast<const AdapterRouteOp*>(op.arguments));
    case Kind::adapter_scale: return use(*static_cast<const AdapterScaleOp*>(op.arguments));
    case Kind::rope_table: return use(*static_cast<const RopeTableOp*>(op.arguments));
    case Kind::select: return use(*static_cast<const SelectOp*>(op.arguments));
    case Kind::pool: return use(*static_cast<const PoolOp*>(op.arguments));
    case Kind::map: return use(*static_cast<const MapOp*>(op.arguments));
    case Kind::group_norm: return use(*static_cast<const GroupNormOp*>(op.arguments));
    case Kind::multiply: return use(*static_cast<const MultiplyOp*>(op.arguments));
    case Kind::concat: return use(*static_cast<const ConcatOp*>(op.arguments));
    case Kind::split_heads: return use(*static_cast<const SplitHeadsOp*>(op.arguments));
    case Kind::join_heads: return use(*static_cast<const JoinHeadsOp*>(op.arguments));
    case Kind::read_streams: return use(*static_cast<const ReadStreamsOp*>(op.arguments));
    case Kind::write_streams: return use(*static_cast<const WriteStreamsOp*>(op.arguments));
    case Kind::route: return use(*static_cast<const RouteOp*>(op.arguments));
    case Kind::read_ahead: return use(*static_cast<const ReadAheadOp*>(op.arguments));
    case Kind::chosen: return use(*static_cast<const ChosenOp*>(op.arguments));
    case Kind::combine: return use(*static_cast<const CombineOp*>(op.arguments));
    case Kind::linear: return use(*static_cast<const LinearOp*>(op.arguments));
    case Kind::attention: return use(*static_cast<const AttentionOp*>(op.arguments));
    case Kind::gathered_attention: return use(*static_cast<const GatheredAttentionOp*>(op.arguments));
    case Kind::rotate: return use(*static_cast<const RotateOp*>(op.arguments));
    case Kind::pool_groups: return use(*static_cast<const PoolGroupsOp*>(op.arguments));
    case Kind::entries: return use(*static_cast<const EntriesOp*>(op.arguments));
    case Kind::indexer: return use(*static_cast<const IndexerOp*>(op.arguments));
    case Kind::convolution: return use(*static_cast<const ConvolutionOp*>(op.arguments));
    case Kind::delta_rule: return use(*static_cast<const DeltaRuleOp*>(op.arguments));
    case Kind::selective_scan: return use(*static_cast<const SelectiveScanOp*>(op.arguments));
    case Kind::exchange: return use(*static_cast<const ExchangeOp*>(op.arguments));
    case Kind::sample: return use(*static_cast<const SampleOp*>(op.arguments));
    case Kind::read_probe: return use(*static_cast<const ReadProbeOp*>(op.arguments));
    case Kind::multiply_probe: return use(*static_cast<const MultiplyProbeOp*>(op.arguments));
  }
}

Scratch measure_scratch(const Program& program, const Step& largest) {
  Scratch most{};
  for (int64_t i = 0; i < program.num_ops; i++)
    with_arguments(program.ops[i], [&](const auto& op) {
      if constexpr (requires { scratch_bytes(op, largest); }) {
        const Scratch needed = scratch_bytes(op, largest);
        most = {greater(most.shared, needed.shared), greater(most.each, needed.each)};
      }
    });
  return most;
}

void replay(ThreadPool& pool, const Program& program, const Step& step) {
  const struct Context {
    const Program& program;
    const Step& step;
  } shared{program, step};
  pool.run([](ThreadPool& pool, int thread, const void* context) {
    const auto& [program, step] = *static_cast<const Context*>(context);
    char* own = program.scratch + program.scratch_bytes.shared + thread * program.scratch_bytes.each;
    const Worker worker{pool, thread, step, program.scratch, own};
    for (int64_t i = 0; i < program.num_ops; i++)
      with_arguments(program.ops[i], [&](const auto& op) { run(op, worker); });
  }, &shared);
}

}  // namespace

const Kernels STOKER_KERNELS{measure_scratch, replay};

}  // namespace stoker
