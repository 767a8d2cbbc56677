"""--ram holds for the whole server."""

import json
from concurrent.futures import ThreadPoolExecutor

from bench import peak_bytes, prose
from harness import Server, synthesise, user


def test_large_bodies_stay_within_the_budget_and_their_memory_is_given_back(tmp_path):
    model = synthesise("llama", tmp_path, max_position_embeddings=4096)
    body = json.dumps({"messages": [user(prose(0, 100_000) * 160)], "max_tokens": 1}).encode()
    with (
        Server(model, tmp_path, "--ram", "300M", "--threads", "1") as server,
        ThreadPoolExecutor(6) as clients,
    ):
        before = server.resident_bytes()
        replies = list(clients.map(lambda _: server.fetch("/v1/chat/completions", body), range(6)))
        assert all(status == 400 and "too long" in text for status, text in replies)
        assert peak_bytes(server) < 300 << 20
        assert server.resident_bytes() < before + (30 << 20)
