#include "server/exchange.h"

#include <nlohmann/json.hpp>

#include <deque>
#include <random>

#include "base/os.h"
#include "text/reply_grammar.h"

namespace spillway {

constexpr double kWatchSeconds = 0.2;  // between checks that the client is still connected
constexpr double kHeartbeatSeconds = 2;

namespace {

// One request and its jobs, each of which holds a place in the queue. The destructor cancels them and waits.
struct Exchange {
    Server& server;
    const Api& api;
    const HttpRequest& request;
    int64_t places = 0;
    Query query = {};
    std::vector<Tool> tools = {};  // that may be called
    std::string grammar = {};      // empty for none
    DeltaQueue queue = {};
    std::deque<Job> jobs = {};      // one for each choice
    std::vector<Job*> unsent = {};  // not yet submitted to the worker
    int64_t running = 0;            // jobs that the worker has
    Reply reply = {};

    ~Exchange() {
        for (Job& job : jobs) job.request.cancel = true;
        while (running > 0)
            running -= std::ranges::count(take_queued(queue, kWatchSeconds), true, &Delta::is_last);
        server.open_requests -= places;
        const Status saved = answer_tokens_save(server.answer_tokens);
        if (!saved.ok())
            log_once(server, "the tokens of answers are not kept over a restart: " + saved.message);
    }
};

}  // namespace

static uint64_t random_number() {
    std::random_device device;
    return uint64_t(device()) << 32 | device();
}

// ---- The request

Status read_query(Server& server, const HttpRequest& request, void (*read)(const Fields&, Query*),
                  Query* query) {
    Json json;
    TRY(parse_body(request.body, &json));
    *query = server.defaults;
    if (!server.keeps_seed) query->sampling.seed = random_number();
    Status status;
    read({&json, "", &status}, query);
    for (const std::string& name : query->ignored) log_once(server, "ignored in requests: " + name);
    return status;
}

Status make_prompts(const Server& server, Query& query, int64_t most_tokens, std::vector<Prompt>* prompts) {
    for (RawPrompt& raw : query.raw_prompts) {
        std::vector<int32_t>& ids = prompts->emplace_back().ids;
        ids = std::move(raw.ids);
        if (ids.empty())
            TRY(encode(server.tokenizer, raw.text, &ids,
                       {.controls = query.reads_special_tokens,
                        .frame = query.adds_special_tokens,
                        .max_ids = most_tokens}));
        if (std::ssize(ids) > most_tokens) break;
    }
    if (!query.raw_prompts.empty()) return {};
    std::vector<Message>& messages = query.chat.messages;
    if (server.default_system && !messages.empty() && messages[0].role != "system")
        messages.insert(messages.begin(), {"system", {*server.default_system}});
    query.chat.max_prompt_tokens = most_tokens;
    return chat_render(server.format, server.tokenizer, query.chat, &prompts->emplace_back());
}

// Clients recognise this wording and this code, and react by compacting the conversation.
static std::optional<Refusal> check_length(int64_t tokens, int64_t counted_tokens, int64_t context) {
    if (tokens <= context) return {};
    return Refusal{400,
                   strf("prompt is too long: %s%ld tokens > %ld maximum (--context)",
                        tokens > counted_tokens ? "at least " : "", tokens, context),
                   "context_length_exceeded"};
}

static Status open_grammar(Exchange& x, const ReplyRules& rules, Job& job) {
    Server& server = x.server;
    std::call_once(server.grammars_opened, [&] {
        server.grammars_status = grammars_open(server.tokenizer, server.format.stop_ids, &server.grammars);
    });
    TRY(server.grammars_status);
    if (x.grammar.empty()) TRY(reply_grammar(server.grammars, rules, &x.grammar));
    TRY(matcher_open(server.grammars, x.grammar, &job.matcher));

    const ChatRequest& chat = rules.request;
    const bool continues_json = rules.prompt.continues && rules.prompt.reply_start == ReplyStart::content &&
                                chat.response_format != ResponseFormat::text &&
                                chat.tool_choice != ToolChoice::required;
    if (!continues_json) return {};
    std::vector<int32_t> prefill;
    for (const std::string& part : chat.messages.back().content)
        TRY(encode(server.tokenizer, part, &prefill));
    for (const int32_t id : prefill)
        if (!matcher_accept(job.matcher, id).ok()) return fail("the prefilled answer does not fit it");
    return {};
}

static Status prepare_chat(Exchange& x, const Prompt& prompt, Job& job) {
    const Server& server = x.server;
    const Query& query = x.query;
    job.parser = reply_begin(server.format, server.tokenizer, prompt, x.tools);
    job.calls_left = query.max_calls;
    if (query.reasoning_budget && prompt.reply_start != ReplyStart::content)
        TRY(budget_open(server.format, server.tokenizer, *query.reasoning_budget, &job.budget.emplace()));

    const ReplyRules rules = {server.format, server.tokenizer, query.chat,
                              prompt,        x.tools,          query.max_calls == 1};
    const char* source = grammar_source(rules);
    if (!source) return {};
    if (query.ignore_eos) return fail("ignore_eos cannot be used with %s", source);
    job.grammar_source = source;
    return job_blame_grammar(job, open_grammar(x, rules, job));
}

static Status add_job(Exchange& x, const Prompt& prompt) {
    const Server& server = x.server;
    const Query& query = x.query;
    Job& job = x.jobs.emplace_back();
    job.queue = &x.queue;
    job.choice = std::ssize(x.jobs) - 1;
    job.tokenizer = &server.tokenizer;
    job.stops = {query.stops};
    job.skips_special_tokens = query.skips_special_tokens;
    if (query.raw_prompts.empty()) TRY(prepare_chat(x, prompt, job));

    Request& request = job.request;
    request.vocab = std::min<int64_t>(token_count(server.tokenizer), server.engine.model->network.vocab);
    TRY(check_prompt(server.engine, prompt.ids));
    TRY(check_sampling(query.sampling, request.vocab));
    request.prompt = prompt.ids;
    request.snapshots =
        choose_snapshots(server.engine, std::ssize(prompt.ids), {prompt.system_end, prompt.turns_end});
    request.sampling = query.sampling;
    request.sampling.seed += job.choice % query.choices;
    request.max_tokens = query.max_tokens;
    request.stop_ids = query.stop_ids;
    if (!query.ignore_eos) std::ranges::copy(server.format.stop_ids, std::back_inserter(request.stop_ids));
    request.logprobs = query.logprobs;
    request.alternatives = query.alternatives;
    job_connect(job);
    x.unsent.push_back(&job);
    x.reply.choices.push_back({{.prompt_tokens = std::ssize(prompt.ids)}});
    return {};
}

// A text is echoed as it was given, without the tokens that were put before it.
static void echo_prompt(Exchange& x, Job& job) {
    const std::string& given = x.query.raw_prompts[job.choice / x.query.choices].text;
    std::string spelled;
    for (const int32_t id : job.request.prompt) spelled += token_bytes(x.server.tokenizer, id);
    const size_t added_bytes = given.empty() || !spelled.ends_with(given) ? 0 : spelled.size() - given.size();
    x.reply.choices[job.choice].text_offset = -count_characters(spelled.substr(0, added_bytes));
    job_echo(job, given.empty() ? take_characters(&spelled, true) : given);
}

static Status add_jobs(Exchange& x, std::span<const Prompt> prompts) {
    x.reply = {.query = &x.query,
               .tokenizer = &x.server.tokenizer,
               .model = x.server.model,
               .id = strf("%016lx", random_number()),
               .created = time(nullptr),
               .starts_in_reasoning = prompts[0].reply_start == ReplyStart::reasoning};
    x.queue.is_streamed = x.query.stream;
    TRY(callable_tools(x.query.chat, &x.tools));
    for (const Prompt& prompt : prompts) {
        for (int64_t i = 0; i < x.query.choices; i++) {
            TRY(add_job(x, prompt));
            if (x.query.echo) echo_prompt(x, x.jobs.back());
        }
    }
    // Free the request's text, since it may wait long in the queue.
    std::ignore = std::exchange(x.query.chat, {});
    std::ignore = std::exchange(x.query.raw_prompts, {});
    std::ignore = std::exchange(x.grammar, {});
    for (Tool& tool : x.tools) std::ignore = std::exchange(tool.schema, {});
    return {};
}

static std::optional<Refusal> prepare(Exchange& x) {
    Server& server = x.server;
    x.places = 1;
    const int64_t place = server.open_requests++;
    if (place >= server.worker.slots + kMaxWaiting)
        return Refusal{429, strf("%ld requests are waiting already; try again later", kMaxWaiting),
                       "rate_limit_exceeded"};
    const int64_t context = engine_context(server.engine), counted_tokens = 2 * context;
    std::vector<Prompt> prompts;
    Status status = read_query(server, x.request, x.api.read, &x.query);
    if (status.ok()) status = make_prompts(server, x.query, counted_tokens, &prompts);
    if (!status.ok()) return Refusal{400, status.message};
    for (Prompt& prompt : prompts) {
        std::ignore = std::exchange(prompt.text, {});
        if (x.query.raw_prompts.empty()) recall_answers(server.answer_tokens, server.tokenizer, prompt);
        std::optional<Refusal> too_long = check_length(std::ssize(prompt.ids), counted_tokens, context);
        if (too_long) return too_long;
    }
    x.places = std::ssize(prompts) * x.query.choices;
    server.open_requests += x.places - 1;
    status = add_jobs(x, prompts);
    return status.ok() ? std::nullopt : std::optional(Refusal{400, status.message});
}

// ---- The reply

// A prompt's other choices wait until the first has finished prefill, and then reuse its prefix.
static void submit_jobs(Exchange& x) {
    for (Job* job : std::exchange(x.unsent, {})) {
        const Job& first = x.jobs[job->choice - job->choice % x.query.choices];
        if (job != &first && !first.has_begun) {
            x.unsent.push_back(job);
            continue;
        }
        x.running++;
        worker_submit(x.server.worker, *job);
    }
}

static bool is_finished(const Exchange& x) { return x.running == 0 && x.unsent.empty(); }

static std::optional<Refusal> conclude(Exchange& x, const Job& job) {
    ChoiceState& choice = x.reply.choices[job.choice];
    choice.statistics = job.request.statistics;
    choice.has_ended = true;
    choice.reasoning_tokens = job.reasoning_tokens;
    choice.stop_string = job.stops.found;
    if (job.parser)
        remember_answer(x.server.answer_tokens, x.server.tokenizer, job.request.prompt, job.answer);
    const Status& status = job.request.status;
    if (status.ok()) return {};
    if (status.outcome == Outcome::cancelled) return Refusal{503, "the server is shutting down"};
    return Refusal{job.grammar_failed ? 400 : 500, status.message};
}

// Waits briefly for deltas. If one job fails, the whole request fails.
static std::vector<Delta> take_deltas(Exchange& x, std::optional<Refusal>* failure) {
    submit_jobs(x);
    std::vector<Delta> deltas = take_queued(x.queue, kWatchSeconds);
    for (Delta& delta : deltas) {
        if (!delta.is_last) continue;
        x.running--;
        std::optional<Refusal> refusal = conclude(x, x.jobs[delta.choice]);
        if (!refusal) continue;
        delta.is_last = false;
        if (!*failure) *failure = std::move(refusal);
    }
    return deltas;
}

static void stream(Exchange& x, const Send& send) {
    if (!send(x.api.begin(x.reply))) return;
    double news_seconds = now_seconds(), sent_seconds = news_seconds;
    std::optional<Refusal> failure;
    while (!failure && !is_finished(x)) {
        std::string events;
        for (const Delta& delta : take_deltas(x, &failure)) events += x.api.delta(x.reply, delta);
        const double now = now_seconds();
        if (!events.empty()) news_seconds = now;
        if (events.empty() && !failure && !is_finished(x) && now - sent_seconds > kHeartbeatSeconds)
            events = x.api.heartbeat(x.reply, now - news_seconds);
        if (!events.empty()) sent_seconds = now;
        if (!send(events)) return;
    }
    if (failure) log_refusal(x.server, x.request, *failure);
    send(failure ? x.api.failure(x.reply, *failure) : x.api.end(x.reply));
}

static HttpResponse reply_whole(Exchange& x) {
    std::vector<Delta> answers(x.jobs.size());
    std::optional<Refusal> failure;
    while (!is_finished(x)) {
        for (Delta& delta : take_deltas(x, &failure)) {
            Delta& all = answers[delta.choice];
            gather(all, std::move(delta));
        }
        if (failure) return refuse(x.server, x.api, x.request, *failure);
        if (!is_finished(x) && x.request.has_left()) return {.status = 400};
    }
    return {.body = x.api.whole(x.reply, answers)};
}

HttpResponse answer(Server& server, const Api& api, const HttpRequest& request) {
    HttpResponse::Owned owned = {new Exchange{server, api, request},
                                 [](void* exchange) { delete static_cast<Exchange*>(exchange); }};
    Exchange& x = *static_cast<Exchange*>(owned.get());
    const std::optional<Refusal> refusal = prepare(x);
    if (refusal) return refuse(server, api, request, *refusal);
    request.release_body();
    if (!x.query.stream) return reply_whole(x);
    submit_jobs(x);
    return {.type = "text/event-stream",
            .stream = [&x](const Send& send) { stream(x, send); },
            .owned = std::move(owned)};
}

}  // namespace spillway
