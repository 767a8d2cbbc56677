// The commands `list` and `rm`.
#include "hub/inventory.h"

#include <filesystem>
#include <set>

#include "app/app.h"
#include "models/manifest.h"
#include "store/gguf_files.h"

namespace spillway {

static std::string name_of(const StoredModel& model) {
    return model.hub_id + (model.variant.empty() ? "" : ':' + model.variant);
}

// Other programs keep their models in the same cache. A GGUF download has no snapshot until a file is whole.
static bool is_ours(const StoredModel& model) {
    ModelConfig config;
    return model.path.empty() || !model.variant.empty() || config_open(model.path, &config).ok();
}

Status list_command(App& app) {
    const std::string cache = hub_of(app).cache_folder;
    std::string stored, known;
    for (const StoredModel& model : stored_models(cache))
        if (is_ours(model))
            stored += strf("  %-56s %9s%s\n", name_of(model).c_str(), human_bytes(model.bytes).c_str(),
                           model.is_whole ? "" : "  incomplete");
    for (const KnownModel& model : known_models())
        known += strf("  %-26s %s\n", model.name.c_str(), model.hub_id.c_str());
    return print_line(app, strf("Downloaded, in %s:\n%s\nKnown by name:\n%s", cache.c_str(),
                                stored.empty() ? "  none\n" : stored.c_str(), known.c_str()));
}

// The folders with what was made from any of the model's revisions, such as q8 copies.
static std::set<std::string> derived_folders(const App& app, const StoredModel& model) {
    std::set<std::string> folders;
    for (const std::filesystem::path file : model.files) {
        const bool is_config = file.filename() == "config.json";
        const std::string source = is_config ? file.parent_path() : file;
        ModelConfig config;
        if ((is_config || is_gguf(source)) && config_open(source, &config).ok())
            folders.insert(model_cache(app, config.model_type, source));
    }
    return folders;
}

Status rm_command(App& app) {
    const std::string cache = hub_of(app).cache_folder, name = expand_name(app.options.model);
    if (path_exists(name))
        return fail("%s is a path; rm removes only what was downloaded, by its name", name.c_str());
    StoredModel model;
    TRY(with_suggestion(name, find_stored_model(cache, name, &model)));
    const std::string what = strf("%s (%s)", name_of(model).c_str(), human_bytes(model.bytes).c_str());
    if (!app.options.yes && !isatty(STDIN_FILENO))
        return wrong_usage("there is no terminal to ask on; give --yes to remove %s", what.c_str());
    TRY(ask_first(app, "Remove " + what + "? Other programs that use this cache lose it too."));
    const std::set<std::string> derived = derived_folders(app, model);
    TRY(remove_stored_model(cache, model));
    std::error_code ignored;
    for (const std::string& folder : derived) std::filesystem::remove_all(folder, ignored);
    console_note(app.console, "removed " + what);
    return {};
}

}  // namespace spillway
