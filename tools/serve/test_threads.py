"""Every kind of thread that the server has, at once. CI also runs this under ThreadSanitizer."""

from concurrent.futures import ThreadPoolExecutor

from bench import prose
from harness import Server, events, synthesise, user

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]


def test_clients_that_overlap_and_leave_get_what_they_would_alone(tmp_path):
    model = synthesise("kimi_k3", tmp_path, max_position_embeddings=2048)
    asked = [{"messages": [user(prose(i, 70))], "max_tokens": 6, "temperature": 0} for i in range(6)]
    options = ["--exact", "--threads", "2", "--parallel", "3"]

    def client(i):
        if i % 4 == 0:
            with server.send(
                CHAT, asked[i % 6] | {"stream": True, "max_tokens": 900}
            ).getresponse() as response:
                next(events(response))
        assert server.fetch("/v1/messages/count_tokens", {"messages": [user(prose(i, 900))]})[0] == 200
        assert server.fetch(CHAT, asked[i % 6] | {"tools": TOOLS, "messages": []})[0] == 400
        assert server.fetch("/metrics")[0] == 200
        return server.chat(**asked[i % 6])["choices"]

    with Server(model, tmp_path, *options) as server:
        alone = [server.chat(**request)["choices"] for request in asked]
    with Server(model, tmp_path, *options) as server, ThreadPoolExecutor(6) as clients:  # from saved state
        assert server.chat(**asked[5])["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert list(clients.map(client, range(12))) == alone * 2
