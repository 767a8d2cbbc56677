// The reader, and the trunk's ring.
#include <sys/mman.h>

#include "store/scattered.h"
#include "store/trunk.h"

namespace spillway {

static std::vector<ReadRequest> some_requests(Lab& lab, int64_t count) {
    std::vector<ReadRequest> requests;
    for (int64_t i = 0; i < count; i++) {
        const Format format = kAllFormats[i % std::size(kAllFormats)];
        requests.push_back(i % 2 ? read_request(lab.weight(format, 1 + i * 37 % 200, 96))
                                 : read_request(lab.expert(format, 64, 32 + i)));
    }
    return requests;
}

struct Reads {
    std::deque<Mapping> memory;
    std::deque<Read> reads;
    Reader reader;

    Read& start(const ReadRequest& request, Urgency urgency = Urgency::needed) {
        REQUIRE_OK(map_memory(read_buffer_bytes(request) + kBlockBytes, &memory.emplace_back()));
        REQUIRE(mprotect(memory.back().get() + read_buffer_bytes(request), kBlockBytes, PROT_NONE) == 0);
        read_start(reader, reads.emplace_back(), request, memory.back().get(), urgency);
        return reads.back();
    }
};

TEST_CASE("requests land whole, however they are scattered, directly or buffered, from two drives") {
    Lab lab;
    std::vector<ReadRequest> originals = some_requests(lab, 30);
    originals.push_back(read_request(lab.weight(Format::bf16, 2500, 1001)));  // several pieces
    std::string elsewhere = "/dev/shm/spillway-test-XXXXXX";
    REQUIRE(mkdtemp(elsewhere.data()) != nullptr);
    const Scattered files(originals, elsewhere);
    const bool is_apart = !std::filesystem::equivalent(std::filesystem::temp_directory_path(), "/dev/shm");
    std::filesystem::remove_all(elsewhere);
    for (const bool direct : {true, false}) {
        Reads batch;
        REQUIRE_OK(reader_open(files.checkpoint.shards, &batch.reader, direct));
        CHECK(batch.reader.drives.size() == 1 + size_t(is_apart));
        CHECK((direct || !reads_directly(batch.reader)));
        for (size_t i = 0; i < originals.size(); i++) batch.start(files.requests[i], Urgency(i % 4));
        for (size_t i = 0; i < originals.size(); i++) {
            REQUIRE_OK(read_wait(batch.reader, batch.reads[i]));
            CHECK(same_bytes(batch.reads[i].request, originals[i]));
        }
    }
}

TEST_CASE("a needed read goes before those that were asked for earlier") {
    Lab lab;
    const Scattered files(some_requests(lab, 4));
    Reads batch;
    REQUIRE_OK(reader_open(files.checkpoint.shards, &batch.reader));
    Drive& drive = batch.reader.drives[0];
    const auto set_busy = [&](int pieces) {
        const std::lock_guard lock(batch.reader.mutex);
        drive.pieces_in_flight += pieces;
        drive.has_work.notify_all();
    };
    set_busy(100);
    Read &idle = batch.start(files.requests[0], Urgency::idle),
         &ahead = batch.start(files.requests[1], Urgency::ahead),
         &hurried = batch.start(files.requests[2], Urgency::ahead);
    REQUIRE_OK(read_wait(batch.reader, batch.start(files.requests[3])));
    read_requeue(batch.reader, hurried, Urgency::needed);
    REQUIRE_OK(read_wait(batch.reader, hurried));
    CHECK((!is_complete(idle) && !is_complete(ahead)));
    read_cancel(batch.reader, idle);
    CHECK_FALSE(read_wait(batch.reader, idle).ok());
    set_busy(-100);
    REQUIRE_OK(read_wait(batch.reader, ahead));
    CHECK(same_bytes(ahead.request, files.requests[1]));

    Read& parked = batch.start(files.requests[0], Urgency::parked);
    REQUIRE_OK(read_wait(batch.reader, batch.start(files.requests[3], Urgency::idle)));
    CHECK((!is_complete(parked) && !is_in_flight(batch.reader, parked)));
    read_requeue(batch.reader, parked, Urgency::guessed);
    REQUIRE_OK(read_wait(batch.reader, parked));
    CHECK(same_bytes(parked.request, files.requests[0]));
}

TEST_CASE("a read from a file that has shrunk, or cannot be read, fails and names it") {
    Lab lab;
    const Scattered files({read_request(lab.weight(Format::bf16, 100, 100))});
    for (const bool direct : {true, false}) {
        files.restore(0);
        Reads batch;
        REQUIRE_OK(reader_open(files.checkpoint.shards, &batch.reader, direct));
        for (const size_t bytes : {files.contents[0].size() - 1, size_t(8192), size_t(0)}) {
            std::filesystem::resize_file(files.file(0), bytes);
            CHECK_FAILS(read_wait(batch.reader, batch.start(files.requests[0])),
                        files.file(0) + " has shrunk");
        }
        for (Source& source : batch.reader.sources) REQUIRE_OK(file_open(files.path, O_RDONLY, &source.file));
        CHECK_FAILS(read_wait(batch.reader, batch.start(files.requests[0])), "cannot read " + files.file(0));
    }
}

TEST_CASE("the trunk gives the right bytes in any order of use, and reads only what it does not keep") {
    Lab lab;
    const Scattered files(some_requests(lab, 40));
    const TrunkSizes sizes = trunk_sizes(files.requests);
    CHECK(entries_to_keep(sizes, sizes.kept_bytes.back()) == 40);
    CHECK(least_trunk_bytes(sizes) < sizes.kept_bytes.back() / 2);
    Trunk trunk;
    Reader reader;
    REQUIRE_OK(reader_open(files.checkpoint.shards, &reader));
    REQUIRE_OK(trunk_open(reader, files.requests, 40, 0, {}, &trunk));
    for (const int64_t kept : {40, 39, 20, 0, 30}) {
        trunk_resize(trunk, kept);
        const int64_t before_bytes = read_counts(reader).bytes;
        for (uint64_t i = 0; i < 160; i++) {
            if (i == 120 && kept != 30)  // three passes in order
                CHECK(read_counts(reader).bytes - before_bytes <=
                      4 * (sizes.kept_bytes[40] - sizes.kept_bytes[kept]));
            const ReadRequest& stored = files.requests[(i < 120 ? i : random_bits(kept, i)) % 40];
            ReadRequest request = stored;
            REQUIRE_OK(trunk_lease(trunk, request));
            REQUIRE((key_of(request) != key_of(stored) && same_bytes(request, stored)));
        }
    }
}

}  // namespace spillway
