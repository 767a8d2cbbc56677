"""A real server on loopback: the vendors' own clients, bad requests, and clients that leave."""

import http.client
import json
import signal
import socket
import subprocess
import time

import anthropic
import openai
import pytest

from harness import PROGRAM, Server, computed, events, private_environment, synthesise, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK on completions

CHAT = "/v1/chat/completions"
HI = [user("Hi")]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "12"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
ENDLESS = {"messages": HI, "ignore_eos": True}


def make_model(fixture, folder):
    return synthesise(fixture, folder, max_position_embeddings=65536)


@pytest.fixture(scope="module", params=["kimi_k3", "glm5", "deepseek_v32", "deepseek_v4", "llama"])
def family(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    with Server(make_model(request.param, home), home, "--threads", "1") as server:
        yield server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model("llama", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(model):
    with Server(model, model.parent, "--threads", "1", "--parallel", "1") as server:
        yield server


def gpt(server, key="none"):
    return openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0)


def claude(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def wait_for(server, metric, value):
    deadline = time.monotonic() + 30
    while server.metric(metric) != value:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def both_ways_openai(server, **request):
    request |= {"model": "any", "temperature": 0}
    whole = gpt(server).chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in gpt(server).chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot

    def gist(reply):
        choice = reply.choices[0]
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        reasoning = getattr(choice.message, "reasoning_content", None)
        odds = choice.logprobs and choice.logprobs.model_dump()["content"]
        return (
            choice.message.content or "",
            reasoning,
            calls,
            odds,
            choice.finish_reason,
            reply.usage.total_tokens,
        )

    assert gist(whole) == gist(streamed)
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens
    return whole


def both_ways_anthropic(server, **request):
    request |= {"model": "any", "extra_body": {"temperature": 0}}
    whole = claude(server).messages.create(**request)
    with claude(server).messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    def gist(reply):
        blocks = [
            [getattr(b, key, None) for key in ("type", "text", "thinking", "name", "input")]
            for b in reply.content
        ]
        return blocks, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens

    assert gist(whole) == gist(streamed)
    assert (
        streamed.usage.cache_read_input_tokens
        == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    )
    return whole


def fits_schema(value):
    return value["city"] in ("Oslo", "12") and value["days"] in range(1, 10) and len(value) == 2


def test_openai_tool_round_trip(family):
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}]
    shared = {"tools": tools, "reasoning_effort": "none"}
    forced = {"type": "function", "function": {"name": "forecast"}}
    first = both_ways_openai(family, messages=HI, tool_choice=forced, max_tokens=400, **shared)
    (call,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls" and first.choices[0].message.content is None
    assert fits_schema(json.loads(call.function.arguments))

    history = [*HI, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Rain."}]
    second = both_ways_openai(family, messages=history, max_tokens=12, **shared)
    assert second.usage.prompt_tokens_details.cached_tokens > 300


def test_anthropic_tool_round_trip(family):
    tools = [{"name": "forecast", "input_schema": SCHEMA}]
    forced = {"type": "tool", "name": "forecast"}
    first = both_ways_anthropic(family, messages=HI, tools=tools, tool_choice=forced, max_tokens=400)
    (call,) = first.content
    assert first.stop_reason == "tool_use" and fits_schema(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain."}]}
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    usage = both_ways_anthropic(family, messages=history, tools=tools, max_tokens=12).usage
    counted = claude(family).messages.count_tokens(model="any", messages=history, tools=tools)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert usage.cache_read_input_tokens > 300


def test_a_response_format_is_enforced(family):
    shape = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    reply = both_ways_openai(
        family, messages=HI, response_format=shape, reasoning_effort="none", max_tokens=200
    )
    assert fits_schema(json.loads(reply.choices[0].message.content))
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = both_ways_anthropic(family, messages=HI, output_config=config, max_tokens=200)
    assert fits_schema(json.loads(message.content[0].text))


def test_reasoning_is_the_same_in_both_apis(family):
    reply = both_ways_openai(family, messages=HI, max_tokens=9)
    message = reply.choices[0].message
    block = both_ways_anthropic(family, messages=HI, max_tokens=9, thinking={"type": "adaptive"}).content[0]
    if reply.model == "llama":
        assert block.text == message.content
    else:
        assert block.thinking == message.reasoning_content


def test_reasoning_ends_at_its_budget(family):
    letters = {"logit_bias": {"65": 100}}  # which lookups draft
    for budget in (0, 21):
        thinking = {"type": "enabled", "budget_tokens": budget}
        reply = both_ways_openai(
            family, messages=HI, max_tokens=50, extra_body={"thinking": thinking}, **letters
        )
        message = reply.choices[0].message
        can_think = reply.model != "llama"
        assert getattr(message, "reasoning_content", "") == "A" * budget * can_think
        assert set(message.content) == {"A"}

    asked = {
        "messages": HI,
        "max_tokens": 200,
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    }
    shown = both_ways_anthropic(family, thinking={"type": "enabled", "budget_tokens": 5}, **asked)
    assert [block.type for block in shown.content] == ["thinking"] * can_think + ["text"]
    assert fits_schema(json.loads(shown.content[-1].text))
    hidden = both_ways_anthropic(
        family, thinking={"type": "enabled", "budget_tokens": 5, "display": "omitted"}, **asked
    )
    assert (
        hidden.content[-1] == shown.content[-1]
        and [b.thinking for b in hidden.content[:-1]] == [""] * can_think
    )


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
CUT_CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": '{"k'}}]}
USUAL_REQUESTS = {
    CHAT: [
        {"messages": [*HI, {"role": "system", "content": "So"}]},
        {"messages": [*HI, {"role": "assistant", "content": "So"}]},
        {"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}]), user("\ud83d \udc00")]},
        {"messages": [*HI, CUT_CALL, {"role": "tool", "tool_call_id": "b", "content": None}]},
        {"max_tokens": -1, "max_completion_tokens": 1.0, "top_k": -1, "seed": -1, "repeat_penalty": 1.1},
        {"mirostat": 0, "typical_p": 1.0, "grammar": "", "stream_options": {"continuous_usage_stats": True}},
        {"tools": [{"type": "web_search"}], "clear_thinking": True},
        {"chat_template_kwargs": {"enable_thinking": False, "clear_thinking": False, "other": [1]}},
    ],
    "/v1/messages": [
        {"messages": [*HI, USE, user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])]},
        {"messages": [user([IMAGE]), {"role": "assistant", "content": [{"type": "server_tool_use"}]}, *HI]},
        {"messages": [*HI, {"role": "assistant", "content": ""}], "thinking": {"type": "disabled"}},
        {
            "tools": [
                {"type": "web_search_20250305", "name": "web_search"},
                {"name": "f", "defer_loading": True},
            ]
        },
    ],
    "/v1/responses": [
        {"input": [user([{"type": "input_image"}]), {"type": "web_search_call"}, {"type": "compaction"}]},
        {
            "input": [
                {"role": "developer", "content": "So"},
                *HI,
                {"type": "reasoning", "encrypted_content": "?"},
            ]
        },
    ],
}


@pytest.mark.parametrize("path", USUAL_REQUESTS)
def test_what_clients_usually_send_is_answered(family, path):
    for fields in USUAL_REQUESTS[path]:
        status, text = family.fetch(path, {"messages": HI, "max_tokens": 1} | fields)
        assert status == 200, (fields, text)
    broken = b'{"input": "a\xff", "messages": [{"role": "user", "content": "\xe4b"}], "max_tokens": 1}'
    assert family.fetch(path, broken)[0] == 200


def test_an_effort_means_the_same_however_it_is_given(tmp_path):
    def counted(path, **fields):
        status, text = v4.fetch(path, {"messages": HI, "input": HI} | fields)
        assert status == 200, text
        return json.loads(text).get("count") or json.loads(text)["input_tokens"]

    with Server(make_model("deepseek_v4", tmp_path), tmp_path) as v4:
        lengths = {}
        for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
            (lengths[effort],) = {
                counted("/tokenize", reasoning_effort=effort),
                counted("/tokenize", chat_template_kwargs={"reasoning_effort": effort}),
                counted("/tokenize", reasoning={"effort": effort.upper()}),
                counted("/v1/responses/input_tokens", reasoning={"effort": effort}),
                counted("/v1/messages/count_tokens", output_config={"effort": effort}),
            }
    assert lengths["minimal"] == lengths["low"] < lengths["max"] == lengths["xhigh"]


def test_history_is_edited_as_asked(tmp_path):
    def answer(thought):
        blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "So."}]
        return {"role": "assistant", "content": blocks}

    def count(messages, **fields):
        status, text = glm.fetch("/v1/messages/count_tokens", {"messages": messages} | fields)
        assert status == 200, text
        return json.loads(text)["input_tokens"]

    def kept(**keep):
        edits = [{"type": "clear_thinking_20251015"} | keep]
        history = [*HI, answer("x" * 1000), *HI, answer("x" * 100), *HI]
        return (count(history, context_management={"edits": edits}) - count(history)) // 100

    def result(**flag):
        return [user([{"type": "tool_result", "tool_use_id": "a", "content": "No."} | flag])]

    with Server(make_model("glm5", tmp_path), tmp_path) as glm:
        assert kept(keep="all") == kept(keep={"type": "thinking_turns", "value": 2}) == 11 and kept() == 1
        assert count(result(is_error=True)) > count(result())


def test_a_follow_up_survives_a_side_request_and_a_changing_billing_line(family):
    def system(nonce):
        return {
            "role": "system",
            "content": f"x-anthropic-billing-header: cch={nonce};\n" + "Be brief. " * 40,
        }

    first = family.chat([system(1), user("Why? " * 60)], max_tokens=8)
    family.chat([user("A title, please.")], max_tokens=4)
    history = [system(2), user("Why? " * 60), {"role": "assistant", "content": "So."}, user("And?")]
    second = family.chat(history, max_tokens=1)
    assert computed(second) <= second["usage"]["prompt_tokens"] - first["usage"]["prompt_tokens"] + 16
    assert computed(family.chat([system(3), user("Else")], max_tokens=1)) < 80


def test_stops_seeds_and_log_probabilities(server):
    reply = both_ways_openai(server, messages=HI, max_tokens=20, logprobs=True, top_logprobs=2).choices[0]
    tokens, text = reply.logprobs.content, reply.message.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace") == text
    assert all(
        token.logprob == token.top_logprobs[0].logprob >= token.top_logprobs[1].logprob for token in tokens
    )

    stop = text[9:13]
    stopped = both_ways_openai(server, messages=HI, max_tokens=20, stop=["never", stop]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(stop)], "stop")
    assert (
        both_ways_anthropic(server, messages=HI, max_tokens=20, stop_sequences=[stop]).stop_sequence == stop
    )

    def sampled(**seed):
        return server.chat(HI, max_tokens=20, temperature=2, **seed)["choices"][0]["message"]["content"]

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2)
    assert sampled() != sampled()
    assert server.chat(HI, max_tokens=3, logit_bias={"65": 100})["choices"][0]["message"]["content"] == "AAA"


def test_completions_agree_with_run(server, model, tmp_path):
    (tmp_path / "ids").write_text("[72, 105]")
    command = [
        PROGRAM,
        "run",
        model,
        "--tokens",
        tmp_path / "ids",
        "--temperature",
        "0",
        "--max-tokens",
        "16",
    ]
    run = subprocess.run(
        [*command, "--json"], capture_output=True, check=True, env=private_environment(tmp_path)
    )
    client = gpt(server)
    whole = client.completions.create(model="any", prompt="Hi", temperature=0, logprobs=1).choices[0]
    chunks = client.completions.create(model="any", prompt=[72, 105], temperature=0, stream=True)
    assert whole.text == "".join(chunk.choices[0].text for chunk in chunks) == json.loads(run.stdout)["text"]
    assert len(whole.logprobs.tokens) == json.loads(run.stdout)["generated_tokens"]
    assert [m.id for m in client.models.list()] == [m.id for m in claude(server).models.list()] == ["llama"]


def test_several_answers_are_those_of_separate_requests(server):
    def complete(**fields):
        return gpt(server).completions.create(model="any", max_tokens=6, temperature=2, **fields)

    alone = [complete(prompt=p, seed=seed).choices[0].text for p in ("Hi", "Ho!") for seed in (5, 6)]
    together = complete(prompt=["Hi", "Ho!"], n=2, seed=5)
    assert [(c.index, c.text) for c in together.choices] == list(enumerate(alone)) and len(set(alone)) == 4
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (5, 24)
    chunks = [chunk.choices[0] for chunk in complete(prompt=["Hi", "Ho!"], n=2, seed=5, stream=True)]
    assert ["".join(c.text for c in chunks if c.index == i) for i in range(4)] == alone
    assert sorted(c.index for c in chunks if c.finish_reason) == [0, 1, 2, 3]
    chat = server.chat(HI, n=3, max_tokens=4)["choices"]
    assert [choice["message"] for choice in chat] == [
        server.chat(HI, max_tokens=4)["choices"][0]["message"]
    ] * 3


def test_an_echo_scores_the_prompt_as_generating_it_did(server):
    def complete(prompt, **fields):
        return gpt(server).completions.create(model="any", prompt=prompt, logprobs=1, **fields).choices[0]

    made = complete("Hi", max_tokens=3, logit_bias={"65": 100}).logprobs
    echoed = complete("HiAAA", max_tokens=0, echo=True)
    assert echoed.text == "HiAAA" and echoed.logprobs.text_offset == [0, 1, 2, 3, 4]
    assert echoed.logprobs.token_logprobs[0] is None and echoed.logprobs.top_logprobs[0] is None
    assert echoed.logprobs.token_logprobs[2:] == pytest.approx(made.token_logprobs, abs=1e-4)
    stopped = complete([72, 105], max_tokens=1, echo=True, logit_bias={"511": 100})
    assert (stopped.text, stopped.logprobs.tokens) == ("Hi", ["H", "i", "<|im_end|>"])


def test_a_raw_prompt_is_the_callers_own_format(server):
    text = "<|im_start|>user\né"
    ids = json.loads(server.fetch("/tokenize", {"prompt": text})[1])["tokens"]
    assert ids == json.loads(server.fetch("/tokenize", {"content": text})[1])["tokens"] and ids[0] == 510
    assert json.loads(server.fetch("/detokenize", {"tokens": ids})[1]) == {"prompt": text, "content": text}
    assert server.fetch("/detokenize", {"tokens": [512]})[0] == 400
    reply = gpt(server).completions.create(model="any", prompt=text, max_tokens=1, logit_bias={"510": 100})
    assert (reply.usage.prompt_tokens, reply.choices[0].text) == (len(ids), "<|im_start|>")


def test_the_log_names_unknown_fields_once_and_each_refusal_without_its_text(server):
    for _ in range(2):
        server.chat(HI, max_tokens=1, **{"sparkle\nforged": 1})
        assert server.fetch("/v1/responses", {"input": "Hi", "temperature": "private"})[0] == 400
    assert server.fetch(CHAT, b'{"messages": "private')[0] == 400
    log = server.log.read_text()
    assert log.count("ignored in requests: sparkle?forged") == 1 and "private" not in log
    assert log.count("refused POST /v1/responses with 400: temperature must be a number") == 2


def test_a_named_origin_may_call(server, model, tmp_path):
    def ask(of, method, origin):
        connection = http.client.HTTPConnection("127.0.0.1", of.port)
        headers = {"Origin": origin, "Access-Control-Request-Headers": "x-api-key, x-other"}
        connection.request(method, CHAT, b"{}" if method == "POST" else None, headers)
        response = connection.getresponse()
        allowed = [response.getheader("Access-Control-Allow-" + name) for name in ("Origin", "Headers")]
        return response.status, *allowed

    app, page = "app://obsidian.md", "https://example.test"
    assert ask(server, "OPTIONS", app) == (403, None, None)
    options = ["--api-key", "k", "--allow-origin", app, "--allow-origin", "HTTPS://example.test:443/"]
    with Server(model, tmp_path, *options) as wider:
        for origin in (app, page, "http://localhost:3000"):
            assert ask(wider, "OPTIONS", origin) == (204, origin, "x-api-key, x-other")
            assert ask(wider, "POST", origin) == (401, origin, None)
        assert ask(wider, "POST", page + ".other.test") == (403, None, None)
    assert (
        subprocess.run([PROGRAM, "serve", model, "--allow-origin", "a.test"], capture_output=True).returncode
        == 2
    )


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 129}, "n is 129"),
        ({"mirostat": 1}, "mirostat"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 2**64}, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop": [""]}, "stop"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "budget_tokens"),
        ({"reasoning_effort": "plenty"}, "reasoning_effort"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": [user("x" * 70000)]}, "65536 maximum"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, named):
    status, text = server.fetch(CHAT, {"messages": HI, "stream": True} | fields)
    assert status == 400 and named in json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
        ({"output_config": {"effort": "plenty"}}, "output_config.effort"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
    ],
)
def test_messages_refuse_by_name_too(server, fields, named):
    status, text = server.fetch("/v1/messages", {"messages": HI} | fields)
    assert status == 400 and named in json.loads(text)["error"]["message"]


def test_limits(server):
    assert server.fetch("/v1/completions", {"prompt": [1, 512]})[0] == 400
    for body in (b"[" * 10000, b'{"messages": [', b"", b"\xff", {str(i): None for i in range(2000)}):
        assert server.fetch(CHAT, body)[0] == 400
    assert server.fetch(CHAT, b" " * (17 << 20))[0] == 413
    assert server.fetch("/v1/" + "x" * 8000, {})[0] == 404
    assert server.fetch(CHAT)[0] == 405
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b"GET /health HTTP/1.1\r\nLong: " + b"x" * (1 << 20))
        assert raw.recv(12) == b"HTTP/1.1 431"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude(server).messages.create(model="any", max_tokens=1, messages=[user("x" * 70000)])
    assert server.fetch("/health")[0] == 200


def test_the_servers_max_tokens_and_its_context_are_ceilings(model, tmp_path):
    with Server(model, tmp_path, "--max-tokens", "5") as brief:
        assert brief.chat(HI, max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 5
    with Server(model, tmp_path, "--context", "64") as small:
        assert small.chat(HI, max_tokens=10**9, ignore_eos=True)["choices"][0]["finish_reason"] == "length"


def test_only_this_machine_or_a_key_gets_in(server, model, tmp_path):
    assert server.fetch("/v1/models", Host="example.test")[0] == 403
    assert server.fetch("/v1/models", Origin="http://localhost.example.test")[0] == 403
    assert server.fetch("/v1/models", Host="localhost:1", Origin="http://[::1]:3000")[0] == 200
    for options, status in ((["--host", "example.test"], 2), (["--port", str(server.port)], 1)):
        assert subprocess.run([PROGRAM, "serve", model, *options], capture_output=True).returncode == status

    with Server(model, tmp_path, "--api-key", "sesame") as locked:
        assert gpt(locked, "sesame").models.list().data and claude(locked, "sesame").models.list().data
        with pytest.raises(openai.AuthenticationError):
            gpt(locked, "sesam").models.list()
        assert (locked.fetch("/metrics")[0], locked.fetch("/health")[0]) == (401, 200)
    assert "sesame" not in locked.log.read_text()


def test_a_full_queue_refuses_pings_those_who_wait_and_empties_when_they_leave(server):
    waiting = [server.send(CHAT, ENDLESS | {"stream": i % 2 == 1}) for i in range(64)]
    wait_for(server, "requests_waiting", 63)
    with server.send("/v1/messages", {"messages": HI, "stream": True}).getresponse() as response:
        assert server.fetch(CHAT, ENDLESS)[0] == 429 and server.fetch("/health")[0] == 200
        stream = events(response)
        kinds = [next(stream)["type"] for _ in range(5)]
        assert kinds == ["message_start", "ping", "ping", "content_block_start", "content_block_delta"]
    for connection in waiting:
        connection.close()
    wait_for(server, "requests_running", 0)
    assert server.metric("requests_cancelled_total") == 65


def test_state_outlives_sigterm_in_the_middle_of_an_answer(tmp_path):
    model, asked = make_model("kimi_k3", tmp_path), [user("Why? " * 50)]
    with Server(model, tmp_path) as first:
        before = first.chat(asked, max_tokens=12)
        with first.send(CHAT, ENDLESS | {"stream": True}).getresponse() as response:
            first.process.send_signal(signal.SIGTERM)
            assert "shutting down" in list(events(response))[-1]["error"]["message"]
    with Server(model, tmp_path) as second:
        after = second.chat(asked, max_tokens=12)
    assert after["choices"] == before["choices"] and computed(after) == 0
