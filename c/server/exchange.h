// A request for answers, from its body to its reply.
#pragma once

#include "server/server.h"

namespace spillway {

// Reads the request's body with `read`, on top of the server's defaults, and logs what has no effect.
Status read_query(Server& server, const HttpRequest& request, void (*read)(const Fields&, Query*),
                  Query* query);

// Makes the chat's prompt, or one for each raw prompt. Encoding may stop once one exceeds `most_tokens`.
Status make_prompts(const Server& server, Query& query, int64_t most_tokens, std::vector<Prompt>* prompts);

HttpResponse answer(Server& server, const Api& api, const HttpRequest& request);

}  // namespace spillway
