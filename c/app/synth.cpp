#include "app/app.h"
#include "text/synthetic.h"

namespace spillway {

Status synth_command(App& app) {
    const Options& options = app.options;
    const std::string folder = options.operand.value_or("");
    ModelConfig config;
    TRY(shape_open(options.model, &config));
    Model shapes;
    TRY(model_open(config, "", {}, &shapes));
    TRY(check_synthetic_vocab(config.model_type, shapes.network.vocab));
    Machine machine;
    TRY(machine_open(options.machine, app.monitor, &machine));
    SyntheticSettings settings = options.synth;
    settings.seed = uint64_t(options.seed.value_or(0));
    int64_t vocab = 0;
    TRY(write_synthetic_model(machine.pool, config, settings, folder, app.monitor, &vocab));
    return write_synthetic_tokenizer(folder, config.model_type, vocab);
}

}  // namespace spillway
