// Weights in the least tidy layout: their planes lie in two shards, in no order, with odd gaps between them.
#pragma once

#include <fcntl.h>

#include "numeric.h"
#include "store/checkpoint.h"
#include "store/safetensors.h"

namespace spillway {

struct Scattered : TempFolder {
    Checkpoint checkpoint;
    std::vector<ReadRequest> requests;  // in the shards' mappings
    std::string contents[2];

    // The second shard may be a link to a file in another folder.
    explicit Scattered(std::vector<ReadRequest> originals, const std::string& elsewhere = "")
        : requests(std::move(originals)) {
        struct Part {
            const uint8_t** address;
            int64_t bytes, offset;
        };
        std::vector<Part> planes;
        for (ReadRequest& request : requests)
            for_planes(request, [&](const uint8_t*& address, int64_t bytes) {
                planes.push_back({&address, bytes, 0});
            });
        for (size_t i = planes.size(); i > 1; i--) std::swap(planes[i - 1], planes[random_bits(5, i) % i]);
        for (std::string& file : contents) file = std::string("\2\0\0\0\0\0\0\0{}", 10);
        for (size_t i = 0; i < planes.size(); i++) {
            std::string& file = contents[i % 2];
            file.append(i % 3 * 2501, '\xff');
            planes[i].offset = std::ssize(file);
            file.append(reinterpret_cast<const char*>(*planes[i].address), planes[i].bytes);
        }
        if (!elsewhere.empty()) std::filesystem::create_symlink(elsewhere + "/1", file(1));
        checkpoint.shards.resize(2);
        for (int i = 0; i < 2; i++) {
            restore(i);
            REQUIRE_OK(safetensors_open(file(i), &checkpoint.shards[i]));
        }
        for (size_t i = 0; i < planes.size(); i++)
            *planes[i].address = checkpoint.shards[i % 2].mapping.get() + planes[i].offset;
    }

    std::string file(int shard) const { return path + "/" + std::to_string(shard); }
    void restore(int shard) const { overwrite(file(shard), contents[shard]); }

    // In place, unlike write_file.
    static void overwrite(const std::string& name, const std::string& data) {
        File out;
        REQUIRE_OK(file_open(name, O_WRONLY | O_CREAT, &out));
        REQUIRE_OK(file_write_at(out, 0, data));
    }
};

inline bool same_bytes(const ReadRequest& a, const ReadRequest& b) {
    std::string bytes[2];
    for (int i = 0; i < 2; i++)
        for_planes(i ? a : b, [&](const uint8_t* plane, int64_t count) {
            bytes[i].append(reinterpret_cast<const char*>(plane), count);
        });
    return bytes[0] == bytes[1];
}

}  // namespace spillway
