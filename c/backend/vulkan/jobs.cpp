// A job's pairs are numbered task after task, and run in waves of one submission each. A wave ends when the
// hidden values or the transit memory are full.
#include "backend/vulkan/jobs.h"

namespace spillway {

constexpr int64_t kWaveBytes = 64 << 20, kTransitBytes = 64 << 20;
constexpr int64_t kMaxFewPairs = 2 * kFewTokens;  // of a task; more are worth a panel
constexpr auto kFloatBytes = int64_t(sizeof(float));

void lay_out(Workspace& w, const JobLimits& limits) {
    w.table_bytes = 1024 * (limits.tasks + 1) + 128 * limits.pairs;  // even if every wave is tiny
    Arena host = {w.space.host.mapped};
    w.host_tables = take_bytes(host, w.table_bytes);
    w.host_x = take<float>(host, limits.row_values + 8 * limits.pairs);
    w.host_sum = take<float>(host, limits.row_values);
    w.host_bytes = host.peak_bytes;

    const int64_t padding = kInputPadCols * limits.pairs;
    w.wave_bytes = std::min(kWaveBytes, (limits.hidden_values + padding) * kFloatBytes);
    w.transit_bytes =
        limits.slot_bytes *
        std::clamp<int64_t>(kTransitBytes / std::max<int64_t>(limits.slot_bytes, 1), 1, limits.tasks);
    w.device_bytes = kPageTableBytes;
    const auto place = [&](int64_t bytes) {
        return placed_at(std::exchange(w.device_bytes, w.device_bytes + round_up(bytes, kSlotAlignBytes)));
    };
    w.tables = place(w.table_bytes);
    w.x = place((limits.row_values + padding) * kFloatBytes);
    w.outputs = place(limits.pair_values * kFloatBytes);
    for (uint8_t** part : {&w.gate, &w.up, &w.hidden}) *part = place(w.wave_bytes);
    w.transit[0] = place(w.transit_bytes);
    w.transit[1] = limits.tasks > 1 ? place(w.transit_bytes) : nullptr;
}

Status workspace_open(Vulkan& v, const JobLimits& limits, int64_t slot_bytes, Workspace* w) {
    lay_out(*w, limits);
    if (w->table_bytes > kPageBytes - kPageTableBytes) return fail("the step is too large; lower --step");
    TRY(space_open(v.context, w->device_bytes + slot_bytes, w->host_bytes, &w->space));
    lay_out(*w, limits);
    w->pieces.reserve(limits.tasks);
    return upload_page_table(v, w->space);
}

Status upload_page_table(Vulkan& v, const Space& space) {
    std::vector<uint64_t> table = space.pages;
    table.resize(kFirstSharedPage);
    for (const Buffer& page : v.shared.pages) table.push_back(page.address);
    TRY(upload(v.uploader, space, 0, table.data(), std::ssize(table) * int64_t(sizeof(uint64_t))));
    return flush_uploads(v.uploader);
}

struct Recorder {
    Vulkan& v;
    Workspace& w;
    bool exact;
    Arena tables;
    int64_t copied_table_bytes = 0;
    VkCommandBuffer commands = nullptr;
};

// Where a part of the host's tables is on the device, once they have been copied.
static uint64_t table_address(const Recorder& r, const void* part) {
    return address_of(r.w.space, offset_of(r.w.tables)) +
           (static_cast<const uint8_t*>(part) - r.w.host_tables);
}

// Copies what the tables have gained.
static Status copy_tables(Recorder& r) {
    constexpr int64_t kWordBytes = 16, kMaxWords = kMaxGroups * kThreads;
    while (r.copied_table_bytes < r.tables.used_bytes) {
        const uint8_t* from = r.w.host_tables + r.copied_table_bytes;
        const int64_t words =
            std::min(kMaxWords, ceil_div(r.tables.used_bytes - r.copied_table_bytes, kWordBytes));
        const CopyArguments a = {r.w.space.host.address + (from - r.w.space.host.mapped),
                                 table_address(r, from), uint(words)};
        TRY(dispatch(r.v.kernels, r.commands, {Kernel::copy}, bytes_of(&a, 1), ceil_div(words, kThreads)));
        r.copied_table_bytes += words * kWordBytes;
    }
    return {};
}

static int64_t padded_cols(int64_t cols) { return round_up(cols, kInputPadCols); }

static Rows float_rows(const uint8_t* placed, int64_t stride) {
    return {offset_of(placed), uint64_t(stride * kFloatBytes)};
}

static Rows input_rows(const Recorder& r, const uint8_t* placed, const Weight& w) {
    const int64_t cols = padded_cols(w.cols);
    if (input_form(r.v.context, w, r.exact) == kAsFloats) return float_rows(placed, cols);
    return {offset_of(placed), uint64_t(cols + cols / kGroupCols * kFloatBytes)};
}

// `a` has its sources and rows; this adds what makes them inputs of `w`.
static Status prepare(const Recorder& r, const uint8_t* placed, const Weight& w, PrepareArguments a) {
    a.pages = r.w.space.pages[0];
    a.prepared = input_rows(r, placed, w);
    a.cols = uint(w.cols);
    a.padded_cols = uint(padded_cols(w.cols));
    a.form = input_form(r.v.context, w, r.exact);
    return dispatch(r.v.kernels, r.commands, {Kernel::prepare}, bytes_of(&a, 1),
                    ceil_div(a.padded_cols, kPreparedCols), std::min<int64_t>(a.rows, kMaxGroups));
}

static Status prepare_x(const Recorder& r, const Tensor& x, const Weight& w) {
    const int64_t stride = round_up(x.cols, 8);
    parallel_rows(*r.v.pool, x.rows, x.cols,
                  [&](int64_t row) { std::copy_n(row_of(x, row), x.cols, r.w.host_x + row * stride); });
    const Rows staged = {offset_of_host(r.w.space, r.w.host_x), uint64_t(stride * kFloatBytes)};
    return prepare(r, r.w.x, w, {.x = staged, .rows = uint(x.rows)});
}

struct Tiling {  // of one matrix of the wave's experts, for one kernel
    Kernel kernel;
    std::span<const Tile> tiles;
};

// Rows are counted from the wave's first pair.
static Tiling add_tiles(Recorder& r, Weight Expert::*matrix, bool many) {
    const int64_t tokens = many ? kManyTokens : kFewTokens;
    int64_t tiles = 0, pairs = 0;
    for (const Piece& piece : r.w.pieces)
        if (piece.many == many) {
            tiles += ceil_div(piece.count, tokens);
            pairs += piece.count;
        }
    Tile *first = take<Tile>(r.tables, tiles), *next = first;
    for (const Piece& piece : r.w.pieces) {
        const Weight& w = piece.placed.*matrix;
        for (int64_t done = 0; piece.many == many && done < piece.count; done += tokens)
            *next++ = {offset_of(w.codes), offset_of(w.scales),
                       uint(piece.first - r.w.pieces[0].first + done),
                       uint(std::min(tokens, piece.count - done))};
    }
    return {many ? Kernel::many : tiles == pairs ? Kernel::one : Kernel::few, {first, next}};
}

struct TiledMatmul {
    const Weight& shape;
    Tiling tilings[2];
};

static TiledMatmul add_matmul(Recorder& r, Weight Expert::*matrix) {
    return {r.w.pieces[0].placed.*matrix, {add_tiles(r, matrix, true), add_tiles(r, matrix, false)}};
}

static Status multiply(const Recorder& r, Rows y, const uint8_t* x, const uint* token_of,
                       const TiledMatmul& matmul) {
    const Weight& w = matmul.shape;
    for (const auto& [kernel, tiles] : matmul.tilings) {
        if (tiles.empty()) continue;
        const MultiplyArguments a = {.pages = r.w.space.pages[0],
                                     .tiles = table_address(r, tiles.data()),
                                     .token_of = token_of ? table_address(r, token_of) : 0,
                                     .x = input_rows(r, x, w),
                                     .y = y,
                                     .rows = uint(w.rows),
                                     .cols = uint(w.cols),
                                     .phase = uint(w.phase),
                                     .row_code_bytes = uint(code_bytes(w.format, w.cols)),
                                     .row_scale_bytes = uint(scale_bytes(w.format, w.cols)),
                                     .padded_cols = uint(padded_cols(w.cols))};
        TRY(dispatch(r.v.kernels, r.commands, matmul_variant(r.v.context, kernel, w, tiles, r.exact),
                     bytes_of(&a, 1), ceil_div(w.rows, kernel == Kernel::many ? kManyRows : kFewRows),
                     std::ssize(tiles)));
    }
    return {};
}

static Status begin(Recorder& r) {
    TRY(lane_begin(r.v.compute, &r.commands));
    barrier(r.commands);
    return {};
}

static Status submit(Recorder& r) {
    TRY(flush_uploads(r.v.uploader));
    return lane_submit(r.v.compute, r.v.uploader.lane, r.v.uploader.lane.submitted);
}

Status submit_matmul(Vulkan& v, Workspace& w, const Tensor& x, const Weight& weight, bool exact) {
    Recorder r = {v, w, exact, {w.host_tables, w.table_bytes}};
    const Weight placed = in_slot(weight, w.transit[0]);
    TRY(upload(v.uploader, w.space, offset_of(placed.codes), weight.codes, code_bytes(weight)));
    TRY(upload(v.uploader, w.space, offset_of(placed.scales), weight.scales, scale_bytes(weight)));
    w.pieces = {{{.down = placed}, 0, x.rows, !exact && x.rows > kShortSpanRows}};
    const TiledMatmul matmul = add_matmul(r, &Expert::down);
    TRY(begin(r));
    TRY(prepare_x(r, x, weight));
    TRY(copy_tables(r));
    barrier(r.commands);
    TRY(multiply(r, {offset_of_host(w.space, w.host_sum), uint64_t(weight.rows * kFloatBytes)}, w.x, nullptr,
                 matmul));
    barrier_for_host(r.commands);
    return submit(r);
}

struct Waves {
    Recorder r;
    const ExpertJob& job;
    uint* token_of;  // for each numbered pair, its row of x
    Term* terms;     // [rows, top_k], in the order of the tasks
    int64_t numbered_pairs = 0;

    int transit = 0;  // the one that is being filled
    int64_t transit_used_bytes = 0;
    uint64_t transit_readers[2] = {};  // the last submission to read each
};

static Rows output_rows(const Waves& waves, int64_t first) {
    const int64_t stride = padded_stride(waves.job.x.cols);
    return float_rows(waves.r.w.outputs + first * stride * kFloatBytes, stride);
}

static void number_pairs(Waves& waves) {
    const ExpertJob& job = waves.job;
    const int64_t pairs = job.x.rows * job.top_k;
    waves.token_of = take<uint>(waves.r.tables, pairs);
    waves.terms = take<Term>(waves.r.tables, pairs);
    std::fill_n(waves.terms, pairs, Term{});
    for (int64_t number = 0; const ExpertTask& task : job.tasks) {
        for (const int32_t pair : std::span(job.pairs + task.first, task.count)) {
            Term* term = waves.terms + pair / job.top_k * job.top_k;
            while (term->address) term++;
            *term = {address_of(waves.r.w.space, output_rows(waves, number).offset), job.weights[pair]};
            waves.token_of[number++] = uint(pair / job.top_k);
        }
    }
}

static void write_timestamp(const Recorder& r, uint32_t index) {
    if (r.v.timestamps)
        vkCmdWriteTimestamp(r.commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, r.v.timestamps.get(), index);
}

static Status record_sum(const Waves& waves) {
    const Recorder& r = waves.r;
    const Tensor& x = waves.job.x;
    const SumArguments a = {table_address(r, waves.terms),
                            address_of(r.w.space, offset_of_host(r.w.space, r.w.host_sum)),
                            uint(x.rows),
                            uint(x.cols),
                            uint(waves.job.top_k),
                            waves.job.continues};
    barrier(r.commands);
    TRY(dispatch(r.v.kernels, r.commands, {Kernel::sum}, bytes_of(&a, 1), ceil_div(x.cols, kThreads),
                 std::min(x.rows, kMaxGroups)));
    barrier_for_host(r.commands);
    write_timestamp(r, 1);
    return {};
}

static Status submit_wave(Waves& waves, bool last) {
    Recorder& r = waves.r;
    Workspace& w = r.w;
    if (w.pieces.empty()) return {};
    const int64_t first = w.pieces[0].first;
    const TiledMatmul gate = add_matmul(r, &Expert::gate), up = add_matmul(r, &Expert::up),
                      down = add_matmul(r, &Expert::down);
    const int64_t stride = padded_cols(gate.shape.rows);
    const Activation& activation = waves.job.activation;

    TRY(begin(r));
    if (first == 0) {
        write_timestamp(r, 0);
        TRY(prepare_x(r, waves.job.x, gate.shape));
    }
    TRY(copy_tables(r));
    barrier(r.commands);
    TRY(multiply(r, float_rows(w.gate, stride), w.x, waves.token_of + first, gate));
    TRY(multiply(r, float_rows(w.up, stride), w.x, waves.token_of + first, up));
    barrier(r.commands);
    TRY(prepare(r, w.hidden, down.shape,
                {.x = float_rows(w.gate, stride),
                 .up = float_rows(w.up, stride),
                 .rows = uint(waves.numbered_pairs - first),
                 .gate_cap = activation.gate_cap,
                 .up_cap = activation.up_cap,
                 .limit = activation.limit}));
    barrier(r.commands);
    TRY(multiply(r, output_rows(waves, first), w.hidden, nullptr, down));
    if (last) TRY(record_sum(waves));
    TRY(submit(r));
    waves.transit_readers[waves.transit] = r.v.compute.submitted;
    w.pieces.clear();
    return {};
}

struct Plane {  // the codes or the scales of a matrix
    const uint8_t** start;
    int64_t bytes;
};

static std::array<Plane, 6> planes_of(Expert& e) {
    return {{{&e.gate.codes, code_bytes(e.gate)},
             {&e.gate.scales, scale_bytes(e.gate)},
             {&e.up.codes, code_bytes(e.up)},
             {&e.up.scales, scale_bytes(e.up)},
             {&e.down.codes, code_bytes(e.down)},
             {&e.down.scales, scale_bytes(e.down)}}};
}

// Null unless shaders can read the plane where it lies.
static const uint8_t* in_place(const Vulkan& v, const Plane& plane) {
    const int64_t position = shared_position(v.shared, *plane.start, plane.bytes);
    return v.reads_ram && position >= 0 && position % 4 == 0
               ? placed_at(kFirstSharedPage * kPageBytes + position)
               : nullptr;
}

static Status take_transit(Waves& waves, int64_t bytes, const uint8_t** placed) {
    const Workspace& w = waves.r.w;
    if (bytes > w.transit_bytes)
        return fail("an expert of %s cannot pass through", human_bytes(bytes).c_str());
    if (waves.transit_used_bytes + bytes > w.transit_bytes) {
        TRY(submit_wave(waves, false));
        waves.transit ^= 1;
        waves.transit_used_bytes = 0;
        uint64_t& last_reader = waves.r.v.uploader.last_reader;
        last_reader = std::max(last_reader, waves.transit_readers[waves.transit]);
    }
    *placed =
        w.transit[waves.transit] + std::exchange(waves.transit_used_bytes, waves.transit_used_bytes + bytes);
    return {};
}

// Finds the place of each plane, and starts it on its way there if it is not there yet.
static Status place(Waves& waves, const ExpertTask& task, Expert* placed) {
    Vulkan& v = waves.r.v;
    *placed = *task.expert;
    int64_t copied_bytes = 0;
    for (const Plane& plane : planes_of(*placed))
        if (!in_place(v, plane)) copied_bytes += round_up(plane.bytes, kSlotAlignBytes);
    const uint8_t* next = task.slot;
    if (!task.slot) TRY(take_transit(waves, copied_bytes, &next));
    for (const Plane& plane : planes_of(*placed)) {
        if (const uint8_t* shared = in_place(v, plane)) {
            *plane.start = shared;
            continue;
        }
        if (!task.slot || task.upload)
            TRY(upload(v.uploader, v.work.space, offset_of(next), *plane.start, plane.bytes));
        *plane.start = std::exchange(next, next + round_up(plane.bytes, kSlotAlignBytes));
    }
    return {};
}

Status submit_job(Vulkan& v, const ExpertJob& job) {
    Workspace& w = v.work;
    Waves waves = {{v, w, job.exact, {w.host_tables, w.table_bytes}}, job};
    number_pairs(waves);
    w.pieces.clear();
    if (v.timestamps) vkResetQueryPool(v.context.device, v.timestamps.get(), 0, 2);
    const int64_t wave_pairs =
        std::min(kMaxGroups, w.wave_bytes / (padded_cols(job.tasks[0].expert->gate.rows) * kFloatBytes));
    const bool may_reorder_sums = !job.exact && !job.short_spans && job.x.rows > kShortSpanRows;
    for (const ExpertTask& task : job.tasks) {
        Expert placed;
        TRY(place(waves, task, &placed));
        for (int64_t done = 0; done < task.count; done += wave_pairs) {
            const int64_t count = std::min(wave_pairs, task.count - done);
            if (!w.pieces.empty() && waves.numbered_pairs + count - w.pieces[0].first > wave_pairs)
                TRY(submit_wave(waves, false));
            w.pieces.push_back(
                {placed, waves.numbered_pairs, count, may_reorder_sums && task.count > kMaxFewPairs});
            waves.numbered_pairs += count;
        }
    }
    return submit_wave(waves, true);
}

}  // namespace spillway
