// The web page. Its files are those of server/page, compiled in.
#pragma once

#include "server/server.h"

namespace spillway {

bool is_page_file(const std::string& path);
HttpResponse page_file(Server& server, const Api& api, const HttpRequest& request);

HttpResponse page_state(Server& server, const Api& api, const HttpRequest& request);

// Parses the request's "text" as Markdown. In the list that it returns, [tag, value] opens an element, null
// closes one, and a string is text.
HttpResponse page_markdown(Server& server, const Api& api, const HttpRequest& request);

}  // namespace spillway
