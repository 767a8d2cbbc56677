#include "fake_gpu.h"

#include "device/operands.h"

namespace spillway {

static FakeGpu& fake_of(void* self) { return *static_cast<FakeGpu*>(self); }

// ---- Faults

bool can_befall(Fault fault, Call call) {
    return fault == Fault::declined        ? call == Call::submits
           : fault == Fault::out_of_memory ? call == Call::allocates
           : fault == Fault::damaged       ? call == Call::fetches
                                           : true;
}

// Whether the call does its work.
static Status enter(FakeGpu& f, Call call) {
    const int64_t since = std::ssize(f.calls) - f.faulty_call;
    f.calls.push_back(call);
    if (since != 0) return f.failure;
    Status injected = fail("injected fault");
    if (f.fault == Fault::failed || f.fault == Fault::timed_out || f.fault == Fault::gpu_lost)
        f.failure = injected;
    for (std::vector<uint8_t>& piece : f.memory)
        if (f.fault == Fault::gpu_lost) std::ranges::fill(piece, 0xff);
    return injected;
}

// A GPU that hangs still takes work.
static Status unless_hung(const FakeGpu& f, const Status& status) {
    return f.fault == Fault::timed_out ? Status{} : status;
}

// ---- The queue

template <class Work>
static void enqueue(FakeGpu& f, const Work& work) {
    f.queue.emplace_back([work] {
        work();
        return true;
    });
}

static void run_queue(FakeGpu& f) {
    while (!f.queue.empty() && f.queue.front()()) f.queue.pop_front();
}

static Status drain(FakeGpu& f, Call call) {
    TRY(enter(f, call));
    run_queue(f);
    REQUIRE_MESSAGE(f.queue.empty(), "the host waits for a GPU that waits for the host");
    return {};
}

static void end_fills(FakeGpu& f, size_t left) {
    for (; f.fills.size() > left; f.fills.pop_front()) f.fills.front()();
}

// ---- Experts

static void copy_matrices(uint8_t* slot, std::span<const Weight> matrices) {
    for (const Weight& from : matrices) {
        const Weight to = in_slot(from, slot);
        std::copy_n(from.codes, code_bytes(from), const_cast<uint8_t*>(to.codes));
        std::copy_n(from.scales, scale_bytes(from), const_cast<uint8_t*>(to.scales));
        slot += slot_bytes(from);
    }
}

static void upload_expert(FakeGpu& f, uint8_t* slot, const Expert& e) {
    f.uploads++;
    copy_matrices(slot, std::array{e.gate, e.up, e.down});
}

static void run_on_cpu(const FakeGpu& f, const Op& op, const Batch& batch = {}) {
    f.cpu.table->run(f.cpu.self(), {&op, 1}, batch);
}

static Tensor one_row(const Tensor& t, int64_t row) { return {row_of(t, row), 1, t.cols, t.stride}; }

static void multiply(const FakeGpu& f, const Tensor& y, const Tensor& x, const Expert& expert,
                     const Activation& activation, bool exact) {
    const int32_t pair = 0;
    const ExpertTask task = {&expert, 0, 1};
    REQUIRE_OK(
        f.cpu.table->submit(f.cpu.self(), {x, 1, nullptr, &pair, {&task, 1}, activation, exact, true, y}));
}

static void add_product(const FakeGpu& f, const Tensor& y, const Tensor& x, const Expert& expert,
                        const Activation& activation, bool exact, float weight) {
    std::vector<float> values(padded_stride(y.cols));
    const Tensor output = {values.data(), 1, y.cols, std::ssize(values)};
    multiply(f, output, x, expert, activation, exact);
    run_on_cpu(f, ScaleOp{y, output, weight, true});
}

static void clear(const Tensor& y) {
    for (int64_t row = 0; row < y.rows; row++) std::fill_n(row_of(y, row), y.cols, 0);
}

struct FakeJob {  // all that a job borrows only until it is submitted
    ExpertJob job;
    std::vector<ExpertTask> tasks;
    std::deque<Expert> experts;
    std::vector<int32_t> pairs;
    std::vector<float> weights;
};

static void run_job(FakeGpu& f, const FakeJob& copy) {
    const ExpertJob& job = copy.job;
    const Tensor sum = job.is_on_device ? job.y : Tensor{f.sum.data(), job.x.rows, job.x.cols, job.x.cols};
    if (!job.outputs.data && !job.continues) clear(sum);
    end_fills(f, 0);
    std::vector<uint8_t> transit(slot_bytes(copy.experts[0]));
    for (int64_t done = 0; const ExpertTask& task : copy.tasks) {
        uint8_t* slot = task.slot ? task.slot : transit.data();
        if (!task.slot || task.upload) upload_expert(f, slot, *task.expert);
        const Expert expert = in_slot(*task.expert, slot);
        for (const int32_t pair : std::span(copy.pairs).subspan(done, task.count)) {
            const int64_t row = pair / job.top_k;
            if (job.outputs.data)
                multiply(f, one_row(job.outputs, done), one_row(job.x, row), expert, job.activation,
                         job.exact);
            else
                add_product(f, one_row(sum, row), one_row(job.x, row), expert, job.activation, job.exact,
                            copy.weights[pair]);
            done++;
        }
    }
}

static Status submit(void* self, const ExpertJob& job) {
    FakeGpu& f = fake_of(self);
    const Status status = enter(f, job.is_on_device ? Call::queues : Call::submits);
    if (!status.ok()) {
        std::ranges::fill(f.sum, NAN);
        return unless_hung(f, status);
    }
    const auto copy = std::make_shared<FakeJob>(FakeJob{job, {job.tasks.begin(), job.tasks.end()}});
    copy->weights.assign(job.weights, job.weights + job.x.rows * job.top_k);
    for (ExpertTask& task : copy->tasks) {
        task.expert = &copy->experts.emplace_back(*task.expert);
        copy->pairs.insert(copy->pairs.end(), job.pairs + task.first, job.pairs + task.first + task.count);
    }
    f.launches++;
    enqueue(f, [&f, copy] { run_job(f, *copy); });
    return {};
}

static void fill(void* self, std::span<const ExpertTask> tasks, bool after_ops) {
    FakeGpu& f = fake_of(self);
    if (!(after_ops ? drain(f, Call::queues) : enter(f, Call::queues)).ok()) return;
    std::vector<std::pair<uint8_t*, Expert>> uploads;
    for (const ExpertTask& task : tasks) {
        std::fill_n(task.slot, slot_bytes(*task.expert), 0xff);
        uploads.emplace_back(task.slot, *task.expert);
    }
    f.fills.emplace_back([&f, uploads] {
        for (const auto& [slot, expert] : uploads) upload_expert(f, slot, expert);
    });
}

// ---- Ops

static void run_resident(FakeGpu& f, const ExpertsOp& op) {
    clear(op.y);
    for (int64_t pair = 0; pair < op.x.rows * op.top_k; pair++) {
        const int64_t id = op.ids ? op.ids[pair] : 0, row = pair / op.top_k;
        if (id < 0) {
            f.damaged_layer = op.layer;
            continue;
        }
        const uint8_t* slot =
            op.banks.starts[id >> op.banks.bits] + id % (1 << op.banks.bits) * slot_bytes(op.experts[0]);
        add_product(f, one_row(op.y, row), one_row(op.x, row), in_slot(op.experts[id], slot), op.activation,
                    op.exact, op.ids ? op.weights[pair] : 1);
    }
}

static void post(FakeGpu& f, const DispatchOp& op) {
    const ExpertsOp& call = op.call;
    const Mailbox& m = op.mailbox;
    run_on_cpu(f, ScaleOp{m.x, call.x, 1, false});
    for (int64_t pair = 0; pair < call.x.rows * call.top_k; pair++) {
        if (!m.is_replayed) m.ids[pair] = call.ids[pair];
        if (!m.is_replayed && op.next_ids) m.next_ids[pair] = op.next_ids[pair];
        const int32_t id = m.ids[pair];
        const uint8_t* slot = id < 0 ? nullptr : m.slot_of[id];
        m.row_of[pair] = slot || id < 0 ? Mailbox::kTaken : 0;
        if (slot)
            multiply(f, one_row(m.outputs, pair), one_row(call.x, pair / call.top_k),
                     in_slot(call.experts[id], slot), call.activation, call.exact);
    }
    *m.posted = 1;
}

static bool collect(const FakeGpu& f, const CombineOp& op) {
    const ExpertsOp& call = op.call;
    const Mailbox& m = op.mailbox;
    if (*m.answered == 0) return false;
    std::vector<int32_t> rows(m.outputs.rows);
    for (int32_t pair = 0; pair < m.outputs.rows; pair++) {
        rows[pair] = pair;
        if (m.row_of[pair] == Mailbox::kUploaded)
            multiply(f, one_row(m.outputs, pair), one_row(call.x, pair / call.top_k),
                     in_slot(call.experts[0], m.uploaded_slots[pair]), call.activation, call.exact);
        if (m.row_of[pair] >= 0)
            run_on_cpu(f,
                       ScaleOp{one_row(m.outputs, pair), one_row(m.host_outputs, m.row_of[pair]), 1, false});
    }
    run_on_cpu(f, SumPairsOp{call.y, m.outputs, rows.data(), call.weights, call.top_k, false});
    return true;
}

static bool run_op_well(FakeGpu& f, const Op& op, size_t batch) {
    const auto* dispatch = std::get_if<DispatchOp>(&op);
    if (const auto* combine = std::get_if<CombineOp>(&op)) return collect(f, *combine);
    if (dispatch && is_open(dispatch->mailbox))
        post(f, *dispatch);
    else if (dispatch || std::holds_alternative<ExpertsOp>(op))
        run_resident(f, dispatch ? dispatch->call : std::get<ExpertsOp>(op));
    else
        run_on_cpu(f, op, f.batches[batch].batch);
    return true;
}

static bool run_op(FakeGpu& f, Op op, size_t batch) {
    if (!run_op_well(f, op, batch)) return false;
    if (!f.is_wrong || !f.is_wrong(op) || (f.is_fast && f.declined.*f.is_fast)) return true;
    const Operands operands = operands_of(op);
    const Values& y = *std::ranges::find(operands.values, Use::write, &Values::use);
    const Tensor result = {reinterpret_cast<float*>(address_of(y)), y.rows, y.row_bytes / 4,
                           y.stride_bytes / 4};
    run_on_cpu(f, ScaleOp{result, result, f.wrong_factor, false});
    return true;
}

using FakeLaunches = std::vector<std::pair<Op, size_t>>;  // with their batches

static void run(void* self, std::span<const Segment> segments, Launches* launches) {
    FakeGpu& f = fake_of(self);
    if (!enter(f, Call::queues).ok()) return;
    FakeLaunches ops;
    for (const Segment& segment : segments)
        for (const Op& op : segment.ops) ops.emplace_back(op, segment.batch);
    if (launches && !*launches)
        *launches = {new FakeLaunches(ops), {[](void* own) { delete static_cast<FakeLaunches*>(own); }}};
    f.launches++;
    for (const auto& entry : launches ? *static_cast<FakeLaunches*>(launches->get()) : ops)
        f.queue.emplace_back([&f, entry] { return run_op(f, entry.first, entry.second); });
}

static void begin(void* self, std::span<const Batch> batches, const PassMemory&) {
    FakeGpu& f = fake_of(self);
    if (!enter(f, Call::queues).ok()) return;
    const auto copies = std::make_shared<std::deque<FakeBatch>>();
    for (const Batch& batch : batches) {
        FakeBatch& copy = copies->emplace_back();
        copy.spans.assign(batch.spans.begin(), batch.spans.end());
        copy.tokens.assign(batch.tokens.begin(), batch.tokens.end());
        copy.output_rows.assign(batch.output_rows.begin(), batch.output_rows.end());
        for (Span& span : copy.spans)
            span.pages =
                copy.pages
                    .emplace_back(span.pages, span.pages + ceil_div(span.position + span.rows, kPageRows))
                    .data();
        copy.batch = {copy.spans, copy.tokens, copy.output_rows, batch.indexer, batch.is_short};
        copy.batch.indexer.keys = f.keys.get();
    }
    enqueue(f, [&f, copies] { f.batches.swap(*copies); });
}

static Status fetch(void* self, std::span<const Transfer> transfers) {
    FakeGpu& f = fake_of(self);
    TRY(drain(f, Call::fetches));
    for (const Transfer& t : transfers) std::copy_n(t.device, t.bytes, t.host);
    const int64_t layer = std::exchange(f.damaged_layer, -1);
    return layer < 0 ? Status{} : damaged_router(layer);
}

constexpr LayerTable kFakeLayers = {
    .scratch_bytes = [](std::span<const Op>) { return int64_t(0); },
    .allocate_mapped =
        [](void* self, int64_t bytes, uint8_t** memory) {
            *memory = fake_of(self).mapped.emplace_back(bytes, 0xff).data();
            return enter(fake_of(self), Call::allocates);
        },
    .upload =
        [](void* self, uint8_t* slot, std::span<const Weight> matrices) {
            FakeGpu& f = fake_of(self);
            copy_matrices(slot, matrices);
            // Only the first few uploads count as calls, which keeps the fault sweeps short.
            const bool goes_on = f.calls.back() == Call::allocates && f.calls.size() > 4;
            return unless_hung(f, goes_on ? f.failure : enter(f, Call::allocates));
        },
    .begin = begin,
    .run = run,
    .send =
        [](void* self, const Transfer& t) {
            if (enter(fake_of(self), Call::queues).ok())
                enqueue(fake_of(self), [t, bytes = std::vector(t.host, t.host + t.bytes)] {
                    std::ranges::copy(bytes, t.device);
                });
        },
    .fetch = fetch,
    .copy =
        [](void* self, uint8_t* to, const uint8_t* from, int64_t bytes) {
            if (enter(fake_of(self), Call::queues).ok())
                enqueue(fake_of(self), [=] { std::copy_n(from, bytes, to); });
        },
    .await_post =
        [](void* self, const volatile uint32_t& posted) {
            FakeGpu& f = fake_of(self);
            TRY(enter(f, Call::waits));
            while (posted == 0) {
                REQUIRE((!f.queue.empty() && f.queue.front()()));
                f.queue.pop_front();
            }
            return Status{};
        },
    .take_answers = [](void*) {},
    .check =
        [](void* self) {
            TRY(drain(fake_of(self), Call::waits));
            end_fills(fake_of(self), 0);
            fake_of(self).damaged_layer = -1;
            return Status{};
        },
    .fill = fill,
    .open_fills =
        [](void* self, int64_t most, int64_t* count) {
            FakeGpu& f = fake_of(self);
            TRY(enter(f, Call::waits));
            end_fills(f, std::min<size_t>(most, 2));
            *count = std::ssize(f.fills);
            return Status{};
        },
    .bus_rate =
        [](void*, double* rate) {
            *rate = 1;  // so slow that the CPU never shares its experts with it
            return Status{};
        },
    .decline = [](void* self, FastKernels kernels) { fake_of(self).declined = kernels; },
};

static Status pin(void*, std::span<const Bytes> ranges, std::vector<Bytes>* pinned) {
    pinned->assign(ranges.begin(), ranges.end());
    return {};
}

static Status allocate(void* self, int64_t bytes, Bytes* memory) {
    FakeGpu& f = fake_of(self);
    TRY(enter(f, Call::allocates));
    int64_t all_bytes = bytes;
    for (const std::vector<uint8_t>& piece : f.memory) all_bytes += std::ssize(piece);
    if (bytes > f.piece_bytes || all_bytes > f.memory_bytes) return fail("out of fake memory");
    *memory = f.memory.emplace_back(bytes, 0xff);
    return {};
}

static constexpr DeviceTable fake_table(const LayerTable* layers) {
    return {
        .close = [](void* self) { fake_of(self).is_closed = true; },
        .measure =
            [](void* self, const JobLimits&, Capacity* capacity) {
                *capacity = {.usable_bytes = fake_of(self).memory_bytes};
                return Status{};
            },
        .reserve =
            [](void* self, const JobLimits& limits) {
                FakeGpu& f = fake_of(self);
                TRY(enter(f, Call::allocates));
                f.queue.clear();
                f.fills.clear();
                f.memory.clear();
                f.sum.resize(limits.row_values);
                return Status{};
            },
        .allocate = allocate,
        .accepts = [](void* self, const Expert&) { return fake_of(self).has_kernels; },
        .submit = submit,
        .wait =
            [](void* self, const float** sum) {
                *sum = fake_of(self).sum.data();
                return drain(fake_of(self), Call::waits);
            },
        .layers = layers,
        .pin = pin,
        .pin_files = pin,
    };
}

void add_fake_gpu(FakeGpu& fake, std::vector<Device>& devices, Backend backend) {
    static constexpr DeviceTable kWithLayers = fake_table(&kFakeLayers), kWithout = fake_table(nullptr);
    REQUIRE_OK(pool_start(fake.pool, 1));
    REQUIRE_OK(cpu_open({&fake.pool}, &fake.cpu));
    REQUIRE_OK(map_memory(16 << 20, &fake.keys));
    Device device = make_device(backend, "fake", fake.holds_layers ? kWithLayers : kWithout, &fake);
    device.card = int(devices.size()) - 1;
    device.shares_ram = fake.shares_ram;
    device.piece_bytes = fake.piece_bytes;
    devices.insert(devices.end() - 1, std::move(device));
}

}  // namespace spillway
