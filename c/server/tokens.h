// The routes that need only the tokenizer.
#pragma once

#include "server/server.h"

namespace spillway {

// Counts the tokens of the prompt that the same body would give in `api`.
HttpResponse count_tokens(Server& server, const Api& api, const HttpRequest& request);

// These take the fields of vLLM and of llama.cpp, and give those of both.
HttpResponse tokenize(Server& server, const Api& api, const HttpRequest& request);
HttpResponse detokenize(Server& server, const Api& api, const HttpRequest& request);

}  // namespace spillway
