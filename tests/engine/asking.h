// Requests that collect their answers.
#pragma once

#include "runner.h"

namespace spillway {

struct Asked : Request {
    Tokens answer;
    size_t stop_after = SIZE_MAX;  // tokens
    int finishes = 0;

    static Asked& of(void* context) { return *static_cast<Asked*>(context); }

    Asked(Tokens text, int64_t most_tokens, Sampling how = {}) {
        prompt = std::move(text);
        max_tokens = most_tokens;
        sampling = std::move(how);
        context = this;
        on_token = [](void* self, const Token& token, bool* stop) {
            of(self).answer.push_back(token.id);
            *stop = of(self).answer.size() == of(self).stop_after;
            return Status{};
        };
        on_finish = [](void* self) { of(self).finishes++; };
    }
};

// By a scheduler that has seen nothing else.
inline Tokens answer_alone(Engine& engine, Asked& request) {
    Scheduler scheduler;
    REQUIRE_OK(scheduler_open(engine, {}, &scheduler));
    request.answer.clear();
    REQUIRE_OK(generate(scheduler, request));
    return request.answer;
}

}  // namespace spillway
