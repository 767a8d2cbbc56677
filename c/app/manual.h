// The man page and the shells' completions, written from the tables in options.cpp.
#pragma once

#include "app/options.h"

namespace spillway {

constexpr unsigned bit(Command command) { return 1U << int(command); }

struct Option {
    const char* name;   // --name, and SPILLWAY_NAME
    const char* value;  // null for a flag; in "auto|off|N" the lower-case words stand for themselves
    unsigned commands;  // a bit for each that takes it
    const char* help;
    Status (*set)(const std::string&, Options&);
    bool repeats = false;  // if not, the last value counts
};

struct CommandForm {
    Command command;
    const char *name, *help;
    const char *first, *second;  // the operands; null if it has none
    int required;                // how many of them must be given
};

constexpr const char* kSummary = "Runs mixture-of-experts models straight from their published checkpoints.";

std::span<const Option> all_options();
std::span<const CommandForm> all_commands();

// `kind` is man, bash, zsh or fish.
Status generate_manual(const std::string& kind, std::string* text);

}  // namespace spillway
