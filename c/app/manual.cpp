#include "app/manual.h"

#include "models/manifest.h"

namespace spillway {

using Text = const std::string&;

static std::string replaced(std::string text, std::string_view from, std::string_view to) {
    for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
        text.replace(at, from.size(), to);
    return text;
}

static bool takes(const CommandForm& form, const Option& option) {
    return option.commands & bit(form.command);
}

// The names of the commands in a set, with spaces between them.
static std::string command_names(unsigned commands = ~0U) {
    std::string names;
    for (const CommandForm& form : all_commands())
        if (commands & bit(form.command)) names += (names.empty() ? "" : " ") + std::string(form.name);
    return names;
}

static std::string model_names() { return replaced(manifest_names(), ",", ""); }

// What can be offered for an option's value: "auto off" for "auto|off|N".
static std::string value_words(const Option& option) {
    return islower(*option.value) ? replaced(replaced(option.value, "|N", ""), "|", " ") : "";
}

static bool wants_file(const Option& option) { return option.value == std::string_view("FILE"); }

// ---- The man page

static std::string roff(Text text) { return replaced(replaced(text, "\\", "\\e"), "-", "\\-"); }

static std::string man_entry(Text name, Text operands, Text help) {
    return ".TP\n\\fB" + roff(name) + "\\fI" + roff(operands) + "\\fR\n" + roff(help) + "\n";
}

static std::string man_operand(const char* name, bool required) {
    return name ? strf(required ? " %s" : " [%s]", name) : "";
}

constexpr const char* kManStart = R"(.TH SPILLWAY 1 "" "spillway )" SPILLWAY_VERSION R"("
.nh
.ad l
.SH NAME
spillway \- run mixture-of-experts models that are larger than memory
.SH SYNOPSIS
.B spillway
.I COMMAND
[\fIOPERAND\fR...] [\fIOPTION\fR...]
.br
.B spillway \-\-help | \-\-version | \-\-generate man|bash|zsh|fish
.SH DESCRIPTION
%s
A GPU takes the layers and experts that fit it, RAM the next, and the drive the rest.
.PP
.I MODEL
is a checkpoint folder, a GGUF file, a hub id, or one of these names: %s.
A model that is not on the machine is downloaded, after its size is shown.
.PP
.BR kimi_k3 ", " glm5 ", " deepseek_v4 ", " qwen4 " and " hy4
are the same program under a family's name.
They take only that family, and chat when given no command.
.SH COMMANDS
)";

constexpr const char* kManEnd = R"(.SH ENVIRONMENT
Every option is also a variable, such as SPILLWAY_RAM=24G; the flag wins.
.TP
.BR K3_CUDA ", " K3_HIP ", " K3_VK
For Kimi K3, 1 adds that backend to the chain and 0 removes it; likewise GLM5_*, DSV4_*, QWEN4_* and HY4_*.
.TP
.BR HF_HOME ", " HF_HUB_CACHE ", " HF_TOKEN ", " HF_ENDPOINT ", " HF_HUB_OFFLINE
As for huggingface_hub, whose cache is shared.
.TP
.B NO_COLOR
Turns colour off.
.SH FILES
.TP
.I ~/.local/share/spillway
Saved conversations; follows XDG_DATA_HOME.
.TP
.I ~/.cache/spillway
What can be computed again, and so may be deleted; follows XDG_CACHE_HOME.
.SH EXIT STATUS
0 when done, 1 on failure or interruption, and 2 for wrong usage.
.SH SEE ALSO
The full manual is installed with this page, in
.IR share/doc/spillway .
)";

static std::string man_page() {
    std::string page = strf(kManStart, kSummary, roff(manifest_names()).c_str());
    for (const CommandForm& form : all_commands())
        page += man_entry(
            form.name,
            man_operand(form.first, form.required >= 1) + man_operand(form.second, form.required >= 2),
            form.help);
    page += ".SH OPTIONS\nSizes are powers of 1024.\n";
    // One section for each set of commands, in the order in which the table first names it.
    for (const Option& first : all_options()) {
        if (&first != &*std::ranges::find(all_options(), first.commands, &Option::commands)) continue;
        page += ".SS For " + replaced(command_names(first.commands), " ", ", ") + "\n";
        for (const Option& option : all_options())
            if (option.commands == first.commands)
                page += man_entry(strf("--%s", option.name), man_operand(option.value, true), option.help);
    }
    return page + kManEnd;
}

// ---- Completions

// Bash makes a word of the = in --name=value. With no match, it offers files.
constexpr const char* kBash = R"sh(_spillway() {
    local word=$2 before=$3 words
    [[ $before != = ]] || before=${COMP_WORDS[COMP_CWORD - 2]}
    case $COMP_CWORD:${COMP_WORDS[1]}:$before:$word in
    1:*) words='%s --help --version --generate' ;;
    2:--generate:*) words='man bash zsh fish' ;;
%s    2:*) words="%s $(compgen -d -- "$word")" ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}
complete -o default -F _spillway spillway
)sh";

static std::string bash_completion() {
    std::string cases;
    for (const Option& option : all_options())
        if (option.value)
            cases += strf("    *:--%s:*) words='%s' ;;\n", option.name, value_words(option).c_str());
    for (const CommandForm& form : all_commands()) {
        cases += strf("    *:%s:*:-*) words='--help", form.name);
        for (const Option& option : all_options())
            if (takes(form, option)) cases += strf(" --%s", option.name);
        cases += "' ;;\n";
    }
    return strf(kBash, command_names().c_str(), cases.c_str(), model_names().c_str());
}

static std::string quoted(Text text) { return "'" + replaced(text, "'", "'\\''") + "'"; }

static std::string zsh_option(const Option& option) {
    if (!option.value) return strf("--%s[%s]", option.name, option.help);
    const std::string words = value_words(option);
    const std::string action = wants_file(option) ? "_files" : words.empty() ? " " : "(" + words + ")";
    return strf("--%s=[%s]:%s:%s", option.name, option.help, option.value, action.c_str());
}

constexpr const char* kZsh = R"sh(#compdef spillway
local -a commands=(%s
) models=(%s)
if ((CURRENT == 2)); then
    _describe command commands
    return
fi
shift words && ((CURRENT--))
local model='1:MODEL:{compadd -a models; _files}'
case $words[1] in
%sesac
)sh";

static std::string zsh_completion() {
    std::string commands, cases;
    for (const CommandForm& form : all_commands()) {
        commands += "\n    " + quoted(strf("%s:%s", form.name, form.help));
        cases += strf("%s) _arguments --help%s", form.name, form.first ? " $model" : "");
        if (form.second) cases += strf(" 2:%s:_files", form.second);
        for (const Option& option : all_options())
            if (takes(form, option)) cases += " \\\n    " + quoted(zsh_option(option));
        cases += " ;;\n";
    }
    return strf(kZsh, commands.c_str(), model_names().c_str(), cases.c_str());
}

static std::string fish_completion() {
    std::string lines =
        strf("complete -c spillway -n 'not __fish_use_subcommand' -a '%s'\n", model_names().c_str());
    for (const CommandForm& form : all_commands())
        lines += strf("complete -c spillway -n __fish_use_subcommand -f -a %s -d %s\n", form.name,
                      quoted(form.help).c_str());
    for (const Option& option : all_options()) {
        lines += strf("complete -c spillway -n '__fish_seen_subcommand_from %s' -l %s -d %s",
                      command_names(option.commands).c_str(), option.name, quoted(option.help).c_str());
        if (option.value) lines += wants_file(option) ? " -r" : " -x -a " + quoted(value_words(option));
        lines += "\n";
    }
    return lines;
}

Status generate_manual(Text kind, std::string* text) {
    constexpr std::pair<const char*, std::string (*)()> kWriters[] = {
        {"man", man_page}, {"bash", bash_completion}, {"zsh", zsh_completion}, {"fish", fish_completion}};
    for (const auto& [name, write] : kWriters) {
        if (kind != name) continue;
        *text = write();
        return {};
    }
    return wrong_usage("must be man, bash, zsh or fish");
}

}  // namespace spillway
