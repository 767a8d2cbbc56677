#include "backend/gpu/schedule.h"

#include <numeric>

namespace spillway {

constexpr size_t kTasksLookedAt = 64;
// Weights that take about as long to read as a row program runs.
constexpr int64_t kFewWeightBytes = 14 << 20;
constexpr int64_t kHeavyBytes = 96 << 10;  // one block takes longer over these than another level would

static Access access_of(const Tensor& t, bool writes, bool by_row) {
    constexpr auto kBytes = int64_t(sizeof(float));
    return {reinterpret_cast<uintptr_t>(t.data), t.rows, t.cols * kBytes, t.stride * kBytes, writes, by_row};
}

void note(Footprint& footprint, const Access& access) {
    assert(footprint.count < Footprint::kMost);
    if (access.rows > 0 && access.row_bytes > 0) footprint.accesses[footprint.count++] = access;
}

void note(Footprint& footprint, const Tensor& t, bool writes, bool by_row) {
    const Access a = access_of(t, writes, by_row);
    footprint.aligned &= is_aligned(a);
    note(footprint, a);
}

static bool overlap(const Access& a, const Access& b) {
    const auto end = [](const Access& x) {
        return x.begin + uintptr_t((x.rows - 1) * x.stride_bytes + x.row_bytes);
    };
    return a.begin < end(b) && b.begin < end(a);
}

// Whether a row of one can meet only the same row of the other.
static bool meet_by_row(const Access& a, const Access& b) {
    const uintptr_t reach = std::max(a.begin + uintptr_t(a.row_bytes), b.begin + uintptr_t(b.row_bytes)) -
                            std::min(a.begin, b.begin);
    return a.by_row && b.by_row && a.stride_bytes == b.stride_bytes && reach <= uintptr_t(a.stride_bytes);
}

enum class Conflict { none, by_row, across_rows };

static Conflict conflict(const Footprint& first, const Footprint& second) {
    Conflict worst = Conflict::none;
    for (const Access& a : std::span(first.accesses, first.count))
        for (const Access& b : std::span(second.accesses, second.count))
            if ((a.writes || b.writes) && overlap(a, b))
                worst = std::max(worst, meet_by_row(a, b) ? Conflict::by_row : Conflict::across_rows);
    return worst;
}

static std::span<Schedule::Task> recent_tasks(Schedule& s) {
    if (s.tasks.size() > kTasksLookedAt)
        s.lowest_level = std::max(s.lowest_level, s.tasks[s.tasks.size() - kTasksLookedAt - 1].level + 1);
    return std::span(s.tasks).last(std::min(s.tasks.size(), kTasksLookedAt));
}

static int first_free_level(Schedule& s, const Footprint& footprint) {
    int level = 0;
    for (const Schedule::Task& task : recent_tasks(s))
        if (task.level >= level && conflict(task.footprint, footprint) != Conflict::none)
            level = task.level + 1;
    return std::max(level, s.lowest_level);
}

void add_launch(Schedule& s, const Footprint& footprint, const Launch& launch) {
    const int level = first_free_level(s, footprint);
    s.tasks.push_back({footprint, level, -1, int(s.launches.size())});
    s.launches.push_back({level, footprint.weight_bytes, launch});
}

void follow_last_task(Schedule& s) { s.lowest_level = std::max(s.lowest_level, s.tasks.back().level + 1); }

void follow_all_tasks(Schedule& s) {
    for (const Schedule::Task& task : recent_tasks(s))
        s.lowest_level = std::max(s.lowest_level, task.level + 1);
}

static bool amend_footprint(Schedule& s, Schedule::Task& task, const Access& more) {
    Footprint added;
    note(added, more);
    if (first_free_level(s, added) > task.level) return false;
    note(task.footprint, more);
    return true;
}

bool amend_launch(Schedule& s, size_t task, const Access& more, const Launch& launch) {
    if (!amend_footprint(s, s.tasks[task], more)) return false;
    s.launches[s.tasks[task].place].launch = launch;
    return true;
}

bool amend_row_op(Schedule& s, size_t task, const Access& more, const RowOp& op) {
    if (!amend_footprint(s, s.tasks[task], more)) return false;
    memcpy(s.programs[s.tasks[task].program].code.code + s.tasks[task].first_word, op.bytes.data(),
           op.bytes.size());
    return true;
}

static bool has_room(const Schedule::Program& program, int64_t rows, int words) {
    return program.rows == rows && program.code.ops < kMostProgramOps &&
           program.code.words + words <= kMostProgramWords;
}

// The one program of the level that holds all that the op must follow, row by row; or -1.
static int feeding_program(Schedule& s, const Footprint& footprint, int level, int64_t rows, int words) {
    int program = -1;
    for (const Schedule::Task& task : recent_tasks(s)) {
        const Conflict found = task.level == level ? conflict(task.footprint, footprint) : Conflict::none;
        if (found == Conflict::none) continue;
        if (task.program < 0 || (program >= 0 && task.program != program) ||
            (found == Conflict::across_rows && rows > 1))
            return -1;
        program = task.program;
    }
    return level >= s.lowest_level && program >= 0 && has_room(s.programs[program], rows, words) ? program
                                                                                                 : -1;
}

static Schedule::Chain chain_of(const Footprint& footprint, int64_t rows) {
    const int64_t cols = footprint.split_cols;
    Schedule::Chain chain = {cols % kPartCols == 0 && cols / kPartCols <= UINT8_MAX ? cols : 0, 0};
    for (const Access& a : std::span(footprint.accesses, footprint.count))
        chain.bytes += a.rows * a.row_bytes / rows;
    return chain;
}

// Whether a part of one can meet only the same part of the other. State counts as one byte.
static bool meet_by_part(const Footprint& first, const Footprint& second, int64_t cols) {
    const auto row_bytes = uintptr_t(cols) * sizeof(float);
    const auto is_whole = [&](const Access& a) {
        return a.row_bytes == 1 || (a.by_row && a.row_bytes % row_bytes == 0);
    };
    for (const Access& a : std::span(first.accesses, first.count))
        for (const Access& b : std::span(second.accesses, second.count))
            if ((a.writes || b.writes) && overlap(a, b) &&
                !(is_whole(a) && is_whole(b) && a.begin % row_bytes == b.begin % row_bytes))
                return false;
    return true;
}

// The op's chain once it has joined those that it must follow. False if heavy work could then not be split.
static bool join(Schedule& s, const Footprint& footprint, int program, Schedule::Chain* chain) {
    const auto is_heavy = [](const Schedule::Chain& c) { return c.split_cols > 0 && c.bytes > kHeavyBytes; };
    Schedule::Chain joined = *chain;
    bool wants_parts = is_heavy(joined);
    uint32_t counted = 0;
    for (const Schedule::Task& task : recent_tasks(s)) {
        if (task.program != program || conflict(task.footprint, footprint) == Conflict::none) continue;
        const Schedule::Chain& other = s.programs[program].chains[task.place];
        wants_parts |= is_heavy(other);
        if (!(counted >> task.place & 1)) joined.bytes += other.bytes;
        counted |= 1U << task.place;
        if (joined.split_cols && (other.split_cols != joined.split_cols ||
                                  !meet_by_part(task.footprint, footprint, joined.split_cols)))
            joined.split_cols = 0;
    }
    if (wants_parts && joined.split_cols == 0) return false;
    *chain = joined;
    return true;
}

// The chains that the op must follow become one with its own.
static void merge_chains(Schedule& s, const Footprint& footprint, int program, int chain) {
    RowProgram& code = s.programs[program].code;
    for (const Schedule::Task& task : recent_tasks(s)) {
        if (task.program != program || conflict(task.footprint, footprint) == Conflict::none) continue;
        const int old_chain = task.place;
        for (ProgramEntry& entry : std::span(code.entries, code.ops))
            if (entry.chain == old_chain) entry.chain = chain;
        for (Schedule::Task& other : recent_tasks(s))
            if (other.program == program && other.place == old_chain) other.place = chain;
    }
}

static int program_at(Schedule& s, int level, int64_t rows, int words) {
    for (int i = int(s.programs.size()) - 1; i >= 0; i--)
        if (s.programs[i].level == level && has_room(s.programs[i], rows, words)) return i;
    s.programs.push_back({level, rows, true, {}, {}});
    return int(s.programs.size()) - 1;
}

void add_row_op(Schedule& s, const Footprint& footprint, int64_t rows, const RowOp& op) {
    const std::span bytes = op.bytes;
    const int words = int(ceil_div(std::ssize(bytes), sizeof(uint64_t))),
              level = first_free_level(s, footprint) + footprint.can_wait;
    Schedule::Chain joined = chain_of(footprint, rows);
    int index = footprint.can_wait ? -1 : feeding_program(s, footprint, level - 1, rows, words);
    if (index < 0 || !join(s, footprint, index, &joined)) index = program_at(s, level, rows, words);
    Schedule::Program& program = s.programs[index];
    RowProgram& code = program.code;
    const int chain = code.ops;
    merge_chains(s, footprint, index, chain);
    program.chains[chain] = joined;
    program.aligned &= footprint.aligned;
    for (const Vector& v : std::span(footprint.vectors, footprint.vector_count))
        if (code.vector_count < kMostProgramVectors)
            code.vectors[code.vector_count++] = {on_gpu(v), int(v.size())};
    code.entries[code.ops++] = {op.kind, chain, code.words, 0};
    memcpy(code.code + std::exchange(code.words, code.words + words), bytes.data(), bytes.size());
    s.tasks.push_back({footprint, program.level, index, chain, code.words - words});
}

bool is_touched(const Schedule& s, size_t first_task, const Tensor& t, bool or_read) {
    Footprint use;
    note(use, t, or_read);
    return std::any_of(s.tasks.begin() + int64_t(first_task), s.tasks.end(), [&](const Schedule::Task& task) {
        return conflict(task.footprint, use) != Conflict::none;
    });
}

// Numbers the chains from 0, and returns how many there are.
static int number_chains(Schedule::Program& program) {
    RowProgram& code = program.code;
    int numbers[kMostProgramOps] = {}, chains = 0;  // plus one
    for (ProgramEntry& entry : std::span(code.entries, code.ops)) {
        entry.parts = int(program.chains[entry.chain].split_cols / kPartCols);
        if (numbers[entry.chain] == 0) numbers[entry.chain] = ++chains;
        entry.chain = numbers[entry.chain] - 1;
    }
    return chains;
}

// The longest launch comes first in its level, for only the first can start early.
Status launch_all(Schedule& s, Driver& driver, std::span<BatchRow> batch, const Signal& signal) {
    if (signal.word) s.programs[s.tasks.back().program].code.signal = signal;
    for (Schedule::Program& program : s.programs) {
        // A program may have a row for each pair of token and expert, and then reads nothing of the batch.
        program.code.batch = program.rows <= std::ssize(batch) ? batch.data() : nullptr;
        const int chains = number_chains(program);
        s.launches.push_back(
            {program.level, kFewWeightBytes,
             row_program(program.code, program.rows, chains, program.aligned, s.has_small_blocks)});
    }
    for (const Schedule::Placed& placed : s.launches) expect_launch(driver, placed.launch);
    Status status;
    s.order.resize(s.launches.size());
    std::iota(s.order.begin(), s.order.end(), 0);
    std::ranges::sort(s.order, {},
                      [&](int i) { return std::tuple(s.launches[i].level, -s.launches[i].weight_bytes, i); });
    for (int last_level = -1; const int i : s.order) {
        const auto& [level, weight_bytes, launch] = s.launches[i];
        const LaunchOrder order = {level != std::exchange(last_level, level)};
        if (status.ok() && !s.only_compiles) status = start_launch(driver, launch, order);
    }
    s.tasks.clear();
    s.launches.clear();
    s.programs.clear();
    s.lowest_level = 0;
    s.has_small_blocks = false;
    return status;
}

}  // namespace spillway
