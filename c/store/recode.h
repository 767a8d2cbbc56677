// Weights in a smaller format than their checkpoint's, when the user asks for that. They are encoded once,
// into a file for each layer's dense matrices and one for its experts, and those files then serve as further
// shards.
//
// A matrix has its address from the moment it is bound, so a model can be planned before anything is encoded.
#pragma once

#include <optional>

#include "base/pool.h"
#include "format/weight.h"
#include "store/checkpoint.h"

namespace spillway {

enum class Role {
    dense,
    expert,
    vocabulary,  // the embedding and the head, which every logit depends on directly: never below q8
    exact,       // what selects or weighs, such as a router: never re-encoded
};

struct WeightFormats {  // none: as the checkpoint has them
    std::optional<Format> dense, experts;
};

// The format that the matrix will have. It changes only where that makes it smaller.
Format recoded_format(const WeightFormats& formats, Role role, const Weight& w);

struct RecodedMatrix {
    Weight from, to;
};

struct RecodedFile {
    std::string name;
    std::string group;  // what its matrices' names start with
    Mapping space;      // where it will be mapped
    int64_t bytes = 0;
    std::vector<RecodedMatrix> matrices = {};
};

struct Recoding {
    WeightFormats formats;
    std::vector<RecodedFile> dense, experts;
};

// Gives the matrix its place in a file, if its format is to change.
Status recode(Recoding& recoding, const Checkpoint& checkpoint, const std::string& name, Role role,
              Weight* w);

// Encodes each file that is missing from `folder`, stale or modified, and adds all files to the checkpoint's
// shards. A file appears whole or not at all, so an interrupted run loses at most a layer's work. The pool
// must outlive the checkpoint's last checkpoint_repair.
Status open_recoded(Recoding& recoding, const std::string& folder, Pool& pool, const Monitor& monitor,
                    Checkpoint& checkpoint);

}  // namespace spillway
