// Runs the program as a user would.
#pragma once

#include <sys/wait.h>

#include "base/file.h"
#include "base/os.h"
#include "support.h"

namespace spillway {

struct Shell : TempFolder {
    std::string out, err;

    // `spillway` is on the path, $F is tests/fixtures, and the folder is the current one. Returns the exit
    // status.
    int operator()(const std::string& command) {
        const std::string script = strf(
            "F=\"$PWD/tests/fixtures\" PATH='%s':\"%s:$PATH\"; cd '%s'; export XDG_CACHE_HOME=\"$PWD/cache\" "
            "XDG_DATA_HOME=\"$PWD/data\"; (%s) >out 2>err </dev/null",
            executable_folder().c_str(), path.c_str(), path.c_str(), command.c_str());
        const int status = system(script.c_str());
        REQUIRE_OK(read_file(path + "/out", &out));
        REQUIRE_OK(read_file(path + "/err", &err));
        return WEXITSTATUS(status);
    }
    bool said(const char* words) const { return err.find(words) != std::string::npos; }
};

}  // namespace spillway
