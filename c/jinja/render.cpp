// Running a parsed template.
#include <algorithm>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

namespace spillway::jinja {

constexpr int64_t kTopLevel = -1;

namespace {

struct Local {
    int symbol;
    Value value;
};

// One pass of a loop, or one call of a macro. Its locals run up to those of the next scope.
struct Scope {
    size_t first_local;
    int64_t parent;  // where names are looked up next: the enclosing scope, or the one that defined the macro
};

struct Run {
    Context& c;
    const std::vector<Node>& nodes;
    std::vector<Value> globals = {};  // by symbol
    std::vector<Local> locals = {};
    std::vector<Scope> scopes = {};
};

struct OpenScope {
    Run& run;

    OpenScope(Run& r, int64_t parent) : run(r) { run.scopes.push_back({run.locals.size(), parent}); }
    explicit OpenScope(Run& r) : OpenScope(r, std::ssize(r.scopes) - 1) {}
    OpenScope(const OpenScope&) = delete;
    ~OpenScope() {
        run.locals.resize(run.scopes.back().first_local);
        run.scopes.pop_back();
    }
};

struct CallArguments {
    std::vector<Value> positional, named;
};

enum class Flow { onward, next_item, leave_loop };

}  // namespace

static Value evaluate(Run& r, const Node& node);
static Flow execute(Run& r, const Node& node, Value* output);

static const Node& child(const Run& r, const Node& node, size_t i) { return r.nodes[node.children[i]]; }
static Value evaluate_child(Run& r, const Node& node, size_t i) { return evaluate(r, child(r, node, i)); }

// ---- Variables

static Value* find_local(Run& r, int64_t scope, int symbol) {
    const size_t first = r.scopes[scope].first_local;
    const size_t end = scope + 1 < std::ssize(r.scopes) ? r.scopes[scope + 1].first_local : r.locals.size();
    spend(r.c, int64_t(end - first + 8) / 16);
    for (size_t i = first; i < end; i++)
        if (r.locals[i].symbol == symbol) return &r.locals[i].value;
    return nullptr;
}

static Value look_up(Run& r, int symbol) {
    for (int64_t scope = std::ssize(r.scopes) - 1; scope != kTopLevel; scope = r.scopes[scope].parent)
        if (const Value* local = find_local(r, scope, symbol)) return *local;
    return r.globals[symbol];
}

static void set_variable(Run& r, int symbol, const Value& value) {
    Value* place = r.scopes.empty() ? &r.globals[symbol] : find_local(r, std::ssize(r.scopes) - 1, symbol);
    if (place)
        *place = value;
    else
        r.locals.push_back({symbol, value});
}

static void assign(Run& r, const Node& target, const Value& value) {
    spend(r.c, 1);
    if (target.kind == NodeKind::variable) {
        set_variable(r, target.symbol, value);
    } else if (target.kind == NodeKind::attribute) {
        const Value object = evaluate_child(r, target, 0);
        if (object.kind == Kind::name_space)
            set_entry(r.c, object.dict, string_value(target.text), value);
        else
            refuse(r.c, "set an attribute of", object);
    } else {
        const Value items = iterate(r.c, value);
        if (items.size != target.children.size())
            raise(r.c, "%u values cannot be unpacked into %zu", items.size, target.children.size());
        for (uint32_t i = 0; i < items.size && is_running(r.c); i++)
            assign(r, child(r, target, i), item_at(items, i));
    }
}

// ---- Calls

static void spread(Run& r, const Node& node, CallArguments* arguments) {
    const Value given = evaluate_child(r, node, 0), items = iterate(r.c, given);
    spend(r.c, 4 * int64_t(items.size));
    for (uint32_t i = 0; i < items.size && is_running(r.c); i++) {
        const Value item = item_at(items, i);
        if (node.text == "*")
            arguments->positional.push_back(item);
        else if (given.kind == Kind::dict && is_string(item))
            arguments->named.insert(arguments->named.end(), {item, given.items[2 * size_t(i) + 1]});
        else
            refuse(r.c, "take named arguments from", given);
    }
}

// The children after the first.
static CallArguments evaluate_arguments(Run& r, const Node& node) {
    constexpr size_t kMaxArguments = 4096;
    CallArguments arguments;
    for (size_t i = 1; i < node.children.size(); i++) {
        const Node& given = child(r, node, i);
        if (given.kind == NodeKind::keyword)
            arguments.named.insert(arguments.named.end(),
                                   {string_value(given.text), evaluate_child(r, given, 0)});
        else if (given.kind == NodeKind::spread)
            spread(r, given, &arguments);
        else
            arguments.positional.push_back(evaluate(r, given));
        if (arguments.positional.size() + arguments.named.size() > kMaxArguments)
            raise(r.c, "a call has too many arguments");
    }
    r.c.line = node.line;
    return arguments;
}

static Value capture(Run& r, const Node& body) {
    Value output = string_value("");
    execute(r, body, &output);
    return output;
}

// What no parameter takes goes to `varargs` and `kwargs`.
static void bind_parameters(Run& r, const Node& macro, const Arguments& arguments) {
    const size_t count = macro.children.size() - 1;
    Value others = kEmptyDict;
    spend(r.c, int64_t(count * (1 + arguments.named.size())));
    for (size_t i = 0; i < arguments.named.size() && is_running(r.c); i += 2) {
        const std::string_view name = view(arguments.named[i]);
        const auto is_named = [&](int parameter) { return r.nodes[parameter].text == name; };
        if (name == "caller")
            set_variable(r, kCallerSymbol, arguments.named[i + 1]);
        else if (std::none_of(macro.children.begin() + 1, macro.children.end(), is_named))
            set_entry(r.c, &others, arguments.named[i], arguments.named[i + 1]);
    }
    set_variable(r, kKwargsSymbol, others);
    const bool has_extra = arguments.positional.size() > count;
    set_variable(r, kVarargsSymbol,
                 has_extra ? copy_list(r.c, arguments.positional.subspan(count), Kind::tuple)
                           : Value{.kind = Kind::tuple});

    for (size_t i = 0; i < count && is_running(r.c); i++) {
        const Node& parameter = child(r, macro, i + 1);
        const bool is_passed =
            i < arguments.positional.size() || find_entry(r.c, arguments.named, string_value(parameter.text));
        set_variable(r, parameter.symbol,
                     is_passed ? argument(arguments, i, parameter.text) : evaluate_child(r, parameter, 0));
    }
}

static Value call(Run& r, const Node& node) {
    const Value callee = evaluate_child(r, node, 0);
    const CallArguments given = evaluate_arguments(r, node);
    const Arguments arguments = {given.positional, given.named};
    if (!is_running(r.c)) return {};
    if (callee.kind == Kind::function)
        return callee.function(r.c, callee.receiver ? *callee.receiver : Value{}, arguments);
    if (callee.kind != Kind::macro) return refuse(r.c, "call", callee);
    // A macro can outlive the scope that defined it, in a namespace.
    const OpenScope scope(r, callee.integer < std::ssize(r.scopes) ? callee.integer : kTopLevel);
    const Node& macro = r.nodes[callee.size];
    bind_parameters(r, macro, arguments);
    return capture(r, child(r, macro, 0));
}

static Value apply_filter(Run& r, const Node& node) {
    const Value subject = evaluate_child(r, node, 0);
    const CallArguments given = evaluate_arguments(r, node);
    if (!node.builtin) raise(r.c, "the %s is not supported", node.text.c_str());
    return is_running(r.c) ? node.builtin(r.c, subject, {given.positional, given.named}) : Value{};
}

// ---- Expressions

static Value evaluate_items(Run& r, const Node& node) {
    Value made = node.kind == NodeKind::dict
                     ? kEmptyDict
                     : Value{.kind = node.kind == NodeKind::list ? Kind::list : Kind::tuple};
    for (size_t i = 0; i < node.children.size(); i += node.kind == NodeKind::dict ? 2 : 1) {
        const Value item = evaluate_child(r, node, i);
        if (node.kind == NodeKind::dict)
            set_entry(r.c, &made, item, evaluate_child(r, node, i + 1));
        else
            push(r.c, &made, item);
    }
    return made;
}

static Value evaluate_slice(Run& r, const Node& node) {
    Value parts[4];
    for (size_t i = 0; i < 4; i++)
        parts[i] = child(r, node, i).kind == NodeKind::nothing ? kNone : evaluate_child(r, node, i);
    return get_slice(r.c, parts[0], parts[1], parts[2], parts[3]);
}

// The nodes whose first child is always evaluated, and first.
static Value evaluate_compound(Run& r, const Node& node) {
    const Value first = evaluate_child(r, node, 0);
    switch (node.kind) {
        case NodeKind::attribute: return get_attribute(r.c, first, string_value(node.text));
        case NodeKind::item: return get_item(r.c, first, evaluate_child(r, node, 1));
        case NodeKind::operation: return operate(r.c, node.operation, first, evaluate_child(r, node, 1));
        case NodeKind::negation: return boolean_value(!is_true(first));
        case NodeKind::conjunction: return is_true(first) ? evaluate_child(r, node, 1) : first;
        case NodeKind::disjunction: return is_true(first) ? first : evaluate_child(r, node, 1);
        default: return evaluate_child(r, node, is_true(first) ? 1 : 2);
    }
}

static Value evaluate(Run& r, const Node& node) {
    const Nested nested(r.c);
    spend(r.c, 1);
    if (!is_running(r.c) || node.kind == NodeKind::nothing) return {};
    r.c.line = node.line;
    switch (node.kind) {
        case NodeKind::string: return string_value(node.text);
        case NodeKind::constant: return node.constant;
        case NodeKind::variable: return look_up(r, node.symbol);
        case NodeKind::list:
        case NodeKind::tuple:
        case NodeKind::dict: return evaluate_items(r, node);
        case NodeKind::slice: return evaluate_slice(r, node);
        case NodeKind::call: return call(r, node);
        case NodeKind::filter: return apply_filter(r, node);
        case NodeKind::macro:
            return {.kind = Kind::macro,
                    .size = uint32_t(&node - r.nodes.data()),
                    .integer = std::ssize(r.scopes) - 1};
        case NodeKind::capture: {
            const OpenScope scope(r);
            return capture(r, child(r, node, 0));
        }
        default: return evaluate_compound(r, node);
    }
}

// ---- Statements

static Value loop_items(Run& r, const Node& loop) {
    const Value items = iterate(r.c, evaluate_child(r, loop, 1));
    if (child(r, loop, 2).kind == NodeKind::nothing) return items;
    Value kept = kEmptyList;
    for (uint32_t i = 0; i < items.size && is_running(r.c); i++) {
        const OpenScope scope(r);
        assign(r, child(r, loop, 0), item_at(items, i));
        if (is_true(evaluate_child(r, loop, 2))) push(r.c, &kept, item_at(items, i));
    }
    return kept;
}

static Flow execute_loop(Run& r, const Node& loop, Value* output) {
    const Value items = loop_items(r, loop);
    const Value* kept_items = copy_list(r.c, {&items, 1}).items;  // a template may keep `loop` for later
    bool needs_else = true;
    for (uint32_t i = 0; i < items.size && is_running(r.c); i++) {
        const OpenScope scope(r);
        set_variable(r, kLoopSymbol, {.kind = Kind::loop, .size = i, .items = kept_items});
        assign(r, child(r, loop, 0), item_at(items, i));
        const Flow flow = execute(r, child(r, loop, 3), output);
        needs_else &= flow != Flow::onward;  // Jinja counts only the passes that reach the end of the body
        if (flow == Flow::leave_loop) break;
    }
    const OpenScope scope(r);
    return needs_else ? execute(r, child(r, loop, 4), output) : Flow::onward;
}

static const Node& chosen_branch(Run& r, const Node& node) {
    size_t i = 0;
    while (i + 1 < node.children.size() && !is_true(evaluate_child(r, node, i))) i += 2;
    return child(r, node, std::min(i + 1, node.children.size() - 1));
}

static Flow execute(Run& r, const Node& node, Value* output) {
    const Nested nested(r.c);
    spend(r.c, 1);
    if (!is_running(r.c)) return Flow::onward;
    Flow flow = Flow::onward;
    switch (node.kind) {
        case NodeKind::nothing: break;
        case NodeKind::sequence:
            for (size_t i = 0; i < node.children.size() && flow == Flow::onward; i++)
                flow = execute(r, child(r, node, i), output);
            break;
        case NodeKind::scope: {
            const OpenScope scope(r);
            return execute(r, child(r, node, 0), output);
        }
        case NodeKind::branch: return execute(r, chosen_branch(r, node), output);
        case NodeKind::loop: return execute_loop(r, node, output);
        case NodeKind::assignment: assign(r, child(r, node, 0), evaluate_child(r, node, 1)); break;
        case NodeKind::next_item: return Flow::next_item;
        case NodeKind::leave_loop: return Flow::leave_loop;
        default: append(r.c, output, to_string(r.c, evaluate(r, node)));
    }
    return flow;
}

Value render(Context& c, const Template& t, const Value& variables) {
    Run r = {c, t.nodes};
    for (const std::string& name : t.symbols) {
        Value value = string_value(name);
        const Value* given = find_entry(c, entries(variables), value);
        value.kind = Kind::undefined;
        if (const Builtin function = find_function(name))
            value = {.kind = Kind::function, .function = function};
        r.globals.push_back(given ? *given : value);
    }
    return capture(r, t.nodes.back());
}

}  // namespace spillway::jinja
