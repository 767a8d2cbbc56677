// `doctor`. doctor.cpp checks the machine, and doctor_model.cpp a model on it.
#pragma once

#include "app/app.h"

namespace spillway {

// Only `wrong` fails the command.
enum class Severity { ok, note, slow, wrong };

struct Doctor {
    App& app;
    std::vector<std::pair<std::string, std::string>> hidden;  // paths, each with what stands for it
    std::vector<Backend> gpus = {};                           // the backends that work
    bool has_wrong_result = false;
    Status output = {};  // the first failure to print
};

// A line of the report, and under it the remedy if there is one.
void report(Doctor& doctor, Severity severity, const char* subject, const std::string& finding,
            const std::string& remedy = "");

Status check_model(Doctor& doctor, const ModelConfig& config, const std::string& folder);

}  // namespace spillway
