"""The program against a hub that is slow, limited or failing. tests/hub has the cache's own tests."""

import json
import random
import time

import pytest

from harness import synthesise
from mock_hub import Hub, files_of

LARGE_BYTES = 4 << 20


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return files_of(synthesise("llama", tmp_path_factory.mktemp("model")))


@pytest.fixture
def large(files):
    return files | {"large.safetensors": random.Random(1).randbytes(LARGE_BYTES)}


def test_one_large_shard_comes_over_many_connections(large, tmp_path):
    with Hub(large, tmp_path, 5e5) as hub:
        hub.pull()
    assert hub.most_at_once >= 6


def test_a_server_without_ranges_is_not_asked_again_and_again(large, tmp_path):
    with Hub(large, tmp_path, 4e6) as hub:
        hub.honours_ranges = False
        hub.pull()
    assert hub.sent_bytes < 2 * sum(map(len, large.values()))


def test_a_killed_download_in_parts_goes_on_from_its_gaps(large, tmp_path):
    with Hub(large, tmp_path, 5e5) as hub:
        hub.cut_after_bytes = sum(map(len, large.values())) - LARGE_BYTES // 3
        with hub.start("pull", "mock/model") as process:
            assert any("trying again" in line for line in process.stderr)
            assert any("trying again" in line for line in process.stderr)  # by now the gaps have been saved
            process.kill()
        assert any(tmp_path.rglob("*.parts"))
        hub.cut_after_bytes, hub.sent_bytes, hub.connection_rate = float("inf"), 0, 1e12
        hub.pull()
    assert hub.sent_bytes < LARGE_BYTES * 0.75


@pytest.mark.parametrize(("status", "part"), [(429, "/tree/"), (429, "/config.json"), (302, "/config.json")])
def test_no_request_comes_before_the_rate_limit_allows(files, tmp_path, status, part):
    limited, times = [], []

    def limit(handler):
        if "/cdn/" in handler.path:
            return False
        times.append(time.monotonic())
        if limited or part not in handler.path:
            return False
        limited.append(len(times))
        handler.begin(status, 0, {"RateLimit": '"resolvers";r=0;t=2', "Location": "/cdn/config.json"})
        return True

    with Hub(files, tmp_path) as hub:
        hub.intercept = limit
        hub.pull()
    assert times[limited[0]] - times[limited[0] - 1] >= 2


@pytest.mark.parametrize("command", [["pull"], ["run", "Hi"], ["serve", "--port", "0"]])
def test_a_model_that_would_not_run_costs_no_shard(files, tmp_path, command):
    config = json.loads(files["config.json"]) | {"quantization_config": {"quant_method": "awq"}}
    asked = []
    with Hub(files | {"config.json": json.dumps(config).encode()}, tmp_path) as hub:
        hub.intercept = lambda handler: asked.append(handler.path)
        with hub.start(command[0], "mock/model", *command[1:]) as process:
            said = process.communicate()[1]
    assert process.returncode == 1 and "quantisation awq" in said
    assert not any(path.endswith(".safetensors") for path in asked)
