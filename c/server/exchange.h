// A request for an answer, from its body to its reply.
#pragma once

#include "server/server.h"

namespace spillway {

HttpResponse refuse(Server& server, const Api& api, const Refusal& refusal);
HttpResponse answer(Server& server, const Api& api, const HttpRequest& request);
HttpResponse count_tokens(Server& server, const Api& api, const HttpRequest& request);

}  // namespace spillway
