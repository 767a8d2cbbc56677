#include "app/answer.h"

namespace spillway {

// Tokens a second, as `plan` would give them.
static Status expect_speed(App& app, const HubVariant& variant, double* rate) {
    TRY(variant.verdict);
    ModelConfig config;
    LoadedModel loaded;
    Plan plan;
    Rates rates;
    TRY(config_open(variant.header_path, &config));
    TRY(plan_model(app, config, variant.header_path, plan_settings(app.options, Talk::conversation), &loaded,
                   &plan));
    TRY(plan.fits);
    TRY(calibrate(loaded.machine, loaded.model, plan, cache_folder(app.environment), Recall::remembered,
                  app.monitor, &rates));
    *rate = expected_decode_rate(plan, rates);
    return {};
}

static Status list_variants(App& app, std::span<const HubVariant> variants) {
    int width = 7;
    for (const HubVariant& variant : variants) width = std::max(width, int(variant.name.size()));
    std::string text = strf("%-*s %10s   expected decode speed on this machine\n", width, "variant", "size");
    for (const HubVariant& variant : variants) {
        double rate = 0;
        Status status = expect_speed(app, variant, &rate);
        if (status.outcome == Outcome::cancelled) return status;
        const std::string speed = status.ok() ? strf("%.2f tok/s", rate) : "would not run: " + status.message;
        text += strf("%-*s %10s   %s\n", width, variant.name.c_str(), human_bytes(variant.bytes).c_str(),
                     speed.c_str());
    }
    return print_line(app,
                      text + strf("\nFetch one with `spillway pull %s:VARIANT`.", app.options.model.c_str()));
}

Status pull_command(App& app) {
    std::string folder;
    std::vector<HubVariant> variants;
    const std::string name = expand_name(app.options.model);
    TRY(with_suggestion(name, hub_pull(hub_of(app), name, app.monitor, &folder, &variants)));
    return variants.empty() ? print_line(app, folder) : list_variants(app, variants);
}

}  // namespace spillway
