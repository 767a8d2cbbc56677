"""Scripted answers through each API, streamed and whole, with the vendors' clients and real agents."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from harness import Server, events, user
from scripted import call, scripted
from test_server import CHAT, HI, both_ways_anthropic, both_ways_openai, claude, gpt

FIND = {"name": "find", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}
TOOLS = {
    CHAT: [{"type": "function", "function": FIND}],
    "/v1/messages": [{"name": "find", "input_schema": FIND["parameters"]}],
    "/v1/responses": [{"type": "function"} | FIND],
}
WANTED = {"text": "red shoes, of any size"}


def two_turns(fixture, folder):
    first = "I need a tool.</think>Let me look." + call(fixture, "find", "text", WANTED["text"])
    return scripted(fixture, folder, first, "Now I know.</think>Aisle seven.")


@pytest.fixture(scope="module", params=["glm5", "deepseek_v4"])
def agent(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    with Server(two_turns(request.param, home), home, "--threads", "1", "--context", "8192") as server:
        yield server


def streamed(server, path, **fields):
    body = {"input" if "responses" in path else "messages": HI, "tools": TOOLS[path], "stream": True}
    with server.send(path, body | fields).getresponse() as response:
        return list(events(response))


def test_a_tool_loop_in_chat_completions(agent):
    first = both_ways_openai(agent, messages=HI, tools=TOOLS[CHAT])
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == ("I need a tool.", "Let me look.")
    assert json.loads(message.tool_calls[0].function.arguments) == WANTED
    assert first.usage.completion_tokens_details.reasoning_tokens == 5  # with the one that ends it

    history = [*HI, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "7"}]
    second = both_ways_openai(agent, messages=history, tools=TOOLS[CHAT])
    assert second.choices[0].message.content == "Aisle seven."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_hidden_reasoning_returns_in_its_signature(agent):
    shared = {"tools": TOOLS["/v1/messages"], "thinking": {"type": "adaptive", "display": "omitted"}}
    with claude(agent).messages.stream(model="any", messages=HI, max_tokens=99, **shared) as stream:
        kinds = [event.delta.type for event in stream if event.type == "content_block_delta"]
        blocks = stream.get_final_message().content
    assert kinds[0] == "signature_delta" and blocks[0].thinking == "" and blocks[2].input == WANTED

    result = {"type": "tool_result", "tool_use_id": blocks[2].id, "content": "7"}
    history = [*HI, {"role": "assistant", "content": blocks}, user([result])]
    shared["thinking"] = {"type": "adaptive"}
    assert (
        both_ways_anthropic(agent, messages=history, max_tokens=99, **shared).content[0].thinking
        == "Now I know."
    )


@pytest.mark.parametrize("reasoning", [{}, {"summary": "auto"}])
def test_a_tool_loop_in_responses(agent, reasoning):
    tools = [*TOOLS["/v1/responses"], {"type": "web_search"}]
    shared = {"model": "any", "tools": tools, "reasoning": reasoning}
    first = gpt(agent).responses.create(input="Hi", **shared)
    openai.types.responses.Response.model_validate(first.to_dict())
    with gpt(agent).responses.stream(input="Hi", **shared) as stream:
        seen = list(stream)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    for output in (first.output, [e.item for e in seen if e.type == "response.output_item.done"]):
        thought, said, called = output
        assert (thought.summary or thought.content)[0].text == "I need a tool."
        assert said.content[0].text == "Let me look." and json.loads(called.arguments) == WANTED
    assert bool(first.output[0].summary) == bool(reasoning)

    sealed = {"type": "reasoning", "summary": [], "encrypted_content": first.output[0].encrypted_content}
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "7"}
    second = gpt(agent).responses.create(input=[*HI, sealed, *first.output[1:], result], **shared)
    assert (second.output[0].summary or second.output[0].content)[0].text == "Now I know."
    assert second.output_text == "Aisle seven." and second.status == "completed"
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_tools_in_a_namespace_and_tools_that_take_text(tmp_path):
    answer = "Hm, so.</think>Right." + call("glm5", "files__patch", "input", "*** Begin")
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]
    with Server(scripted("glm5", tmp_path, answer), tmp_path, "--context", "4096") as server:
        item = streamed(server, "/v1/responses", tools=tools)[-1]["response"]["output"][-1]
    wanted = {"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": "*** Begin"}
    assert item.items() >= wanted.items()


def test_arguments_are_streamed_as_they_are_written(agent):
    deltas = [chunk["choices"][0]["delta"] for chunk in streamed(agent, CHAT)]
    chat = [delta["tool_calls"][0]["function"]["arguments"] for delta in deltas if "tool_calls" in delta]
    deltas = [event.get("delta", {}) for event in streamed(agent, "/v1/messages")]
    messages = [delta["partial_json"] for delta in deltas if "partial_json" in delta]
    responses = [
        e["delta"] for e in streamed(agent, "/v1/responses") if e["type"].endswith("arguments.delta")
    ]
    assert chat == messages == responses and len(chat) > 3 and json.loads("".join(chat)) == WANTED


def test_a_call_that_cannot_be_completed_is_text_and_is_not_run(tmp_path):
    broken = "<tool_call>find<arg_key>text</arg_key><arg_value>red shoes"
    with Server(
        scripted("glm5", tmp_path, "Hm, so.</think>Well" + broken), tmp_path, "--context", "4096"
    ) as s:
        whole = s.chat(HI, tools=TOOLS[CHAT])["choices"][0]
        chunks = [chunk["choices"][0] for chunk in streamed(s, CHAT)]
        messages, responses = streamed(s, "/v1/messages"), streamed(s, "/v1/responses")
    assert whole["finish_reason"] == "stop" and "tool_calls" not in whole["message"]
    assert (
        whole["message"]["content"]
        == "".join(c["delta"].get("content", "") for c in chunks)
        == "Well" + broken
    )
    calls = [c["delta"]["tool_calls"][0] for c in chunks if "tool_calls" in c["delta"]]
    assert "".join(c["function"]["arguments"] for c in calls) == '{"text": "red shoes'
    assert chunks[-1]["finish_reason"] == "length" and messages[-2]["delta"]["stop_reason"] == "max_tokens"
    done = [e["item"]["type"] for e in responses if e["type"] == "response.output_item.done"]
    assert done == [item["type"] for item in responses[-1]["response"]["output"]]
    assert "function_call" not in done and responses[-1]["type"] == "response.incomplete"


def test_a_prefill_is_continued_in_both_apis(agent):
    begun = [*HI, {"role": "assistant", "content": "Sure, {"}]

    def prompt_end(**fields):
        ids = json.loads(agent.fetch("/tokenize", {"messages": begun} | fields)[1])["tokens"]
        return json.loads(agent.fetch("/detokenize", {"tokens": ids})[1])["prompt"], len(ids)

    text, tokens = prompt_end(continue_final_message=True, thinking=False)
    assert text.endswith("Sure, {") and prompt_end()[0].endswith("<think>")
    assert claude(agent).messages.count_tokens(model="any", messages=begun).input_tokens == tokens
    shape = {"type": "json_schema", "schema": {"const": {"a": 12}}}
    begun[-1]["content"] = '{"a": 1'
    reply = both_ways_anthropic(agent, messages=begun, max_tokens=9, output_config={"format": shape})
    assert reply.content[0].text == "2}"


def test_answers_are_reused_after_a_restart(tmp_path):
    model = two_turns("deepseek_v4", tmp_path)
    with Server(model, tmp_path, "--context", "8192") as server:
        first = server.chat(HI, tools=TOOLS[CHAT])
    history = [*HI, first["choices"][0]["message"], {"role": "tool", "content": "7"}]
    with Server(model, tmp_path, "--context", "8192") as server:
        usage = server.chat(history, tools=TOOLS[CHAT])["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize(("client", "fixture"), [("openai-agents", "deepseek_v4"), ("pydantic-ai", "glm5")])
def test_an_agent_finishes_a_tool_loop(client, fixture):
    command = [sys.executable, Path(__file__).with_name("clients.py"), client, "--fixture", fixture]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
