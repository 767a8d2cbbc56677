#include "server/exchange.h"

#include <nlohmann/json.hpp>

#include <random>

#include "base/os.h"
#include "text/reply_grammar.h"

namespace spillway {

constexpr double kWatchSeconds = 0.2;  // between looks at whether the client is still there
constexpr double kPingSeconds = 2;

namespace {

// It holds a place in the queue. Ending it ends its job.
struct Exchange {
    Server& server;
    const Api& api;
    const int64_t place = server.open_requests++;
    Query query = server.defaults;
    Prompt prompt = {};
    Job job = {};
    Reply reply = {};
    bool is_submitted = false;

    ~Exchange() {
        job.request.cancel = true;
        for (std::vector<Delta> unwanted; is_submitted && !job_take(job, kWatchSeconds, &unwanted);)
            unwanted.clear();
        server.open_requests--;
    }
};

}  // namespace

HttpResponse refuse(Server& server, const Api& api, const Refusal& refusal) {
    server.refused += refusal.status < 500;
    return {.status = refusal.status, .body = api.refusal(refusal)};
}

static uint64_t random_number() {
    std::random_device device;
    return uint64_t(device()) << 32 | device();
}

// What a vendor's template would pass over in silence.
static Status check_chat(const Query& query) {
    const ChatRequest& chat = query.chat;
    if (!chat.thinking && must_think(query.style))
        return fail("thinking cannot be switched off in this model; leave it on");
    if (chat.clear_thinking && !is_glm(query.style))
        return fail("clear_thinking is a switch of GLM's alone; leave it out");
    if (chat.thinking && chat.reasoning_effort == "low" && query.style == ChatStyle::glm52)
        return fail("reasoning_effort is \"low\"; this model takes high or max");
    const std::string last_role = chat.messages.empty() ? "" : chat.messages.back().role;
    if (is_deepseek(query.style) && (last_role == "system" || last_role == "assistant"))
        return fail("messages must end with the user's or a tool's; nothing else opens this model's turn");
    return {};
}

static Status read_query(Exchange& x, std::string_view body) {
    const Server& server = x.server;
    Json json;
    TRY(parse_json(body, "the request", &json, kMaxRequestMembers));
    Status status;
    const Fields f = fields_of(json, "the request", &status);
    TRY(status);
    if (!server.keeps_seed) x.query.sampling.seed = random_number();
    x.api.read({f.object, "", &status}, &x.query);
    TRY(status);

    if (x.query.is_raw) {
        x.prompt.ids = std::move(x.query.raw_ids);
        return encode(server.tokenizer, x.query.raw_text, &x.prompt.ids);
    }
    TRY(check_chat(x.query));
    std::vector<Message>& messages = x.query.chat.messages;
    if (server.default_system && !messages.empty() && messages[0].role != "system")
        messages.insert(messages.begin(), {"system", {*server.default_system}});
    return chat_render(server.format, server.tokenizer, x.query.chat, &x.prompt);
}

static std::optional<Refusal> read_prompt(Exchange& x, const HttpRequest& request) {
    if (x.place >= x.server.worker.slots + kMaxWaiting)
        return Refusal{429, strf("%ld requests are waiting already; try again later", kMaxWaiting),
                       "rate_limit_exceeded"};
    const Status status = read_query(x, request.body);
    return status.ok() ? std::nullopt : std::optional(Refusal{400, status.message});
}

static Status open_grammar(Exchange& x) {
    Server& server = x.server;
    ReplyGrammar grammar;
    TRY(reply_grammar(server.format, server.tokenizer, x.query.chat, &grammar));
    if (grammar.lark.empty()) return {};
    if (x.query.ignore_eos) return fail("ignore_eos cannot be used with %s", grammar.source.c_str());
    std::call_once(server.grammars_opened, [&] {
        server.grammars_status = grammars_open(server.tokenizer, server.format.stop_ids, &server.grammars);
    });
    x.job.grammar_source = grammar.source;
    Status status = server.grammars_status;
    if (status.ok()) status = matcher_open(server.grammars, grammar.lark, &x.job.matcher);
    return job_blame_grammar(x.job, status);
}

static Status prepare_job(Exchange& x) {
    const Server& server = x.server;
    const Query& query = x.query;
    Job& job = x.job;
    Request& request = job.request;
    request.vocab = std::min<int64_t>(token_count(server.tokenizer), server.engine.model->network.vocab);
    TRY(check_prompt(server.engine, x.prompt.ids));
    TRY(check_sampling(query.sampling, request.vocab));
    if (!query.is_raw) TRY(open_grammar(x));

    request.prompt = std::move(x.prompt.ids);
    request.snapshots = choose_snapshots(server.engine, std::ssize(request.prompt),
                                         {x.prompt.system_end, x.prompt.turns_end});
    request.sampling = query.sampling;
    request.max_tokens = query.max_tokens;
    if (!query.ignore_eos) request.stop_ids = server.format.stop_ids;
    request.logprobs = query.logprobs;
    request.alternatives = query.alternatives;

    const bool may_call = !query.chat.tools.empty() && query.chat.tool_choice != ToolChoice::none;
    if (!query.is_raw)
        job.parser = reply_begin(server.format, server.tokenizer, query.chat.thinking,
                                 may_call ? query.chat.tools : "");
    if (query.reasoning_budget && server.format.can_think)
        TRY(budget_open(server.format, server.tokenizer, *query.reasoning_budget, &job.budget.emplace()));
    job.hides_reasoning = query.hides_reasoning;
    job.tokenizer = &server.tokenizer;
    job.stops = {query.stops};
    job.calls_left = may_call ? query.max_calls : 0;
    job.is_streamed = query.stream;
    job_connect(job);

    x.reply = {.tokenizer = &server.tokenizer,
               .model = server.model,
               .id = strf("%016lx", random_number()),
               .created = time(nullptr),
               .logprobs = query.logprobs,
               .stream_usage = query.stream_usage,
               .statistics = {.prompt_tokens = std::ssize(request.prompt)}};
    return {};
}

// Once the job has finished.
static std::optional<Refusal> conclude(Exchange& x) {
    const Status& status = x.job.request.status;
    x.reply.statistics = x.job.request.statistics;
    x.reply.stop_string = x.job.stops.found;
    if (status.ok()) return {};
    if (status.outcome == Outcome::cancelled) return Refusal{503, "the server is shutting down"};
    return Refusal{x.job.grammar_failed ? 400 : 500, status.message};
}

static void stream(Exchange& x, const Send& send) {
    if (!send(x.api.begin(x.reply))) return;
    double sent_seconds = now_seconds();
    for (bool is_finished = false; !is_finished;) {
        std::vector<Delta> deltas;
        is_finished = job_take(x.job, kWatchSeconds, &deltas);
        std::string events;
        for (const Delta& delta : deltas) events += x.api.delta(x.reply, delta);
        if (events.empty() && now_seconds() - sent_seconds > kPingSeconds) events = x.api.ping(x.reply);
        if (!events.empty()) sent_seconds = now_seconds();
        if (!send(events)) return;
    }
    const std::optional<Refusal> refusal = conclude(x);
    send(refusal ? x.api.error_event + x.api.refusal(*refusal) + "\n\n" : x.api.end(x.reply));
}

static HttpResponse reply_whole(Exchange& x, const HttpRequest& request) {
    std::vector<Delta> deltas;
    while (!job_take(x.job, kWatchSeconds, &deltas))
        if (request.has_left()) return {.status = 400};
    if (const std::optional<Refusal> refusal = conclude(x)) return refuse(x.server, x.api, *refusal);
    return {.body = x.api.whole(x.reply, deltas)};
}

HttpResponse answer(Server& server, const Api& api, const HttpRequest& request) {
    HttpResponse::Owned owned = {new Exchange{server, api},
                                 [](void* exchange) { delete static_cast<Exchange*>(exchange); }};
    Exchange& x = *static_cast<Exchange*>(owned.get());
    if (const std::optional<Refusal> refusal = read_prompt(x, request)) return refuse(server, api, *refusal);
    // Clients know these words and this code, and answer them by compacting the conversation.
    if (const int64_t context = server.engine.pages.context; std::ssize(x.prompt.ids) > context)
        return refuse(
            server, api,
            {400,
             strf("prompt is too long: %zu tokens > %ld maximum (--context)", x.prompt.ids.size(), context),
             "context_length_exceeded"});
    const Status status = prepare_job(x);
    if (!status.ok()) return refuse(server, api, {400, status.message});
    x.query.chat = {};
    x.query.raw_text = std::string();
    request.release_body();
    x.is_submitted = true;
    worker_submit(server.worker, x.job);
    if (!x.query.stream) return reply_whole(x, request);
    return {.type = "text/event-stream",
            .stream = [&x](const Send& send) { stream(x, send); },
            .owned = std::move(owned)};
}

HttpResponse count_tokens(Server& server, const Api& api, const HttpRequest& request) {
    Exchange x = {server, api};
    if (const std::optional<Refusal> refusal = read_prompt(x, request)) return refuse(server, api, *refusal);
    return {.body = dump_json({{"input_tokens", x.prompt.ids.size()}})};
}

}  // namespace spillway
