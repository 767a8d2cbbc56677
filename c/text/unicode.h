#pragma once

#include "base/unicode.h"
