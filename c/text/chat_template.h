// A model's chat template, and what trying it on a few small conversations has shown about it.
#pragma once

#include <map>
#include <string>

#include "jinja/template.h"

namespace spillway {

// What a template can render without help. For each one that is false, template_turns.cpp rewrites the
// conversation.
struct TemplateSkills {
    bool tools = true;                                         // it lists the tools that are offered
    bool calls = true, parallel_calls = true, results = true;  // it shows a call, two in a turn, a result
    bool argument_objects = true;                  // else it wants a call's arguments as JSON text
    bool first_system = true, late_system = true;  // it shows a system message at the start, and later
    // It takes two messages of one role in a row, an assistant's message first, and a chat without a user.
    bool repeated_roles = true, answer_first = true, no_question = true;
};

struct ChatTemplate {
    std::string path;
    jinja::Template program;
    TemplateSkills skills;
};

constexpr const char* kNoThinkEffort = "no_think";

struct ChatTemplates {
    ChatTemplate standard, with_tools;  // most often the same program
    std::map<std::string, std::string> special_tokens;
    time_t now = 0;                   // fixed at loading, so that a chat's prefix survives midnight
    std::string default_system = {};  // of a template that lists no tools, to go before our own list
    int64_t opening_tokens[2] = {};   // the generation prompt's length, without and with thinking
    bool switches_by_effort = false;  // as in Hy4: thinking is off with kNoThinkEffort, and on with "high"
};

}  // namespace spillway
