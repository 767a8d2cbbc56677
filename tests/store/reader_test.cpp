// The reader, and the trunk's ring.
#include <sys/mman.h>

#include "store/scattered.h"
#include "store/trunk.h"

namespace spillway {

static std::vector<Parcel> some_parcels(Lab& lab, int64_t count) {
    std::vector<Parcel> parcels;
    for (int64_t i = 0; i < count; i++) {
        const Format format = kAllFormats[i % std::size(kAllFormats)];
        parcels.push_back(i % 2 ? parcel_of(lab.weight(format, 1 + i * 37 % 200, 96))
                                : parcel_of(lab.expert(format, 64, 32 + i)));
    }
    return parcels;
}

struct Landing {
    std::deque<Mapping> memory;
    std::deque<Read> reads;
    Reader reader;

    Read& start(const Parcel& parcel, Urgency urgency = Urgency::needed) {
        REQUIRE_OK(map_memory(landing_bytes(parcel) + kBlockBytes, &memory.emplace_back()));
        REQUIRE(mprotect(memory.back().get() + landing_bytes(parcel), kBlockBytes, PROT_NONE) == 0);
        read_start(reader, reads.emplace_back(), parcel, memory.back().get(), urgency);
        return reads.back();
    }
};

TEST_CASE("parcels land whole, however they are scattered, directly or buffered, from two drives") {
    Lab lab;
    std::vector<Parcel> originals = some_parcels(lab, 30);
    originals.push_back(parcel_of(lab.weight(Format::bf16, 2500, 1001)));  // several pieces
    std::string elsewhere = "/dev/shm/spillway-test-XXXXXX";
    REQUIRE(mkdtemp(elsewhere.data()) != nullptr);
    const Scattered files(originals, elsewhere);
    const bool is_apart = !std::filesystem::equivalent(std::filesystem::temp_directory_path(), "/dev/shm");
    std::filesystem::remove_all(elsewhere);
    for (const bool direct : {true, false}) {
        Landing landing;
        REQUIRE_OK(reader_open(files.checkpoint.shards, &landing.reader, direct));
        CHECK(landing.reader.drives.size() == 1 + size_t(is_apart));
        CHECK((direct || !reads_directly(landing.reader)));
        for (size_t i = 0; i < originals.size(); i++) landing.start(files.parcels[i], Urgency(i % 4));
        for (size_t i = 0; i < originals.size(); i++) {
            REQUIRE_OK(read_wait(landing.reader, landing.reads[i]));
            CHECK(same_bytes(landing.reads[i].parcel, originals[i]));
        }
    }
}

TEST_CASE("a needed read goes before those that were asked for earlier") {
    Lab lab;
    const Scattered files(some_parcels(lab, 4));
    Landing landing;
    REQUIRE_OK(reader_open(files.checkpoint.shards, &landing.reader));
    Drive& drive = landing.reader.drives[0];
    const auto set_busy = [&](int pieces) {
        const std::lock_guard lock(landing.reader.mutex);
        drive.pieces_in_flight += pieces;
        drive.has_work.notify_all();
    };
    set_busy(100);
    Read &idle = landing.start(files.parcels[0], Urgency::idle),
         &ahead = landing.start(files.parcels[1], Urgency::ahead),
         &hurried = landing.start(files.parcels[2], Urgency::ahead);
    REQUIRE_OK(read_wait(landing.reader, landing.start(files.parcels[3])));
    read_requeue(landing.reader, hurried, Urgency::needed);
    REQUIRE_OK(read_wait(landing.reader, hurried));
    CHECK((!has_landed(idle) && !has_landed(ahead)));
    read_cancel(landing.reader, idle);
    CHECK_FALSE(read_wait(landing.reader, idle).ok());
    set_busy(-100);
    REQUIRE_OK(read_wait(landing.reader, ahead));
    CHECK(same_bytes(ahead.parcel, files.parcels[1]));

    Read& parked = landing.start(files.parcels[0], Urgency::parked);
    REQUIRE_OK(read_wait(landing.reader, landing.start(files.parcels[3], Urgency::idle)));
    CHECK((!has_landed(parked) && !is_in_flight(landing.reader, parked)));
    read_requeue(landing.reader, parked, Urgency::guessed);
    REQUIRE_OK(read_wait(landing.reader, parked));
    CHECK(same_bytes(parked.parcel, files.parcels[0]));
}

TEST_CASE("a read from a file that has shrunk, or cannot be read, fails and names it") {
    Lab lab;
    const Scattered files({parcel_of(lab.weight(Format::bf16, 100, 100))});
    for (const bool direct : {true, false}) {
        files.restore(0);
        Landing landing;
        REQUIRE_OK(reader_open(files.checkpoint.shards, &landing.reader, direct));
        for (const size_t bytes : {files.contents[0].size() - 1, size_t(8192), size_t(0)}) {
            std::filesystem::resize_file(files.file(0), bytes);
            CHECK_FAILS(read_wait(landing.reader, landing.start(files.parcels[0])),
                        files.file(0) + " has shrunk");
        }
        for (Source& source : landing.reader.sources)
            REQUIRE_OK(file_open(files.path, O_RDONLY, &source.file));
        CHECK_FAILS(read_wait(landing.reader, landing.start(files.parcels[0])),
                    "cannot read " + files.file(0));
    }
}

TEST_CASE("the trunk gives the right bytes in any order of use, and reads only what it does not keep") {
    Lab lab;
    const Scattered files(some_parcels(lab, 40));
    const TrunkSizes sizes = trunk_sizes(files.parcels);
    CHECK(parcels_to_keep(sizes, sizes.kept_bytes.back()) == 40);
    CHECK(least_trunk_bytes(sizes) < sizes.kept_bytes.back() / 2);
    Trunk trunk;
    Reader reader;
    REQUIRE_OK(reader_open(files.checkpoint.shards, &reader));
    REQUIRE_OK(trunk_open(reader, files.parcels, 40, 0, {}, &trunk));
    for (const int64_t kept : {40, 39, 20, 0, 30}) {
        trunk_resize(trunk, kept);
        const int64_t before_bytes = read_counts(reader).bytes;
        for (uint64_t i = 0; i < 160; i++) {
            if (i == 120 && kept != 30)  // three passes in order
                CHECK(read_counts(reader).bytes - before_bytes <=
                      4 * (sizes.kept_bytes[40] - sizes.kept_bytes[kept]));
            const Parcel& stored = files.parcels[(i < 120 ? i : random_bits(kept, i)) % 40];
            Parcel parcel = stored;
            REQUIRE_OK(trunk_lease(trunk, parcel));
            REQUIRE((key_of(parcel) != key_of(stored) && same_bytes(parcel, stored)));
        }
    }
}

}  // namespace spillway
