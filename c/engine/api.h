// The engine as the front ends use it. They include nothing else of it, or of the folders behind it.
//
//   test_gpus         declines the kernels that disagree with the CPU
//   make_plan         decides where a model will live, from its shapes alone
//   engine_open       takes that memory, and loads the GPUs' layers
//   prefixes_open     the store of prompts that need not be computed again; it is optional
//   scheduler_open    then scheduler_submit for each Request, and scheduler_step until it returns false
//
// engine_step feeds tokens to a sequence directly, for a command that wants logits and no answer. A rank
// other than 0 has an ExpertServer in place of an engine.
#pragma once

#include "engine/draft_policy.h"
#include "engine/prefixes.h"
#include "engine/scheduler.h"
#include "engine/self_test.h"
#include "runtime/expert_server.h"
