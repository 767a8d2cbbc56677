// Row programs, and kernels that only move memory.
#include "backend/gpu/launch/launches.h"

#include "backend/gpu/kernels/move.comp"
#include "backend/gpu/kernels/read_memory.comp"
#include "backend/gpu/kernels/row_program.comp"

namespace spillway {

// A kernel with only the ops that every layer has keeps more of its variables in registers.
template <class... Ops>
constexpr int kKindsOf = ((1 << kind_of(Ops{})) | ...);
constexpr int kUsualKinds =
    kKindsOf<ScaleRow, RmsNormRow, CopyHeadTailsRow, ReadStreamsRow, BalanceRow, WriteStreamsRow, RopeRow,
             AppendRow, RememberRow, RouteRow, StageRow, SumRow>;

Launch row_program(const RowProgram& program, int64_t rows, int chains, bool aligned, bool has_small_blocks) {
    int parts = 1, kinds = 0, threads = kPartCols / 4;
    for (const ProgramEntry& entry : std::span(program.entries, program.ops)) {
        parts = std::max(parts, entry.parts);
        kinds |= 1 << entry.kind;
        if (entry.parts == 0) threads = has_small_blocks ? kSmallRowThreads : kRowThreads;
    }
    const KernelHandle kernel = !aligned ? handle_of<kernels::row_program<false, -1, kMaxExperts>>()
                                : kinds & ~kUsualKinds
                                    ? handle_of<kernels::row_program<true, -1, kMaxExperts>>()
                                    : handle_of<kernels::row_program<true, kUsualKinds, kMaxExperts>>();
    return launch_of(narrowed(kernel, 1, kinds), {{rows, chains, parts}, threads}, program);
}

Launch move_words(const Moves& a) {
    int64_t most = 1;
    for (const Move& m : std::span(a.moves, a.count)) most = std::max(most, int64_t(m.words));
    return launch_of(handle_of<kernels::move<>>(),
                     {{ceil_div(most, kMoveThreads * kMoveBatch), std::max(a.count, 1)}, kMoveThreads}, a);
}

Launch read_all(const uint8_t* memory, int64_t bytes, uint8_t* zero_word) {
    return launch_of(handle_of<kernels::read_memory<>>(),
                     {{bytes / (kMoveBatch * kMoveThreads * 16)}, kMoveThreads},
                     Reading{{}, const_cast<Address>(memory), Words(zero_word)});
}

}  // namespace spillway
